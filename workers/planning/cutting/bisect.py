"""Finds the fewest nodes of a failed shard that fail, and keeps the rest compiled."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passes.graph.edges import post_order
from passes.shards import Use
from workers.messages.results import Failure
from workers.planning.cutting.placed import Inside
from workers.planning.protocol.messages import Outcome

_WORTH_QUARTERING = 32

Encapsulate = Callable[[Sequence[Sequence[ir.Node]]], list[Use]]


@dataclass
class _Split:
    use: Use
    split_because: Failure | None = None
    parts: list["_Split"] = field(default_factory=list)


class Bisection:
    """All uses of a shard are split alike, so a failing node of a repeated block is found once.

    The parts do not depend on the order in which outcomes arrive.
    """

    def __init__(
        self, groups: Sequence[Sequence[ir.Node]], encapsulate: Encapsulate, outcomes: Mapping[str, Outcome]
    ) -> None:
        """`outcomes` goes on filling."""
        self._encapsulate, self._outcomes = encapsulate, outcomes
        self._wholes = [_Split(use) for use in encapsulate(groups)]
        self._open = _alike(self._wholes)

    def unsettled(self) -> list[Use]:
        """Splits whatever has failed. Gives one use of each shard whose outcome is still missing."""
        waiting, still_open = deque(self._open), []
        while waiting:
            pieces = waiting.popleft()
            use = pieces[0].use
            outcome = self._outcomes.get(use.shard.digest)
            if outcome is None:
                still_open.append(pieces)
            elif outcome.failure and len(use.nodes) > 1:
                waiting += self._split(pieces, outcome.failure)
        self._open = still_open
        return list({pieces[0].use.shard.digest: pieces[0].use for pieces in still_open}.values())

    def settled(self) -> list[list[Inside]]:
        """For each group, the parts that it became, in an order in which they can run."""
        return [self._leaves(whole) for whole in self._wholes]

    def _split(self, pieces: Sequence[_Split], failure: Failure) -> list[list[_Split]]:
        parts = _parts(pieces[0].use.nodes, failure)
        uses = iter(
            self._encapsulate([[each.use.nodes[at] for at in part] for each in pieces for part in parts])
        )
        for piece in pieces:
            piece.parts = [_Split(next(uses), failure) for _ in parts]
        return _alike([part for piece in pieces for part in piece.parts])

    def _leaves(self, piece: _Split) -> list[Inside]:
        if piece.parts:
            return [leaf for part in piece.parts for leaf in self._leaves(part)]
        return [Inside(piece.use, self._outcomes[piece.use.shard.digest], piece.split_because)]


def _alike(pieces: Sequence[_Split]) -> list[list[_Split]]:
    by_shard: dict[str, list[_Split]] = {}
    for piece in pieces:
        by_shard.setdefault(piece.use.shard.digest, []).append(piece)
    return list(by_shard.values())


def _parts(nodes: Sequence[ir.Node], failure: Failure) -> list[Sequence[int]]:
    """If a node took none of the indices that the check's values led to, they become inputs, which are drawn valid."""
    if failure.kind == "unchecked" and failure.culprit is not None and failure.culprit < len(nodes):
        settings = [value for value in nodes[failure.culprit].inputs[1:] if value is not None]
        if before := set(post_order(settings, set(nodes))):
            return [
                [at for at, node in enumerate(nodes) if (node in before) == side] for side in (True, False)
            ]
    return list(itertools.starmap(range, itertools.pairwise(_cuts(nodes, failure))))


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
