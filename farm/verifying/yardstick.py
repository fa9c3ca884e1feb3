"""onnxruntime on a bundle's source model: the answers that the bundle must give."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.verifying.branches import TAKEN, has_branches, watch_branches
from farm.verifying.padding import zeroed
from farm.verifying.source_model import read_model
from farm_runtime.bundle.nodes import all_nodes
from farm_runtime.bundle.padding import Padding
from farm_runtime.bundle.precision import Precision
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from farm_runtime.serving.randomness import seed_random_ops
from passes.graph.inlining import inline_functions
from passes.ops import signature_of
from passes.opsets.randomness import spell_out_randomness
from workers.check.compare import is_float
from workers.check.reference.adapting import adapt, clear_unused_rows, has_bfloat16
from workers.check.reference.editing import bodies
from workers.check.reference.exact_products import may_saturate
from workers.check.reference.rounding import Rerounded
from workers.planning.loading.parsing import parse

SEED = 1
"""Random ops get it in the source model and in the bundle, so that both draw the same numbers."""

_FLOATS = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.DOUBLE,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
)
_FEW, _RUNS_FOR_FEW = 16, 50
"""In a result of few elements, such as one score, the noise of the usual runs may all be small by chance."""

Results = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    results: Results
    branches: dict[str, bool]
    """Whether the run took each of the model's branches and bodies."""


@dataclass(frozen=True)
class _Session:
    reference: Reference
    branches: Sequence[str]


class Yardstick:
    """Results are by name. `inner` names further values to show; those that the model lacks are left out."""

    def __init__(
        self,
        source: Source,
        input_names: Sequence[str],
        *,
        takes_seed: bool = False,
        padding: Padding | None = None,
        threads: int | None = None,
    ) -> None:
        """If the bundle `takes_seed`, the model's random ops are made to draw the noise that the bundle's do."""
        self._source, self._input_names, self._takes_seed = source, input_names, takes_seed
        self._load = partial(Reference, threads=threads or 0)
        self._padding = padding
        self._loaded: _Session | None = None
        skeleton = parse(read_skeleton(source))
        self._input_types = {each.name: each.type.tensor_type.elem_type for each in skeleton.graph.input}
        self.is_random = seed_random_ops(skeleton, lambda: SEED)
        found = [signature_of(node) for node in all_nodes(skeleton)]
        self.is_quantised = any(each.operands or each.result for each in found)
        self._has_bfloat16 = has_bfloat16(skeleton.graph)
        self._needs_inlining = (
            any(each.is_product for each in found) or self._has_bfloat16 or has_branches(skeleton)
        )

    def run(self, feeds: Mapping[str, Any], inner: Sequence[str] = ()) -> Answer:
        """With 8-bit products exact, as ONNX defines them, whatever this machine's CPU."""
        # A random op goes on from where its last run stopped, so it needs a new session each time.
        if inner or self.is_random:
            session = self._exact(inner)
        else:
            session = self._loaded = self._loaded or self._exact(())
        results = self._named(session.reference.output_names, session.reference.run(feeds), feeds)
        branches: dict[str, bool] = {}
        for name, mark in zip(session.branches, results.pop(TAKEN, ()), strict=True):
            branches[name] = branches.get(name, True) and bool(mark)  # Nodes may share a name.
        return Answer(results, branches)

    def run_converted(self, feeds: Mapping[str, Any]) -> Answer:
        """For another model than the bundle's own, which may take fewer inputs, or floats of another width."""
        converted = {name: array for name, array in feeds.items() if name in self._input_types}
        for name, array in converted.items():
            if (kind := self._input_types[name]) in _FLOATS and is_float(array):
                converted[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(kind), copy=False)
        return self.run(converted)

    def saturating(self, feeds: Mapping[str, Any]) -> Results | None:
        """With onnxruntime's own 8-bit products, as a fallback step has them. None if the model has none."""
        if not self.is_quantised:
            return None
        model, folder = self._model(())
        types = _types(model)
        if not any(may_saturate(node, types) for node in all_nodes(model)):
            return None
        reference = self._load(model.SerializeToString(), data_folder=folder)
        return self._named(reference.output_names, reference.run(feeds), feeds)

    def rounded_otherwise(
        self, feeds: Mapping[str, Any], inner: Sequence[str] = (), *, precision: Precision = "exact"
    ) -> Iterator[Results]:
        """Results that are as right as `run`'s: with optimisations on, and with the last bits rounded otherwise.

        The first alone is too little. It often rounds just as `run` does, even in a model where one last bit
        moves a quantisation step and, through it, every output. Products round as `precision` has them.
        """
        model, folder = self._model(inner)
        model = _inlined(model)
        types = _types(model)
        # The optimiser turns int8 weights into products that may saturate, which would excuse any error.
        if not self.is_quantised or onnx.TensorProto.INT8 not in types.values():
            with contextlib.suppress(OnnxRuntimeError):
                clear_unused_rows((cleared := copy.deepcopy(model)).graph)
                optimised = self._load(cleared.SerializeToString(), optimise=True, data_folder=folder)
                yield self._named(optimised.output_names, optimised.run(feeds), feeds)
                del optimised, cleared
        with contextlib.suppress(OnnxRuntimeError):
            noisy = Rerounded(model, types, precision=precision, data_folder=folder)
            for lean in noisy.leans[: 1 if self.is_random else None]:
                yield self._named(noisy.output_names, results := noisy.run(feeds, lean), feeds)
            if (
                precision == "int8"
                and not self.is_random
                and any(each.size < _FEW for each in results if isinstance(each, np.ndarray))
            ):
                for _ in range(_RUNS_FOR_FEW):
                    yield self._named(noisy.output_names, noisy.run(feeds, 1), feeds)

    def _named(self, names: Sequence[str], results: Sequence[Any], feeds: Mapping[str, Any]) -> Results:
        """With zeros at padded positions, as the bundle has, no figure counts those."""
        named = dict(zip(names, results, strict=True))
        return zeroed(self._padding, named, feeds) if self._padding else named

    def _exact(self, inner: Sequence[str]) -> _Session:
        model, folder = self._model(inner)
        adapt(model.graph, _types(model) if self.is_quantised or self._has_bfloat16 else {})
        branches = watch_branches(model)
        return _Session(self._load(model.SerializeToString(), data_folder=folder), branches)

    def _model(self, inner: Sequence[str]) -> tuple[onnx.ModelProto, str | None]:
        """With the folder of its external data. Its ends lose their sizes, which a manifest may override."""
        model, folder = read_model(self._source)
        if self._takes_seed:
            model = _with_the_farms_noise(model)
        graph = model.graph
        for value in (*(value for value in graph.input if value.name in self._input_names), *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        graph.ClearField("value_info")
        hidden = {name for node in graph.node for name in node.output} - {end.name for end in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(inner) if name in hidden)
        seed_random_ops(model, lambda: SEED)
        return _inlined(model) if self._needs_inlining else model, folder


def _with_the_farms_noise(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.serde.deserialize_model(proto)
    inline_functions(model)
    spell_out_randomness(model, default_seed=SEED)
    return ir.serde.serialize_model(model)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function of another opset stays a call."""
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _types(model: onnx.ModelProto) -> dict[str, int]:
    """Of all the tensors whose type onnx can tell."""
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    types: dict[str, int] = {}
    for graph in (model.graph, *(body for node in all_nodes(model) for body in bodies(node))):
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        values = (*graph.input, *graph.output, *graph.value_info)
        types |= {value.name: kind for value in values if (kind := value.type.tensor_type.elem_type)}
    return types
