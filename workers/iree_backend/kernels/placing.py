"""The generator's entry points: one before a shard's graph is imported, one after, and questions about the result."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.iree_backend.kernels.cpus import Dot, cpu_for
from workers.iree_backend.kernels.dispatches import Dispatches
from workers.iree_backend.kernels.families.product import Product
from workers.iree_backend.kernels.selection.graph import select
from workers.iree_backend.kernels.selection.planner import Planner
from workers.iree_backend.kernels.wiring import wire
from workers.messages.requests import Recipe

_KEY = "farm.kernels"


class _Placed(Record):
    dispatches: Dispatches = Dispatches()
    alternatives: dict[str, tuple[str, ...]] = {}
    narrows: bool = False


def place_kernels(shard: Shard, model: ir.Model, recipe: Recipe, target: Target) -> None:
    """Replaces the nodes that kernels compute. The kernels travel in the model's metadata."""
    cpu = cpu_for(target.architecture, target.features)
    if cpu is None or model.opset_imports[""] < OLDEST_OPSET:
        raise NotImplementedError("no kernel is written for this CPU or this opset")
    narrows = recipe.precision == "bf16"
    if narrows and cpu.bfloats is None:  # It stands in for a CPU that has them, in the check.
        cpu = replace(cpu, bfloats=Dot(ir.DataType.BFLOAT16, ir.DataType.BFLOAT16))
    planner = Planner(cpu, recipe.choices, narrows=narrows)
    selected = select(model.graph, len(shard.inputs), _analysis(shard, model), planner)
    if not selected.kernels:
        raise NotImplementedError("no kernel fits any of its nodes")
    signatures = (kernel.signature for kernel in selected.kernels if kernel.signature)
    placed = _Placed(
        dispatches=wire(model, len(shard.inputs), selected),
        alternatives={signature: planner.alternatives[signature] for signature in signatures},
        narrows=any(isinstance(k, Product) and k.panels.tile.dot == cpu.bfloats for k in selected.kernels),
    )
    model.metadata_props[_KEY] = placed.model_dump_json()


def with_kernels(module: str, model: onnx.ModelProto) -> str:
    """`module` is the MLIR that `model` was imported as."""
    return _placed_in(model).dispatches.spliced_into(module)


def tunable_kernels(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """For each signature of a kernel, the choices that a recipe can make in the place of the untuned one."""
    return _placed_in(model).alternatives


def narrows_products(model: onnx.ModelProto) -> bool:
    """Whether any product takes its operands as bfloat16."""
    return _placed_in(model).narrows


def _placed_in(model: onnx.ModelProto) -> _Placed:
    return _Placed.model_validate_json(next((e.value for e in model.metadata_props if e.key == _KEY), "{}"))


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
