"""The generator's two entry points: one before a shard's graph is imported, and one after."""

import onnx
import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.iree_backend.kernels.cpus import cpu_for
from workers.iree_backend.kernels.dispatches import Dispatches
from workers.iree_backend.kernels.selection.graph import select
from workers.iree_backend.kernels.selection.planner import Planner
from workers.iree_backend.kernels.wiring import wire
from workers.messages.requests import Recipe

_KEY = "farm.kernels"


def place_kernels(shard: Shard, model: ir.Model, recipe: Recipe, target: Target) -> None:
    """Replaces the nodes that kernels compute. The kernels travel in the model's metadata."""
    cpu = cpu_for(target.architecture, target.features)
    if cpu is None or model.opset_imports.get("", 0) < OLDEST_OPSET:
        return
    inputs = len(shard.inputs)
    selected = select(model.graph, inputs, _analysis(shard, model), Planner(cpu), narrow_products=False)
    if selected.kernels:
        model.metadata_props[_KEY] = wire(model, inputs, selected).model_dump_json()


def with_kernels(module: str, model: onnx.ModelProto) -> str:
    """`module` is the MLIR that `model` was imported as."""
    stored = next((entry.value for entry in model.metadata_props if entry.key == _KEY), "{}")
    return Dispatches.model_validate_json(stored).spliced_into(module)


def _analysis(shard: Shard, model: ir.Model) -> ShapeAnalysis:
    """A kernel reads each size from some tensor's dim, so a dim over sizes that none has is a size of its own."""
    given = [*shard.inputs, *shard.parameters]
    dims = {text: Expr.parse(text) for facts in given if facts for text in facts.shape}
    own = {
        text: f"whole{number}"
        for number, (text, dim) in enumerate(dims.items())
        if any(symbol.name not in dims for symbol in dim.symbols())
    }
    return ShapeAnalysis(
        model,
        {
            value: Facts(facts.dtype, tuple(own.get(text, text) for text in facts.shape), facts.value)
            for value, facts in zip(model.graph.inputs, given, strict=True)
            if facts
        },
    )
