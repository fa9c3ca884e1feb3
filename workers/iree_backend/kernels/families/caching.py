"""Rotates a decoder's queries and keys, and appends the keys and values to its cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from workers.iree_backend.kernels.families.kernel import (
    WORKGROUP_ELEMENTS,
    Grid,
    Sealed,
    ceil,
    loads,
    typical,
)
from workers.iree_backend.kernels.families.turn import Turn
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Buffer, View
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, greater, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, shuffle


@dataclass(frozen=True)
class Rotary:
    cos: Term
    sin: Term
    """Both have a row for each position."""
    shape: tuple[Expr, int]
    is_interleaved: bool
    positions: Term | None
    """By batch and token. Without them, a token's position is its place in the cache."""


@dataclass(eq=False, kw_only=True)
class Caching(Sealed):
    """`new` are the queries, keys and values, with the axes batch, token, head and column.

    The results have the axes batch, head of the cache, row and column. A query's row is its token, then its place
    in the head's group. A present cache may lie in the memory of its past one, and nothing is then copied.
    """

    family = "cache"

    new: tuple[Term, Term, Term]
    past: tuple[View, ...]
    turn: Turn
    rotary: Rotary | None
    batch: Expr
    heads: int
    group: int

    def operands(self) -> Sequence[Term]:
        tables = [self.rotary.cos, self.rotary.sin, self.rotary.positions] if self.rotary else []
        return [*self.new, *loads(*self.past), self.turn.lasts, *filter(None, tables)]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), *self.turn.sizes, *(self.rotary.shape[:1] if self.rotary else ()))

    def successions(self) -> dict[Buffer, Buffer]:
        return dict(zip(list(self.results)[1:], (view.buffer for view in self.past), strict=False))

    @property
    def _tokens(self) -> int:
        return max(WORKGROUP_ELEMENTS // ((self.group + 2) * typical(self.columns)), 1)

    def grid(self) -> Grid:
        return ceil(self.turn.new, self._tokens), self.heads, self.batch

    def write(self, frame: Frame) -> None:
        code, (block, head, batch), width = frame.code, frame.workgroup, typical(self.columns)
        new, room = code.size(self.turn.new), code.size(self.turn.room)
        start, _ = self.turn.bounds(frame, batch)
        number, has_place = batch * self.heads + head, self.turn.has_place(frame, batch)
        queries, *caches = (frame.pointers[result] for result in self.results)
        with code.when(block.equals(0)):
            for cache, past in zip(caches, self.past, strict=False):
                with code.when(~cache.is_at(frame.address(past))):
                    kept = lesser(start, code.size(past.shape[2]))
                    self._carry_over(frame, cache + number * room * width, past, kept, start + new)
        for token in code.range(block * self._tokens, lesser((block + 1) * self._tokens, new)):
            position = self._position(frame, token, start)
            for member in code.range(0, self.group):
                place = queries + ((number * new + token) * self.group + member) * width
                self._put(frame, self.new[0], (batch, token, head * self.group + member), position, place)
            with code.when(has_place & (code.number(start + token) < room)):
                for cache, term, turned in zip(caches, self.new[1:], (position, None), strict=True):
                    place = cache + (number * room + start + token) * width
                    self._put(frame, term, (batch, token, head), turned, place)

    def _carry_over(self, frame: Frame, cache: Pointer, past: View, kept: Index, end: Index) -> None:
        """What follows the new tokens is 0."""
        code, (_, head, batch), width = frame.code, frame.workgroup, typical(self.columns)
        for row in code.range(0, kept):
            for span in code.spans(0, width, 4 * self.cpu.lanes):
                line = Evaluation(frame, batch, head, row, span=span).vector(*loads(past))
                (cache + (row * width + span.start)).store(line)
        for row in code.range(end, code.size(self.turn.room)):
            for span in code.spans(0, width, 4 * self.cpu.lanes):
                (cache + (row * width + span.start)).store(code.constant(0, cache.element, span.lanes))

    def _position(self, frame: Frame, token: Index, start: Index) -> Index | None:
        """A first prompt counts on from the very first of the positions that are given."""
        if self.rotary is None:
            return None
        code, position, given = frame.code, start + token, self.rotary.positions
        if given is not None:
            first = frame.element(given, 0, 0) + token
            own = frame.element(given, frame.workgroup[2], token)
            position = self.turn.is_first(frame).choose(first, own)
        return lesser(greater(position, 0), code.size(self.rotary.shape[0]) - 1)

    def _put(
        self, frame: Frame, term: Term, row: Sequence[Index], position: Index | None, place: Pointer
    ) -> None:
        code, rotary = frame.code, self.rotary
        half = rotary.shape[1] if rotary and position is not None else 0

        def given(start: Index, lanes: int) -> Value:
            return Evaluation(frame, *row, span=Span(start, lanes)).vector(term)

        def put(start: Index, line: Value) -> None:
            (place + start).store(line.to(place.element))

        for span in code.spans(0, half, self.cpu.lanes):
            assert rotary and position is not None
            at, lanes, tables = span.start, span.lanes, Evaluation(frame, position, span=span)
            cos, sin = tables.vector(rotary.cos), tables.vector(rotary.sin)
            if rotary.is_interleaved:
                pairs = given(2 * at, 2 * lanes)
                x, y = (shuffle(pairs, pairs, range(first, 2 * lanes, 2)) for first in (0, 1))
                woven = [lane + lanes * side for lane in range(lanes) for side in (0, 1)]
                put(2 * at, shuffle(x * cos - y * sin, y * cos + x * sin, woven))
            else:
                x, y = given(at, lanes), given(at + half, lanes)
                put(at, x * cos - y * sin)
                put(at + half, y * cos + x * sin)
        for span in code.spans(2 * half, typical(self.columns) - 2 * half, 2 * self.cpu.lanes):
            put(span.start, given(span.start, span.lanes))
