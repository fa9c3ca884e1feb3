"""Merges the workers' results for one variant into its plan."""

import contextlib
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from passes.analyses import Allowances
from passes.runner import PassRunner
from passes.shapes import Expr
from passes.shards import Shard, encapsulate
from workers.messages.results import Inferred
from workers.planning.cutting.placed import Entered, Inside, Outside, PlacedStep
from workers.planning.merging.memory import order_by_memory
from workers.planning.merging.wiring import Wiring
from workers.planning.plan import Plan
from workers.planning.preparing.prepare import VariantGraph
from workers.planning.protocol.failures import PlanningError

_ROUND_SIZES = (1, 2, 720720)

Part = Inside | Outside | Entered


def merge(graph: VariantGraph, parts: Sequence[Part], allowances: Allowances, runner: PassRunner) -> Plan:
    with runner.running("merge"):
        items = _place(graph, parts)
        placed = [each for each in items if isinstance(each, PlacedStep)]
        entered = [each for each in items if isinstance(each, Entered)]
        for shard, code in {each.use.shard: each.code for each in placed if each.code}.items():
            require_agreement(shard, code.inferred)
        placed, peak = order_by_memory(graph, placed, entered, allowances)
        return Wiring(graph, items if entered else placed).plan(peak)


def _place(graph: VariantGraph, parts: Sequence[Part]) -> list[PlacedStep | Entered]:
    """Fallback nodes in a row become one step, so that onnxruntime is entered once for them."""
    placed: list[PlacedStep | Entered] = []
    for _, run in itertools.groupby(
        parts, lambda part: part.node.graph if isinstance(part, Outside) else None
    ):
        members = list(run)
        if outside := tuple(part for part in members if isinstance(part, Outside)):
            (use,) = encapsulate(graph.model, graph.shapes, [[part.node for part in outside]])
            placed.append(PlacedStep(use, None, outside))
        placed += [
            PlacedStep(part.use, part, ()) if isinstance(part, Inside) else part
            for part in members
            if not isinstance(part, Outside)
        ]
    return [each for each in placed if isinstance(each, Entered) or each.use.outputs]


def require_agreement(shard: Shard, inferred: Inferred) -> None:
    """The worker saw only the shard's inputs, and the driver the whole graph. Both must say the same."""
    for place, facts in enumerate(shard.outputs):
        dtype, shape = inferred.output_types[place], inferred.output_shapes[place]
        if facts is None or shape is None:
            continue
        agree = dtype in (None, facts.dtype) and len(shape) == len(facts.shape)
        for own, stated in zip(shape, facts.shape, strict=False):
            agree &= own is None or _are_equal(Expr.parse(own), Expr.parse(stated))
        if not agree:
            raise PlanningError(
                f"the two sides of a cut disagree on output {place} of shard {shard.digest[:12]}: the worker"
                f" inferred {ir.DataType(dtype or 0)} {list(shape)}, and the driver"
                f" {ir.DataType(facts.dtype)} {list(facts.shape)}"
            )


def _are_equal(own: Expr, stated: Expr) -> bool:
    """One side may know of a constraint that the other does not, such as two dims that must be equal.

    So unlike expressions conflict only if they differ even where every symbol has one round size.
    """
    names = [symbol.name for side in (own, stated) for symbol in side.symbols()]
    if own == stated or not {symbol.name for symbol in stated.symbols()} <= {s.name for s in own.symbols()}:
        return True
    for size in _ROUND_SIZES:
        with contextlib.suppress(ZeroDivisionError):
            if (own - stated).evaluate(dict.fromkeys(names, size)) == 0:
                return True
    return False


def require_runnable(plan: Plan, runner: PassRunner) -> None:
    """A bundle that cannot run should fail its build, not its user."""
    for shard, nodes in {step.shard: own.nodes for step, own in plan.steps() if not step.is_compiled}.items():
        from farm_runtime.engines.reference import OnnxRuntimeError, Reference

        try:
            with runner.timer.timed("check_fallback"):
                Reference(plan.shards[shard], threads=1)
        except OnnxRuntimeError as error:
            ops = ", ".join(sorted({node.op for node in nodes}))
            raise PlanningError(
                f"neither IREE nor onnxruntime can run {ops}: {nodes[0].why}; onnxruntime says: {error}"
            ) from None
