"""Plans one variant: prepare the graph, cut it, learn what becomes of each shard, merge the results.

It waits for nothing, and calls nobody. So the driver can step it on a thread, and a worker can run it up to the
first thing that it was not told.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from passes.graph.control import is_control
from passes.opsets.expansion import has_function_body
from passes.shards import Use
from workers.planning.cutting.bisect import Bisection
from workers.planning.cutting.cut import Cut, cut
from workers.planning.cutting.layouts import with_channels_last
from workers.planning.cutting.placed import Inside, Outside
from workers.planning.loading.load import Loading
from workers.planning.merging.merge import Part, merge, require_runnable
from workers.planning.plan import Plan
from workers.planning.preparing.constant_folding import fold_constants
from workers.planning.preparing.prepare import VariantGraph, prepare
from workers.planning.protocol.failures import PlanningRunner
from workers.planning.protocol.given import ModelOutline
from workers.planning.protocol.lent import Unlent
from workers.planning.protocol.messages import (
    Outcome,
    PlanOrder,
    WantedContents,
    WantedShard,
    WantedShards,
)

T = TypeVar("T")
Wanted = WantedShards | WantedContents


@dataclass
class Planner:
    outline: ModelOutline
    order: PlanOrder
    outcomes: Mapping[str, Outcome]
    """By the digest of each shard. Its owner adds to it between steps."""
    runner: PlanningRunner

    def steps(self) -> Generator[Wanted | Plan, None, None]:
        """Yields what it lacks, each time that it can go no further, and at last the plan."""
        order, runner = self.order, self.runner
        loading = Loading(self.outline, runner)
        yield from _once_lent(loading.reveal)
        loading.upgrade()
        graph = prepare(loading, order.job, order.dims, order.pins)
        while True:
            cuts = cut(graph, order.clustering, runner)
            results = yield from self._settle(
                graph, with_channels_last(graph, cuts) if order.has_kernels else cuts
            )
            if not self._reshape_around_failures(graph, results):
                break
        parts = [self._placed(part) if isinstance(part, Inside) else part for part in results]
        with self.outline.gathering():
            plan = merge(graph, parts, order.allowances, runner)
        if order.loads_fallback:
            require_runnable(plan, runner)
        yield plan.model_copy(
            update={
                "read": tuple(sorted(graph.reads.values)),
                "compared": tuple(sorted(graph.reads.compared)),
                "may_be_cached": not graph.reads.has_weights,
                "dumps": {"driver": runner.dumps},
            }
        )

    def _settle(self, graph: VariantGraph, cuts: Sequence[Cut]) -> Generator[Wanted, None, list[Part]]:
        def encapsulate(groups: Sequence[Sequence[ir.Node]]) -> list[Use]:
            with self.runner.running("encapsulate"), self.outline.gathering():
                return graph.encapsulate(groups)

        groups = [each for each in cuts if isinstance(each, tuple)]
        bisection = yield from _once_lent(lambda: Bisection(groups, encapsulate, self.outcomes))
        outside = sum(isinstance(each, Outside) for each in cuts)
        while uses := bisection.unsettled():
            yield WantedShards(shards=tuple(_wanted(graph, use) for use in uses), outside=outside)
        settled = iter(bisection.settled())
        return [part for each in cuts for part in (next(settled) if isinstance(each, tuple) else [each])]

    def _reshape_around_failures(self, graph: VariantGraph, results: Sequence[Part]) -> bool:
        """Returns whether the graph must be cut again."""
        clusters = (part for part in results if isinstance(part, Inside))
        failed = {part.use.nodes[0]: why for part in clusters if (why := part.outcome.failure)}
        to_enter = {
            node: f"it failed as a whole: {failure.describe()}"
            for node, failure in failed.items()
            if is_control(node) and node not in graph.to_enter
        }
        graph.to_enter |= to_enter
        return fold_constants(graph, failed, self.runner) or bool(to_enter)

    def _placed(self, part: Inside) -> Inside | Outside:
        use, failure = part.use, part.outcome.failure
        if failure is None:
            return part
        node = use.nodes[0]
        if not (failure.reproducer and node.op_type.isalnum()):
            return Outside(node, failure.describe())
        name = f"{node.op_type}-{use.shard.digest[:12]}-{self.order.device}"
        return Outside(node, failure.describe(), reproducer_name=name, reproducer=failure.reproducer)


def _once_lent(step: Callable[[], T]) -> Generator[WantedContents, None, T]:
    """For a step that harms nothing when it lacks a tensor. Any other makes the planning start over."""
    while True:
        try:
            return step()
        except Unlent as unlent:
            yield WantedContents(numbers=unlent.numbers)


def _wanted(graph: VariantGraph, use: Use) -> WantedShard:
    nodes, opset = use.nodes, graph.model.opset_imports.get("", 0)
    return WantedShard(
        shard=use.shard,
        ops=tuple(sorted({node.op_type for node in nodes})),
        can_expand=len(nodes) == 1 and has_function_body(nodes[0], opset),
    )
