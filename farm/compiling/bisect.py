"""Finds the fewest nodes of a failed shard that fail, and keeps the rest compiled."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from farm.compiling.ladder import Ladder, LadderResult
from farm.compiling.ledger import shard_id
from farm.compiling.tasks import Tasks
from farm.events import ShardEnded, ShardsFound
from farm_runtime.bundle.target import Target
from passes.opsets.expansion import has_function_body
from passes.runner import PassRunner
from passes.shards import Use
from workers.messages.results import Failure
from workers.planning.prepare import VariantGraph

_WORTH_QUARTERING = 32


@dataclass(frozen=True)
class SettledCluster:
    """A cluster, or a part of one, with its code or its failure."""

    use: Use
    outcome: LadderResult
    split_because: Failure | None = None


@dataclass
class Bisection:
    tasks: Tasks
    prepared: VariantGraph
    target: Target
    runner: PassRunner
    is_repeatable: bool = True

    async def settle(
        self, groups: Sequence[Sequence[ir.Node]], cause: Failure | None = None
    ) -> list[list[SettledCluster]]:
        """For each group, the parts that it became, in an order in which they can run.

        All uses of a shard are split alike, so a failing node of a repeated block is found once.
        """
        uses = await self.tasks.context.on_graph(lambda: self._encapsulate(groups))
        alike: dict[str, list[int]] = {}
        for place, use in enumerate(uses):
            alike.setdefault(use.shard.digest, []).append(place)
        self.tasks.context.listener(ShardsFound(self.tasks.job.name, len(alike)))
        async with asyncio.TaskGroup() as tasks:
            settling = [
                (places, tasks.create_task(self._settle_shard([uses[place] for place in places], cause)))
                for places in alike.values()
            ]
        parts = {
            place: own for places, task in settling for place, own in zip(places, task.result(), strict=True)
        }
        return [parts[place] for place in range(len(uses))]

    def _encapsulate(self, groups: Sequence[Sequence[ir.Node]]) -> list[Use]:
        with self.runner.running("encapsulate"):
            return self.prepared.encapsulate(groups)

    async def _settle_shard(self, uses: list[Use], cause: Failure | None) -> list[list[SettledCluster]]:
        context, shard, nodes = self.tasks.context, uses[0].shard, uses[0].nodes
        opset = self.prepared.model.opset_imports.get("", 0)
        ladder = Ladder(
            context,
            self.tasks,
            shard,
            {node.op_type for node in nodes},
            lambda: len(nodes) == 1 and has_function_body(nodes[0], opset),
        )
        outcome = await ladder.settle(self.target)
        self.is_repeatable &= outcome.is_repeatable
        failure = outcome.tried.failure
        was_compiled = shard_id(shard.digest, self.target.flags) in context.ledger.compiled
        ending = failure.kind if failure else "compiled" if was_compiled else "cached"
        context.listener(ShardEnded(self.tasks.job.name, shard.digest, shard.nodes, ending))
        if failure is None or len(nodes) == 1:
            return [[SettledCluster(use, outcome, cause)] for use in uses]
        spans = list(itertools.pairwise(_cuts(nodes, failure)))
        settled = iter(await self.settle([use.nodes[a:b] for use in uses for a, b in spans], failure))
        return [[part for _ in spans for part in next(settled)] for _ in uses]


def _cuts(nodes: Sequence[ir.Node], failure: Failure) -> list[int]:
    """Any range of a topological order is convex, so no cut here can make a cycle.

    A node that the compiler pointed at is cut out at once, and so are the others of its op and attributes.
    """
    culprit = failure.culprit
    if culprit is None or culprit >= len(nodes):
        # Past the lowering, the part that fails pays for the whole ladder again, so it should be small.
        parts = 2 if failure.in_lowering or len(nodes) < _WORTH_QUARTERING else 4
        return [len(nodes) * part // parts for part in range(parts + 1)]
    suspects = [place for place, node in enumerate(nodes) if _looks_like(node, nodes[culprit])]
    if len(suspects) > max(1, len(nodes) // 8):
        suspects = [culprit]
    return sorted({0, len(nodes), *suspects, *(place + 1 for place in suspects)})


def _looks_like(node: ir.Node, culprit: ir.Node) -> bool:
    def signature(node: ir.Node) -> object:
        return node.op_type, len(node.inputs), sorted(map(str, node.attributes.values()))

    return node.op_type == culprit.op_type and signature(node) == signature(culprit)
