"""onnxruntime on a bundle's source model: the answers that the bundle must give."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from farm.bundle.randomness import all_nodes, seed_random_ops
from farm.model.graph import parse
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from workers.reference import Reference

SEED = 1
"""Random ops get it in the source model and in the bundle, so that both draw the same numbers."""


class Yardstick:
    def __init__(self, source: Source, input_names: Sequence[str]) -> None:
        self._source, self._input_names = source, input_names
        self._loaded: dict[bool, Reference] = {}
        self.is_random = seed_random_ops(parse(read_skeleton(source)), lambda: SEED)

    def run(self, feeds: Mapping[str, Any], *, optimise: bool = False) -> list[Any]:
        # A random op goes on from where its last run stopped.
        if optimise not in self._loaded or self.is_random:
            self._loaded[optimise] = self._load(self._model(), optimise=optimise)
        return self._loaded[optimise].run(feeds)

    def inner(self, names: Sequence[str], feeds: Mapping[str, Any], *, optimise: bool) -> dict[str, Any]:
        """Those of the named values that the source model has."""
        model = self._model()
        made = {name for node in model.graph.node for name in node.output}
        wanted = [name for name in dict.fromkeys(names) if name in made]
        listed = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in listed)
        reference = self._load(model, optimise=optimise)
        return dict(zip(reference.output_names, reference.run(feeds), strict=True))

    def _model(self) -> onnx.ModelProto:
        """Its inputs and outputs lose their sizes, which a manifest may have overridden."""
        model = onnx.load(self._source.path, format="protobuf", load_external_data=False)
        inputs = (value for value in model.graph.input if value.name in self._input_names)
        for value in (*inputs, *model.graph.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        model.graph.ClearField("value_info")
        seed_random_ops(model, lambda: SEED)
        return model

    def _load(self, model: onnx.ModelProto, *, optimise: bool) -> Reference:
        """onnxruntime follows no link out of the data's folder, and in the Hub's cache every file is one."""
        entries = [e for tensor in _tensors(model) for e in tensor.external_data if e.key == "location"]
        files = {place: self._source.data_file(place).resolve() for place in {e.value for e in entries}}
        folder = os.path.commonpath([file.parent for file in files.values()]) if files else None
        for entry in entries:
            entry.value = os.path.relpath(files[entry.value], folder)
        return Reference(model.SerializeToString(), optimise=optimise, data_folder=folder)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for held in node.attribute:
            yield from (held.t, *held.tensors)
            yield from (tensor for body in (held.g, *held.graphs) for tensor in body.initializer)
