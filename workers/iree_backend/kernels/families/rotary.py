"""Rotary positions: pairs of a head's first elements turn by angles that tables give for the token's position."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from workers.iree_backend.kernels.families.kernel import InRowBlocks, Sealed, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, greater, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, listed, unwoven, woven

Angles = Callable[[Span], Sequence[Value]]
"""Gives the cosines and the sines of some pairs."""


@dataclass(frozen=True)
class Rotary:
    cos: Term
    sin: Term
    """Both have a row for each position."""
    shape: tuple[Expr, int]
    is_interleaved: bool
    positions: Term | None
    """Of the tokens, if they are given."""

    @property
    def operands(self) -> list[Term]:
        return [self.cos, self.sin, *filter(None, [self.positions])]

    def at(self, frame: Frame, position: Index) -> Angles:
        row = lesser(greater(position, 0), frame.code.size(self.shape[0]) - 1)
        return lambda span: [Evaluation(frame, row, span=span).vector(each) for each in (self.cos, self.sin)]


def put_head(
    frame: Frame,
    term: Term,
    row: Sequence[Index],
    place: Pointer,
    width: int,
    lanes: int,
    turning: tuple[Rotary, Angles] | None,
) -> None:
    def given(start: Index, count: int) -> Value:
        return Evaluation(frame, *row, span=Span(start, count)).vector(term)

    def put(start: Index, line: Value) -> None:
        (place + start).store(line.to(place.element))

    half = turning[0].shape[1] if turning else 0
    for span in frame.code.spans(0, half, lanes):
        assert turning
        at, count, (cos, sin) = span.start, span.lanes, turning[1](span)
        if turning[0].is_interleaved:
            x, y = unwoven(given(2 * at, 2 * count), 2)
            put(2 * at, woven([x * cos - y * sin, y * cos + x * sin]))
        else:
            x, y = given(at, count), given(at + half, count)
            put(at, x * cos - y * sin)
            put(at + half, y * cos + x * sin)
    for span in frame.code.spans(2 * half, width - 2 * half, 2 * lanes):
        put(span.start, given(span.start, span.lanes))


@dataclass(eq=False, kw_only=True)
class Turning(Sealed, InRowBlocks):
    """A row is a token. `source` has the axes token, head and column, and the positions stream and token."""

    family = "rotary"

    source: Term
    heads: int
    rotary: Rotary
    streams: tuple[int, ...]
    """For each pair, which of the token's positions it turns by."""

    def operands(self) -> Sequence[Term]:
        return [self.source, *self.rotary.operands]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.rotary.shape[0])

    def write(self, frame: Frame) -> None:
        code, lanes, width, (result,) = (
            frame.code,
            self.cpu.lanes,
            typical(self.columns) // self.heads,
            self.results,
        )
        tables = [code.scratch(FLOAT, len(self.streams)) for _ in range(2)]
        turning = self.rotary, lambda span: [(table + span.start).load(span.lanes) for table in tables]
        for token in self.own_rows(frame):
            for start in range(0, len(self.streams), lanes):
                for table, line in zip(tables, self._mixed(frame, token, start), strict=True):
                    (table + start).store(line)
            for head in code.range(0, self.heads):
                place = frame.pointers[result] + (token * self.heads + head) * width
                put_head(frame, self.source, (token, head), place, width, lanes, turning)

    def _mixed(self, frame: Frame, token: Index, start: int) -> Sequence[Value]:
        assert self.rotary.positions
        own, mixed = self.streams[start : start + self.cpu.lanes], list[Value]()
        for stream in sorted(set(own)):
            lines = self.rotary.at(frame, frame.element(self.rotary.positions, stream, token))(
                Span(start, len(own))
            )
            is_its = listed(frame.code, own, INT32).equals(stream)
            mixed = [is_its.choose(*pair) for pair in zip(lines, mixed or lines, strict=True)]
        return mixed
