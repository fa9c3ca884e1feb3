"""Attention's two products, for a block of one head's keys: in tiles for many queries, and directly for a few."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from passes.symbolic.expr import ONE, ZERO
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, ceiling, leftover, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, each_folded, shuffle

_MOST_VECTORS = 8
"""Of one query's sums, in registers."""


@dataclass(frozen=True)
class Head:
    """One workgroup's operands and scratch. Rows count from its first query."""

    frame: Frame
    place: tuple[Index, Index]
    """Its batch and head."""
    query: Callable[[Index], Pointer]
    query_stride: Index
    keys: Term
    values: Term
    depth: int
    width: int
    most_keys: int
    scores: Pointer
    """For one tile's rows, which are `most_keys` apart."""
    sums: Pointer
    pitch: int
    shrinking: Pointer
    """For each row of a tile, the factor that its sums take before a further block of keys is added."""

    @property
    def code(self) -> KernelCode:
        return self.frame.code

    def at(self, row: Index, span: Span, known: dict[Term, Value] | None = None) -> Evaluation:
        return Evaluation(self.frame, *self.place, row, span=span, known=known)

    def has_dense_keys(self, lanes: int) -> bool:
        return self.depth % lanes == 0 and all(view.stride(3) in (ZERO, ONE) for view in self.keys.views())


class Tiled:
    """Packs the block once, for all the workgroup's queries."""

    def __init__(self, head: Head, scoring: Tile, weighing: Tile) -> None:
        self.head, self.code, self.scoring, self.weighing = head, head.code, scoring, weighing
        self.keys = head.code.scratch(FLOAT, head.most_keys * head.depth)
        self.values = head.code.scratch(FLOAT, head.most_keys * head.pitch)

    def prepare(self, start: Index, count: Index) -> None:
        self._pack_keys(start, count)
        code, head, width = self.code, self.head, self.weighing.width
        for key in code.range(0, count):
            for span in code.spans(0, head.width, width):
                line = head.at(start + key, span).vector(head.values)
                line = shuffle(line, line, [min(lane, span.lanes - 1) for lane in range(width)])
                (self.values + (span.start * head.most_keys + key * width)).store(line)

    def _pack_keys(self, start: Index, count: Index) -> None:
        """Into panels. Keys past the end repeat the last, and their scores are not used."""
        code, head, width = self.code, self.head, self.scoring.width
        lanes = self.scoring.lanes * head.has_dense_keys(self.scoring.lanes)
        for key in code.range(0, ceiling(count, width) * width, lanes or 1):
            panel = self.keys + (key // width * (width * head.depth) + leftover(key, width))
            rows = [start + lesser(key + more, count - 1) for more in range(lanes or 1)]
            for column in code.range(0, head.depth, len(rows)):
                square = [head.at(row, Span(column, lanes)).vector(head.keys) for row in rows]
                for more, line in enumerate(_transposed(square)):
                    (panel + (column + more) * width).store(line)

    def score(self, first: Index, _start: Index, count: Index) -> None:
        head, tile = self.head, self.scoring
        rows = [head.query(first + row) for row in range(tile.rows)]
        for key in self.code.range(0, count, tile.width):
            sums = tile.zeros(self.code, tile.rows)
            panel, unroll = self.keys + key * head.depth, 2 - head.depth % 2
            tile.multiply(self.code, sums, rows, head.query_stride, panel, head.depth, unroll)
            for place, total in zip(
                tile.places(head.scores + key, tile.rows, head.most_keys), sums, strict=True
            ):
                place.store(total)

    def add_values(self, first: Index, _start: Index, count: Index) -> None:
        head, tile = self.head, self.weighing
        rows = [head.scores + row * head.most_keys for row in range(tile.rows)]
        for column in self.code.range(0, head.pitch, tile.width):
            places = tile.places(head.sums + (first * head.pitch + column), tile.rows, head.pitch)
            sums = [
                place.load(tile.lanes) * (head.shrinking + at // tile.vectors).load()
                for at, place in enumerate(places)
            ]
            tile.multiply(self.code, sums, rows, 1, self.values + column * head.most_keys, count)
            for place, total in zip(places, sums, strict=True):
                place.store(total)


@dataclass(frozen=True)
class Direct:
    """Reads keys and values where they lie, as a decoder's step must. Its rows fit in one tile, and are dense."""

    head: Head
    lanes: int
    rows: Index

    def prepare(self, _start: Index, _count: Index) -> None:
        """Nothing is packed."""

    def score(self, _first: Index, start: Index, count: Index) -> None:
        code, head, lanes = self.head.code, self.head, self.lanes
        for key in code.range(0, count, lanes):
            keys = [start + lesser(key + more, count - 1) for more in range(lanes)]
            for row in code.range(0, self.rows):
                sums = [code.constant(0, FLOAT, lanes)] * lanes
                for column in code.range(0, head.depth, lanes, sums):
                    query = (head.query(row) + column).load(lanes)
                    lines = [head.at(each, Span(column, lanes)).vector(head.keys) for each in keys]
                    sums[:] = [fma(query, *pair) for pair in zip(lines, sums, strict=True)]
                (head.scores + (row * head.most_keys + key)).store(each_folded(sums, operator.add))

    def add_values(self, _first: Index, start: Index, count: Index) -> None:
        code, head = self.head.code, self.head
        for row in code.range(0, self.rows):
            for span in code.spans(0, head.width, _MOST_VECTORS * self.lanes):
                place = head.sums + (row * head.pitch + span.start)
                total = [place.load(span.lanes) * (head.shrinking + row).load()]
                for key in code.range(0, count, carried=total):
                    weight = (head.scores + (row * head.most_keys + key)).load()
                    line = head.at(start + key, span).vector(head.values)
                    total[0] = fma(line, weight, total[0])
                place.store(total[0])


def _halves(one: Value, other: Value, bit: int) -> tuple[Value, Value]:
    """Swaps which of the two an element is in with that bit of its lane's number."""
    count = one.lanes
    low = [count + lane - bit if lane & bit else lane for lane in range(count)]
    high = [count + lane if lane & bit else lane + bit for lane in range(count)]
    return shuffle(one, other, low), shuffle(one, other, high)


def _transposed(square: list[Value]) -> list[Value]:
    for bit in (1 << power for power in range(len(square).bit_length() - 1)):
        square = [
            _halves(square[row & ~bit], square[row | bit], bit)[bool(row & bit)] for row in range(len(square))
        ]
    return square
