"""onnxruntime on a bundle's source model: the answers that the bundle must give."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.inliner

from farm.model.graph import parse
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.verifying.source_model import read_model
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from farm_runtime.serving.randomness import seed_random_ops
from workers.check.rounding import with_random_rounding

SEED = 1
"""Random ops get it in the source model and in the bundle, so that both draw the same numbers."""
_NOISY_RUNS = 3

Results = dict[str, Any]


class Yardstick:
    """Results are by name. `inner` names further values to show; those that the model lacks are left out."""

    def __init__(self, source: Source, input_names: Sequence[str]) -> None:
        self._source, self._input_names = source, input_names
        self._loaded: Reference | None = None
        self.is_random = seed_random_ops(parse(read_skeleton(source)), lambda: SEED)

    def run(self, feeds: Mapping[str, Any], inner: Sequence[str] = ()) -> Results:
        # A random op goes on from where its last run stopped, so it needs a new session each time.
        if inner or self.is_random:
            return _results(self._plain(inner), feeds)
        self._loaded = self._loaded or self._plain(())
        return _results(self._loaded, feeds)

    def rounded_otherwise(self, feeds: Mapping[str, Any], inner: Sequence[str] = ()) -> list[Results]:
        """Results that are as right as `run`'s: with optimisations on, and with the last bits rounded at random.

        The first alone is too little. It often rounds just as `run` does, even in a model where one last bit
        moves a quantisation step and, through it, every output.
        """
        model, folder = self._model(inner)
        results = []
        with contextlib.suppress(OnnxRuntimeError):
            results.append(
                _results(Reference(model.SerializeToString(), optimise=True, data_folder=folder), feeds)
            )
        with contextlib.suppress(OnnxRuntimeError, onnx.shape_inference.InferenceError):
            noisy = Reference(_rounding_at_random(model), data_folder=folder)
            results += [_results(noisy, feeds) for _ in range(1 if self.is_random else _NOISY_RUNS)]
        return results

    def _plain(self, inner: Sequence[str]) -> Reference:
        model, folder = self._model(inner)
        return Reference(model.SerializeToString(), data_folder=folder)

    def _model(self, inner: Sequence[str]) -> tuple[onnx.ModelProto, str | None]:
        """With the folder of its external data. Its ends lose their sizes, which a manifest may override."""
        model, folder = read_model(self._source)
        graph = model.graph
        for value in (*(value for value in graph.input if value.name in self._input_names), *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        graph.ClearField("value_info")
        hidden = {name for node in graph.node for name in node.output} - {end.name for end in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(inner) if name in hidden)
        seed_random_ops(model, lambda: SEED)
        return model, folder


def _results(reference: Reference, feeds: Mapping[str, Any]) -> Results:
    return dict(zip(reference.output_names, reference.run(feeds), strict=True))


def _rounding_at_random(model: onnx.ModelProto) -> bytes:
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.output, *graph.value_info)
    types = {value.name: kind for value in values if (kind := value.type.tensor_type.elem_type)}
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    return with_random_rounding(model, stored | types)
