"""Puts the farm's own kernels in the place of the nodes that they can compute."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.iree_backend.kernels.cpus import Dot, cpu_for
from workers.iree_backend.kernels.families.product import Product
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.stages.selecting import select
from workers.iree_backend.stages.wiring import wire
from workers.messages.requests import Recipe


@dataclass(frozen=True)
class PlacedKernels:
    executable: str = ""
    """The MLIR of them all."""
    tunable: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each signature of a kernel, the choices that a recipe can make in the place of the untuned one."""
    narrows: bool = False
    """Whether any product takes its operands as bfloat16."""


def place_kernels(shard: Shard, model: ir.Model, recipe: Recipe, target: Target) -> PlacedKernels:
    cpu = cpu_for(target.architecture, target.features)
    if cpu is None or model.opset_imports[""] < OLDEST_OPSET:
        raise NotImplementedError("no kernel is written for this CPU or this opset")
    narrows = recipe.precision == "bf16"
    if narrows and cpu.bfloats is None:  # It stands in for a CPU that has them, in the check.
        cpu = replace(cpu, bfloats=Dot(ir.DataType.BFLOAT16, ir.DataType.BFLOAT16))
    planner = KernelPlanner(cpu, recipe.choices, narrows=narrows)
    selected = select(model.graph, len(shard.inputs), _analysis(shard, model), planner)
    if not selected.kernels:
        raise NotImplementedError("no kernel fits any of its nodes")
    signatures = (kernel.signature for kernel in selected.kernels if kernel.signature)
    return PlacedKernels(
        executable=wire(model, len(shard.inputs), selected),
        tunable={signature: planner.alternatives[signature] for signature in signatures},
        narrows=any(isinstance(k, Product) and k.panels.tile.dot == cpu.bfloats for k in selected.kernels),
    )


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
