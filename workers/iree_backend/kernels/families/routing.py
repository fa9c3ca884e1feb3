"""Which experts a token goes to. A route is one token's way through one expert, and they are numbered by token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, Grid, InRowBlocks, Sealed, loads
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.elements import FLOAT, INT32, INT64
from workers.iree_backend.mlir.fast_functions import above, exp_of_negative
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value

_LOW_HALF = 2**32 - 1
Reader = Callable[[Index], Value]
"""Gives one token's number for an expert."""


@dataclass(frozen=True)
class Router:
    experts: int
    chosen: int
    normalises: bool
    """The shares of the chosen add up to 1."""

    def route(
        self, code: Block, score: Reader, given: Reader | None, keep: Callable[[Index, Value, Value], None]
    ) -> Callable[[Value], Value]:
        """Calls `keep` with the place, the number and the weight of each chosen expert, best first.

        The result turns a weight into a share. Without weights that are `given`, that is a softmax of the scores.
        """
        top = score(self._best(code, score, None) & _LOW_HALF)
        weight = given or (lambda expert: exp_of_negative(score(expert) - top))
        so_far = [code.constant(2**63 - 1, INT64), code.constant(0, FLOAT)]
        for place in code.range(0, self.chosen, carried=so_far):
            rank = self._best(code, score, so_far[0])
            keep(place, rank & _LOW_HALF, own := weight(rank & _LOW_HALF))
            so_far[:] = rank, so_far[1] + own
        total = [so_far[1] if self.normalises else code.constant(1 if given else 0, FLOAT)]
        for expert in () if self.normalises or given else code.range(0, self.experts, carried=total):
            total[0] += weight(expert)
        return lambda own: above(own * total[0].equals(0).choose(0, 1 / total[0]), 0)

    def _best(self, code: Block, score: Reader, below: Value | None) -> Value:
        """A rank is a score's bits over its expert's number, so the last of equals wins, as in onnxruntime.

        A NaN wins over all, and so reaches the result.
        """
        best = [code.constant(-(2**63), INT64)]
        for expert in code.range(0, self.experts, carried=best):
            own = score(expert)
            size = abs(own).bits_as(INT32)
            rank = (own < 0).choose(-size, size).to(INT64) << 32 | expert
            best[0] = best[0].maximum(rank if below is None else (rank < below).choose(rank, best[0]))
        return best[0]


@dataclass(eq=False, kw_only=True)
class Choosing(Sealed, InRowBlocks):
    """Its rows are tokens. Its results are the expert and the share of each route."""

    family = "rows"

    router: Router
    scores: Term
    weights: Term | None

    def operands(self) -> Sequence[Term]:
        return [self.scores, *([self.weights] if self.weights else [])]

    def write(self, frame: Frame) -> None:
        for token in self.own_rows(frame):
            self._route(frame, token)

    def _route(self, frame: Frame, token: Index) -> None:
        experts, shares = (frame.pointers[result] + token * self.router.chosen for result in self.results)

        def keep(place: Index, expert: Value, weight: Value) -> None:
            (experts + place).store(expert)
            (shares + place).store(weight)

        def reader(term: Term) -> Reader:
            return lambda expert: frame.element(term, token, expert)

        given = reader(self.weights) if self.weights else None
        share = self.router.route(frame.code, reader(self.scores), given, keep)
        for place in frame.code.range(0, self.router.chosen):
            (shares + place).store(share((shares + place).load()))


@dataclass(eq=False, kw_only=True)
class Grouping(Sealed):
    """Sorts the routes by expert. Its second result has `groups` rows: an expert, its first route and its count.

    Only chosen experts have a group. The rows that are left over have a count of 0.
    """

    family = "rows"

    experts: int
    chosen: View
    groups: Expr
    columns: Expr = ONE

    def __post_init__(self) -> None:
        if 8 * self.experts > STACK_BYTES:
            raise UnfitError("there are too many experts")

    def operands(self) -> Sequence[Term]:
        return loads(self.chosen)

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.groups)

    def grid(self) -> Grid:
        return (1,)

    def write(self, frame: Frame) -> None:
        code, (order, groups) = frame.code, (frame.pointers[result] for result in self.results)
        counts, routes, zero = code.scratch(INT64, self.experts), code.size(self.rows), code.number(0)

        def counted(route: Index) -> Value:
            place = counts + frame.address(self.chosen, route).load()
            place.store((before := place.load()) + 1)
            return before

        code.fill(groups, 3 * code.size(self.groups), zero.spread(1))
        code.fill(counts, self.experts, zero.spread(1))
        for route in code.range(0, routes):
            counted(route)
        so_far = [zero, zero]
        for expert in code.range(0, self.experts, carried=so_far):
            (group, first), count = so_far, (counts + expert).load()
            with code.when(count > 0):
                for place, number in enumerate((code.number(expert), first, count)):
                    (groups + (3 * group + place)).store(number)
            (counts + expert).store(first)
            so_far[:] = group + (count > 0).to(INT64), first + count
        for route in code.range(0, routes):
            (order + counted(route)).store(code.number(route))
