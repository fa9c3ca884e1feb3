"""Attention, a block of keys at a time, so that the scores never leave the cache."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from passes.shapes import Expr
from passes.shapes.expr import ONE, ZERO
from workers.iree_backend.kernels.cpus import FLOATS
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, Grid, Kernel, ceil, loads, typical
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.builder import Index, Span, Value, ceiling
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.functions import exp_of_negative
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View

_MOST_QUERIES = 132
_LOWEST = -3.4028234663852886e38


@dataclass(eq=False, kw_only=True)
class Attention(Kernel):
    """All operands have the axes batch, head, row and column. A result's rows are batch, query and head.

    `scores` is what the softmax takes, as a term over `product`: it holds the scale, the masks and any bias.
    """

    family = "attention"

    queries: View
    keys: Term
    values: Term
    length: Expr
    """How many keys there are."""
    product: Term
    scores: Term
    instead_of_nan: Term | None
    """The weight of every key, in a row whose softmax is NaN."""
    total: Term

    def __post_init__(self) -> None:
        if self._block[0] < self._scoring.rows:
            raise UnfitError("the heads are too wide")

    def operands(self) -> Sequence[Term]:
        guard = [self.instead_of_nan] if self.instead_of_nan else []
        return [*loads(self.queries), self.keys, self.values, self.scores, *guard]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.length)

    def grid(self) -> Grid:
        batch, heads, queries, _ = self.queries.shape
        return ceil(queries, self._block[0]), heads, batch

    @cached_property
    def _weighing(self) -> Tile:
        return Tile.best(self.cpu, FLOATS, typical(self.columns))

    @cached_property
    def _scoring(self) -> Tile:
        """It has the other tile's rows, which go through both products together."""
        rows = self._weighing.rows
        return Tile(FLOATS, self.cpu.lanes, rows, max(v for r, v in self.cpu.tiles if r >= rows and v != 3))

    @property
    def _pitch(self) -> int:
        return -(-typical(self.columns) // self._weighing.width) * self._weighing.width

    @cached_property
    def _block(self) -> tuple[int, int]:
        """How many queries and keys."""
        per_key, width, rows = (
            typical(self.queries.shape[3]) + self._pitch,
            self._scoring.width,
            self._scoring.rows,
        )
        keys = max(min(STACK_BYTES // 8 // per_key // width, -(-typical(self.length) // width)), 1) * width
        room = STACK_BYTES // 4 - keys * (per_key + rows)
        return min(room // (self._pitch + 2) // rows - 1, _MOST_QUERIES // rows) * rows, keys

    def write(self, frame: Frame) -> None:
        _Workgroup(self, frame).write()


class _Workgroup:
    """Some queries of one head."""

    def __init__(self, kernel: Attention, frame: Frame) -> None:
        self.kernel, self.frame, self.code, self.lanes = kernel, frame, frame.code, kernel.cpu.lanes
        code, (block, self.head, self.batch) = frame.code, frame.workgroup
        self.depth, self.width, self.pitch = (
            typical(kernel.queries.shape[3]),
            typical(kernel.columns),
            kernel._pitch,
        )
        queries, blocks = code.size(kernel.queries.shape[2]), code.size(Expr.of(kernel.grid()[0]))
        self.first: Index = 0 if blocks == 1 else block * queries // blocks
        self.rows = queries if blocks == 1 else (block + 1) * queries // blocks - self.first
        most_rows, self.most_keys = kernel._block
        most_rows += kernel._scoring.rows
        self.keys = code.scratch("f32", self.most_keys * self.depth)
        self.values = code.scratch("f32", self.most_keys * self.pitch)
        self.scores = code.scratch("f32", self.most_keys * kernel._scoring.rows)
        self.sums = code.scratch("f32", most_rows * self.pitch)
        self.greatest, self.norms = (code.scratch("f32", most_rows) for _ in range(2))

    def write(self) -> None:
        code, kernel = self.code, self.kernel
        for row in code.range(0, self.rows + (kernel._scoring.rows - 1)):
            (self.greatest + row).store(code.value(_LOWEST, "f32"))
            (self.norms + row).store(code.value(0, "f32"))
            for column in code.range(0, self.pitch, self.lanes):
                (self.sums + (row * self.pitch + column)).store(code.value(0, "f32", self.lanes))
        length = code.size(kernel.length)
        for start in code.range(0, length, self.most_keys):
            is_even = isinstance(length, int) and length % self.most_keys == 0
            count = self.most_keys if is_even else code.least(length - start, self.most_keys)
            self._pack_keys(start, count)
            self._pack_values(start, count)
            for first in code.range(0, self.rows, kernel._scoring.rows):
                self._score(first, count)
                self._weigh_scores(first, start, count)
                self._add_values(first, count)
        _, heads, queries, _ = map(code.size, kernel.queries.shape)
        for row in code.range(0, self.rows):
            self._normalise(row)
            spans = code.spans(0, self.width, 2 * self.lanes)
            result_row = (self.batch * queries + self.first + row) * heads + self.head
            kernel.finish(self.frame, result_row, spans, {kernel.total: self.sums + row * self.pitch})

    def _at(self, row: Index, span: Span, known: dict[Term, Value] | None = None) -> Evaluation:
        return Evaluation(self.frame, self.batch, self.head, row, span=span, known=known)

    def _pack_keys(self, start: Index, count: Index) -> None:
        """Into panels. Keys past the end repeat the last, and their scores are not used."""
        code, lanes, width, keys = self.code, self.lanes, self.kernel._scoring.width, self.kernel.keys
        is_dense = self.depth % lanes == 0 and all(view.stride(3) in (ZERO, ONE) for view in keys.views())
        for key in code.range(0, ceiling(count, width) * width, lanes if is_dense else 1):
            panel = self.keys + (key // width * (width * self.depth) + key % width)
            rows = [start + code.least(key + more, count - 1) for more in range(lanes if is_dense else 1)]
            for column in code.range(0, self.depth, len(rows)):
                square = [self._at(row, Span(column, lanes * is_dense)).vector(keys) for row in rows]
                for more, line in enumerate(_transposed(square)):
                    (panel + (column + more) * width).store(line)

    def _pack_values(self, start: Index, count: Index) -> None:
        code, width = self.code, self.kernel._weighing.width
        for key in code.range(0, count):
            for span in code.spans(0, self.width, width):
                line = self._at(start + key, span).vector(self.kernel.values)
                line = code.shuffle(line, line, [min(lane, span.lanes - 1) for lane in range(width)])
                (self.values + (span.start * self.most_keys + key * width)).store(line)

    def _query(self, row: Index) -> Index:
        return self.first + self.code.least(row, self.rows - 1)

    def _score(self, first: Index, count: Index) -> None:
        code, tile, queries = self.code, self.kernel._scoring, self.kernel.queries
        rows = [
            self.frame.address(queries, self.batch, self.head, self._query(first + n))
            for n in range(tile.rows)
        ]
        stride, unroll = code.size(queries.stride(3) or ZERO), 2 - self.depth % 2
        for key in code.range(0, count, tile.width):
            sums = tile.zeros(code, tile.rows)
            tile.multiply(sums, rows, stride, self.keys + key * self.depth, self.depth, unroll)
            for place, total in zip(
                tile.places(self.scores + key, tile.rows, self.most_keys), sums, strict=True
            ):
                place.store(total)

    def _weigh_scores(self, first: Index, start: Index, count: Index) -> None:
        """Turns scores into weights, against the greatest score so far, and rescales the earlier sums to that."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        rows = code.least(self.rows - first, kernel._scoring.rows)
        length = kernel.length.constant
        tops = code.scratch("f32", kernel._scoring.rows)
        for row in code.range(0, rows):
            scores = self.scores + (row * self.most_keys - start)
            greatest = [code.value((self.greatest + (first + row)).load(), "", lanes)]
            for span in code.spans(start, count, lanes, greatest, None if length is None else length % lanes):
                known = {kernel.product: (scores + span.start).load(span.lanes)}
                value = self._at(self.first + first + row, span, known).vector(kernel.scores)
                value = span.filled(value, lanes, -math.inf)
                (scores + span.start).store(value)
                greatest[0] = code.above(greatest[0], value)
            (tops + row).store(code.across(greatest[0], code.above))
        for row in code.range(0, rows):
            top, greatest_so_far, norm = (
                (tops + row).load(),
                self.greatest + (first + row),
                self.norms + (first + row),
            )
            total = [code.value(0, "f32", lanes)]
            for key in code.range(0, count, lanes, total):
                place = self.scores + (row * self.most_keys + key)
                place.store(weights := exp_of_negative(place.load(lanes) - top))
                total[0] += weights
            if length is not None and length <= self.most_keys:
                norm.store(code.across(total[0], operator.add))
                continue
            shrinking = exp_of_negative(greatest_so_far.load() - top)
            greatest_so_far.store(top)
            norm.store(norm.load() * shrinking + code.across(total[0], operator.add))
            self._scale(first + row, shrinking)

    def _scale(self, row: Index, factor: Value) -> None:
        for column in self.code.range(0, self.pitch, self.kernel._weighing.width):
            place = self.sums + (row * self.pitch + column)
            place.store(place.load(self.kernel._weighing.width) * factor)

    def _add_values(self, first: Index, count: Index) -> None:
        code, tile = self.code, self.kernel._weighing
        rows = [self.scores + row * self.most_keys for row in range(tile.rows)]
        for column in code.range(0, self.pitch, tile.width):
            places = tile.places(self.sums + (first * self.pitch + column), tile.rows, self.pitch)
            sums = [place.load(self.lanes) for place in places]
            tile.multiply(sums, rows, 1, self.values + column * self.most_keys, count)
            for place, total in zip(places, sums, strict=True):
                place.store(total)

    def _normalise(self, row: Index) -> None:
        """With every key masked out, the norm is 0, and the result NaN as the softmax's is."""
        code, kernel = self.code, self.kernel
        norm = (self.norms + row).load()
        self._scale(row, 1 / norm)
        if kernel.instead_of_nan is None:
            return
        with code.when(code.compare(norm, "ule", 0)):
            weight = Evaluation(self.frame, span=Span(0, 0))(kernel.instead_of_nan)
            for span in code.spans(0, self.width, self.lanes):
                total = [code.value(0, "f32", span.lanes)]
                for key in code.range(0, code.size(kernel.length), carried=total):
                    total[0] += self._at(key, span).vector(kernel.values) * weight
                (self.sums + (row * self.pitch + span.start)).store(total[0])


def _transposed(square: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    count, code = len(square), square[0].code
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane + bit for lane in range(count)]
        square = [
            code.shuffle(square[row & ~bit], square[row | bit], high if row & bit else low)
            for row in range(count)
        ]
    return square
