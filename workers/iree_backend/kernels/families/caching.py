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
from workers.iree_backend.kernels.families.rotary import Angles, Rotary, put_head
from workers.iree_backend.kernels.families.turn import Turn
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Buffer, View
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, greater, lesser


@dataclass(frozen=True)
class _Rows:
    """Of one head's keys and values."""

    starts: Sequence[Pointer]
    room: Index
    origin: Index
    """The place of the token in the first."""


@dataclass(eq=False, kw_only=True)
class Caching(Sealed):
    """`new` are the queries, keys and values, with the axes batch, token, head and column.

    The results have the axes batch, head of the cache, row and column. A query's row is its token, then its place
    in the head's group. A present cache may lie in the memory of its past one, and nothing is then copied.
    A sliding cache has two more results, of the turn's `staged_room`, which are filled unless the call is a step.
    """

    family = "cache"

    new: tuple[Term, Term, Term]
    past: tuple[View, ...]
    turn: Turn
    rotary: Rotary | None
    """Its positions are by batch and token. Without them, a token's position is its place in the cache."""
    batch: Expr
    heads: int
    group: int

    def operands(self) -> Sequence[Term]:
        return [
            *self.new,
            *loads(*self.past),
            self.turn.lasts,
            *(self.rotary.operands if self.rotary else ()),
        ]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), *self.turn.sizes, *(self.rotary.shape[:1] if self.rotary else ()))

    def successions(self) -> dict[Buffer, Buffer]:
        pairs = zip(list(self.results)[1:], self.past, strict=False)
        return {result: view.buffer for result, view in pairs if view.is_whole}

    @property
    def _tokens(self) -> int:
        return max(WORKGROUP_ELEMENTS // ((self.group + 2) * typical(self.columns)), 1)

    def grid(self) -> Grid:
        return ceil(self.turn.new, self._tokens), self.heads, self.batch

    def write(self, frame: Frame) -> None:
        code, turn, (block, head, batch) = frame.code, self.turn, frame.workgroup
        new, (start, end), has_place = (
            code.size(turn.new),
            turn.bounds(frame, batch),
            turn.has_place(frame, batch),
        )
        queries, *caches = (frame.pointers[result] for result in self.results)
        present = self._rows(frame, caches[:2], turn.room, turn.dropped(frame, end))
        shared, is_wanted = present, has_place
        if turn.window is not None:
            shared = self._rows(frame, caches[2:], turn.staged_room, turn.dropped(frame, start))
            is_wanted = ~turn.is_step(frame)
        with code.when(block.equals(0)):
            with code.when(is_wanted if shared is not present else None):
                self._carry_over(frame, shared, start)
            if shared is not present:  # One workgroup does it all, since rows move as they are read.
                with code.when(has_place):
                    self._carry_over(frame, present, start)
                    for token in code.range(greater(present.origin - start, 0), new):
                        self._append(frame, present, token, start)
        for token in code.range(block * self._tokens, lesser((block + 1) * self._tokens, new)):
            turning, width = self._turning(frame, token, start), typical(self.columns)
            for member in code.range(0, self.group):
                row = ((batch * self.heads + head) * new + token) * self.group + member
                query = (batch, token, head * self.group + member)
                put_head(frame, self.new[0], query, queries + row * width, width, self.cpu.lanes, turning)
            with code.when(is_wanted):
                self._append(frame, shared, token, start)

    def _rows(self, frame: Frame, caches: Sequence[Pointer], room: Expr, origin: Index) -> _Rows:
        (_, head, batch), rows = frame.workgroup, frame.code.size(room)
        return _Rows(
            [each + (batch * self.heads + head) * rows * typical(self.columns) for each in caches],
            rows,
            origin,
        )

    def _append(self, frame: Frame, rows: _Rows, token: Index, start: Index) -> None:
        (_, head, batch), row = frame.workgroup, frame.code.number(start + token - rows.origin)
        width, turnings = typical(self.columns), (self._turning(frame, token, start), None)
        with frame.code.when(row < rows.room):
            for first, term, turning in zip(rows.starts, self.new[1:], turnings, strict=True):
                put_head(
                    frame, term, (batch, token, head), first + row * width, width, self.cpu.lanes, turning
                )

    def _carry_over(self, frame: Frame, rows: _Rows, start: Index) -> None:
        """In new memory, what follows the new tokens is 0."""
        code, (_, head, batch), width = frame.code, frame.workgroup, typical(self.columns)
        shift, kept = rows.origin - self.turn.dropped(frame, start), start - rows.origin
        for first, past in zip(rows.starts, self.past, strict=False):
            is_new = ~first.is_at(frame.address(past, batch, head))
            with code.when(is_new | (code.number(shift) > 0)):
                for row in code.range(0, lesser(kept, code.size(past.shape[2]))):
                    for span in code.spans(0, width, 4 * self.cpu.lanes):
                        line = Evaluation(frame, batch, head, row + shift, span=span).vector(*loads(past))
                        (first + (row * width + span.start)).store(line)
            with code.when(is_new):
                for row in code.range(kept + code.size(self.turn.new), rows.room):
                    for span in code.spans(0, width, 4 * self.cpu.lanes):
                        (first + (row * width + span.start)).store(
                            code.constant(0, first.element, span.lanes)
                        )

    def _turning(self, frame: Frame, token: Index, start: Index) -> tuple[Rotary, Angles] | None:
        """A first prompt counts on from the very first of the positions that are given."""
        if self.rotary is None:
            return None
        position, given = start + token, self.rotary.positions
        if given is not None:
            first = frame.element(given, 0, 0) + token
            own = frame.element(given, frame.workgroup[2], token)
            position = self.turn.is_first(frame).choose(first, own)
        return self.rotary, self.rotary.at(frame, position)
