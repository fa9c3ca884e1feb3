"""Attention over a decoder's cache. It skips the keys that a query cannot see, and shares a long cache among cores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from passes.shapes import Expr
from passes.symbolic.expr import extremum, product
from workers.iree_backend.kernels.families.attention import LOWEST, Attention, Workgroup
from workers.iree_backend.kernels.families.kernel import Grid, InRowBlocks, Sealed, loads, typical
from workers.iree_backend.kernels.families.turn import Turn
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.fast_functions import above, exp_of_negative
from workers.iree_backend.mlir.sizes import Index, greater, leftover, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, listed

_ENOUGH_WORKGROUPS = 16
_LEAST_SHARE = 64
"""Of keys."""


@dataclass(eq=False, kw_only=True)
class Decoding(Sealed, Attention):
    """Its heads are the cache's, and the queries of a group are rows of one head, so that they share its reading.

    The keys are cut into `shares`. For each query and share, the result has the weighted sum of the values, then
    the greatest score, against which the weights were taken, and their sum.
    """

    turn: Turn
    group: int
    is_causal: bool
    window: int | None
    window_stops: bool
    """Whether it stays on the last real token, for the padding after it."""
    for_a_step: Sequence[tuple[View, View]]
    """The staged keys and values of a sliding cache, each with the present ones that a step reads in their place."""

    def operands(self) -> Sequence[Term]:
        return [*super().operands(), self.turn.lasts, *(load(present) for _, present in self.for_a_step)]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), *self.turn.sizes)

    @property
    def may_be_a_step(self) -> bool:
        return True

    @cached_property
    def shares(self) -> Expr:
        """An even number, unless it is 1."""
        wanted = _ENOUGH_WORKGROUPS // 2 // extremum("max", [product(super().grid()), 1])
        seen = extremum("min", [self.turn.total, self.window]) if self.window else self.turn.total
        return extremum("max", [2 * extremum("min", [wanted, seen // (2 * _LEAST_SHARE)]), 1])

    def grid(self) -> Grid:
        _, heads, batch = super().grid()
        return self.blocks * self.shares, heads, batch

    def write(self, frame: Frame) -> None:
        pointers = dict(frame.pointers)
        for staged, present in self.for_a_step:
            one, other = pointers[present.buffer], pointers[staged.buffer]
            pointers[staged.buffer] = replace(
                one, address=self.turn.is_step(frame).choose(one.address, other.address)
            )
        _KeyShare(self, replace(frame, pointers=pointers)).write()


class _KeyShare(Workgroup):
    def __init__(self, kernel: Decoding, frame: Frame) -> None:
        code, (number, _, batch) = frame.code, frame.workgroup
        self.own, self.shares = kernel, code.size(kernel.shares)
        # The last queries see the most keys, so they start first.
        super().__init__(kernel, frame, code.size(kernel.blocks) - 1 - number // self.shares)
        self.share, self.length = leftover(number, self.shares), None
        turn, (start, end) = kernel.turn, kernel.turn.bounds(frame, batch)
        origin = turn.dropped(frame, turn.is_step(frame).choose(end, start))
        self.start, self.end = start - origin, end - origin

    def keys(self) -> tuple[Index, Index]:
        first = self._seen_by(0)[0]
        count = greater(self._seen_by(self.rows - 1)[1] - first, 0)
        return first + count * self.share // self.shares, first + count * (self.share + 1) // self.shares

    def keys_for(self, first: Index, start: Index, count: Index) -> Index:
        last = lesser(first + self.kernel.scoring.rows, self.rows) - 1
        return greater(lesser(self._seen_by(last)[1] - start, count), 0)

    def masked(self, scores: Value, row: Index, span: Span) -> Value:
        code, places = self.code, listed(self.code, range(scores.lanes), INT32)
        first, end = (code.number(n - span.start).to(INT32) for n in self._seen_by(row))
        is_seen = places < end
        if self.own.window is not None:
            is_seen &= places >= first
        return is_seen.choose(scores, -math.inf)

    def finish(self, row: Index) -> None:
        code, kernel, (batch, head), width = self.code, self.own, self.head.place, self.head.width
        token, member = (self.first + row) // kernel.group, leftover(self.first + row, kernel.group)
        heads, (result,) = code.size(kernel.queries.shape[1]), kernel.results
        query = ((batch * code.size(kernel.turn.new) + token) * heads + head) * kernel.group + member
        place = self.head.frame.pointers[result] + (query * self.shares + self.share) * (width + 2)
        for span in code.spans(0, width, 2 * self.lanes):
            (place + span.start).store(
                (self.head.sums + (row * self.head.pitch + span.start)).load(span.lanes)
            )
        (place + width).store((self.greatest + row).load())
        (place + (width + 1)).store((self.norms + row).load())

    def _seen_by(self, row: Index) -> tuple[Index, Index]:
        kernel = self.own
        after = self.start + (self.first + row) // kernel.group + 1
        end = lesser(after, self.end) if kernel.is_causal else self.end
        if kernel.window is None:
            return 0, end
        return greater((end if kernel.window_stops else after) - kernel.window, 0), end


@dataclass(eq=False, kw_only=True)
class Merging(InRowBlocks):
    """Makes one softmax of a query's shares. A query that saw no key gets zeros."""

    family = "attention"

    parts: View
    """With the axes query, share and column."""
    sink: Term | None
    """For each query, the score of a key whose value is 0."""
    total: Term

    def operands(self) -> Sequence[Term]:
        return [*loads(self.parts), *([self.sink] if self.sink else [])]

    def write(self, frame: Frame) -> None:
        code, width = frame.code, typical(self.columns)
        shares, lanes = code.size(self.parts.shape[1]), 4 * self.cpu.lanes
        weights = code.scratch(FLOAT, _ENOUGH_WORKGROUPS)
        for row in self.own_rows(frame):
            sink = frame.element(self.sink, row) if self.sink else None
            top = [code.constant(LOWEST, FLOAT) if sink is None else above(sink, LOWEST)]
            for share in code.range(0, shares, carried=top):
                top[0] = above(top[0], frame.address(self.parts, row, share, width).load())
            norm = [code.constant(0, FLOAT) if sink is None else exp_of_negative(sink - top[0])]
            for share in code.range(0, shares, carried=norm):
                greatest = frame.address(self.parts, row, share, width)
                (weights + share).store(weight := exp_of_negative(greatest.load() - top[0]))
                norm[0] += weight * (greatest + 1).load()
            for span in code.spans(0, width, lanes):
                total = [code.constant(0, FLOAT, span.lanes)]
                for share in code.range(0, shares, carried=total):
                    part = frame.address(self.parts, row, share, span.start).load(span.lanes)
                    total[0] += part * (weights + share).load()
                known = {self.total: total[0] * (1 / above(norm[0], 0.5))}
                self.store(Evaluation(frame, row, span=span, known=known))
