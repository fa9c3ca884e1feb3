"""Merges the workers' results for one variant into its plan."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from farm.compiling.bisect import SettledCluster
from farm.compiling.tasks import Tasks, allowances
from farm.planning.describe import describe
from farm.planning.memory import order_by_memory
from farm.planning.placed import Outside, Placement
from farm.planning.plan import StoredKey, VariantPlan
from farm.planning.prepare import VariantGraph
from farm.planning.wiring import Wiring
from farm_runtime.bundle.target import Target
from farm_runtime.errors import FarmError
from passes.clustering import Cluster
from passes.runner import PassRunner
from passes.shapes import Expr
from passes.shards import Shard, encapsulate
from workers.messages.results import Inferred, Piece

_ROUND_SIZES = (1, 2, 720720)


def merge(
    prepared: VariantGraph,
    parts: Sequence[SettledCluster | Cluster],
    dims: Mapping[str, int],
    target: Target,
    tasks: Tasks,
    runner: PassRunner,
) -> tuple[VariantPlan, dict[str, Piece]]:
    with runner.running("merge"):
        placed = _place(prepared, parts)
        outcomes = {each.use.shard: each.part.outcome for each in placed if each.part}
        for shard, outcome in outcomes.items():
            if outcome.tried.code:
                require_agreement(shard, outcome.tried.code.inferred)
        placed, memory = order_by_memory(prepared, placed, allowances(tasks.options))
        wiring = Wiring(prepared)
        program = wiring.program(placed)
        report, clusters, reproducers = describe(placed, memory, dims, target)
        tried = [outcome.tried for outcome in outcomes.values()]
        plan = VariantPlan(
            program=program,
            constants=tuple(wiring.constants),
            shards=wiring.shards,
            codes={each.code.piece.prefix: StoredKey.of(each.key) for each in tried if each.code},
            verdicts=tuple(
                StoredKey.of(key) for outcome in outcomes.values() for key in outcome.verdict_keys
            ),
            report=report,
            clusters=clusters,
            reproducers=reproducers,
        )
    if tasks.context.compiling:
        _require_runnable(placed, runner)
    return plan, {each.code.piece.prefix: each.code.piece for each in tried if each.code}


def _place(prepared: VariantGraph, parts: Sequence[SettledCluster | Cluster]) -> list[Placement]:
    """Fallback nodes in a row become one step, so that onnxruntime is entered once for them."""
    items = [_outside(part) or part for part in parts]
    placed: list[Placement] = []
    for is_outside, run in itertools.groupby(items, lambda item: isinstance(item, Outside)):
        members = list(run)
        if is_outside:
            outside = tuple(item for item in members if isinstance(item, Outside))
            (use,) = encapsulate(prepared.model, prepared.shapes, [[item.node for item in outside]])
            placed.append(Placement(use, None, outside))
        else:
            placed += [Placement(item.use, item, ()) for item in members if isinstance(item, SettledCluster)]
    return [each for each in placed if each.use.outputs]


def _outside(part: SettledCluster | Cluster) -> Outside | None:
    if isinstance(part, Cluster):
        return Outside(part.nodes[0], part.reason or "")
    failure = part.outcome.tried.failure
    if failure is None:
        return None
    return Outside(part.use.nodes[0], failure.describe(), part.use.shard.digest, failure.reproducer)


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
            raise FarmError(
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


def _require_runnable(placed: Sequence[Placement], runner: PassRunner) -> None:
    """A bundle that cannot run should fail its build, not its user."""
    for each in {each.use.shard: each for each in placed if each.outside}.values():
        from farm_runtime.engines.reference import OnnxRuntimeError, Reference

        try:
            with runner.running("check_fallback"):
                Reference(each.use.shard.graph, threads=1)
        except OnnxRuntimeError as error:
            ops = ", ".join(sorted({item.node.op_type for item in each.outside}))
            raise FarmError(
                f"neither IREE nor onnxruntime can run {ops}: {each.outside[0].reason}; onnxruntime says: {error}"
            ) from None
