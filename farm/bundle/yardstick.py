"""onnxruntime on a bundle's source model: the answers that the bundle must give."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx

from farm.model.graph import parse
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from workers.reference import Reference

_RANDOM_OPS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


class Yardstick:
    def __init__(self, source: Source, input_names: Sequence[str]) -> None:
        self._skeleton = read_skeleton(source)
        self._input_names = input_names

    def plain(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._plain.run(feeds)

    def optimised(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._optimised.run(feeds)

    @cached_property
    def is_random(self) -> bool:
        return any(node.op_type in _RANDOM_OPS for node in parse(self._skeleton).graph.node)

    def inner(self, names: Sequence[str], feeds: Mapping[str, Any], *, optimise: bool) -> dict[str, Any]:
        """Those of the named values that the source model has."""
        model = self._model()
        made = {name for node in model.graph.node for name in node.output}
        wanted = [name for name in dict.fromkeys(names) if name in made]
        listed = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in listed)
        reference = self._load(model, optimise=optimise)
        return dict(zip(reference.output_names, reference.run(feeds), strict=True))

    @cached_property
    def _plain(self) -> Reference:
        return self._load(self._model(), optimise=False)

    @cached_property
    def _optimised(self) -> Reference:
        return self._load(self._model(), optimise=True)

    def _model(self) -> onnx.ModelProto:
        """Its inputs lose their sizes, which a manifest may have overridden."""
        model = onnx.load(self._skeleton.source.path, load_external_data=False)
        for value in model.graph.input:
            if value.name in self._input_names and value.type.HasField("tensor_type"):
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
        model.graph.ClearField("value_info")
        return model

    def _load(self, model: onnx.ModelProto, *, optimise: bool) -> Reference:
        folder = self._skeleton.source.path.parent
        return Reference(model.SerializeToString(), optimise=optimise, data_folder=str(folder))
