"""Puts the farm's own kernels in the place of the nodes that they can compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.inference import analyse_from
from workers.iree_backend.kernels.cpus import Dot, cpu_for
from workers.iree_backend.kernels.families.product import Product
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.stages.narrowing import misfits, narrowing_of
from workers.iree_backend.stages.selecting import select
from workers.iree_backend.stages.wiring import wire
from workers.messages.requests import Recipe
from workers.messages.results import Narrowing


@dataclass(frozen=True)
class PlacedKernels:
    executable: str = ""
    """The MLIR of them all."""
    tunable: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each signature of a kernel, the choices that a recipe can make in the place of the untuned one."""
    narrowing: Narrowing = field(default_factory=Narrowing)
    witnesses: Sequence[ir.Value] = ()
    """The values that `narrowing` tells of."""


def place_kernels(
    shard: Shard, model: ir.Model, recipe: Recipe, target: Target, projecting: set[str]
) -> PlacedKernels:
    """`projecting` names the nodes that had that trait before any rewrite."""
    cpu, graph, inputs = cpu_for(target.architecture, target.features), model.graph, len(shard.inputs)
    if cpu is None or model.opset_imports[""] < OLDEST_OPSET:
        raise NotImplementedError("no kernel is written for this CPU or this opset")
    if cpu.bfloats is None:  # It may stand in for a CPU that has them, in the check.
        cpu = replace(cpu, bfloats=Dot(ir.DataType.BFLOAT16, ir.DataType.BFLOAT16))
    while True:
        planner = KernelPlanner(cpu, recipe.choices, recipe.precision, projecting)
        selected = select(graph, inputs, _analysis(shard, model), planner)
        if not (unfit := misfits(graph, selected)):
            break
        projecting = projecting - unfit
    if not selected.kernels:
        raise NotImplementedError("no kernel fits any of its nodes")
    has_bfloats = any(isinstance(k, Product) and k.panels.tile.dot == cpu.bfloats for k in selected.kernels)
    if recipe.precision != "exact" and not (has_bfloats or selected.narrowed):
        raise NotImplementedError(f"none of its products can be in {recipe.precision}")
    narrowing = narrowing_of(recipe.precision, selected.narrowed, graph.inputs[inputs:])
    executable, witnesses = wire(model, inputs, selected)
    tunable = {k.signature: planner.alternatives[k.signature] for k in selected.kernels if k.signature}
    return PlacedKernels(executable, tunable, narrowing, witnesses)


def _analysis(shard: Shard, model: ir.Model) -> ShapeAnalysis:
    """A kernel reads each size from some tensor's dim, so a dim over sizes that none has is a size of its own."""
    given = [*shard.inputs, *shard.parameters]
    dims = {text: Expr.parse(text) for facts in given if facts for text in facts.shape}
    own = {
        text: f"whole{number}"
        for number, (text, dim) in enumerate(dims.items())
        if any(symbol.name not in dims for symbol in dim.symbols())
    }
    return analyse_from(
        model,
        {
            value: Facts(facts.dtype, tuple(own.get(text, text) for text in facts.shape), facts.value)
            for value, facts in zip(model.graph.inputs, given, strict=True)
            if facts
        },
    )
