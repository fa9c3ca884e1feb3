"""Attention, a block of keys at a time, so that the scores never leave the cache."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from passes.shapes import Expr
from passes.symbolic.expr import ZERO
from workers.iree_backend.kernels.cpus import FLOATS
from workers.iree_backend.kernels.families.head import Direct, Head, Tiled
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import above, exp_of_negative, fma
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, each_folded

_ENOUGH_QUERIES, _MOST_QUERIES = 24, 132
"""In a workgroup, which packs each block of keys once for all of them."""
LOWEST = -3.4028234663852886e38


@dataclass(frozen=True)
class Filler:
    """The weight of every key, in a row that has no softmax because all its keys are masked out."""

    weight: Term
    hides_nan: bool
    """It also stands in for the softmax of a row that holds a NaN."""


@dataclass(eq=False, kw_only=True)
class Attention(CpuKernel):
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
    filler: Filler | None
    total: Term

    def __post_init__(self) -> None:
        if self.block[0] < self.scoring.rows:
            raise UnfitError("the heads are too wide")

    def operands(self) -> Sequence[Term]:
        guard = [self.filler.weight] if self.filler else []
        return [*loads(self.queries), self.keys, self.values, self.scores, *guard]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.length)

    def grid(self) -> Grid:
        return self.blocks, self.queries.shape[1], self.queries.shape[0]

    @property
    def blocks(self) -> Expr:
        return ceil(self.queries.shape[2], self.block[0])

    @property
    def may_be_a_step(self) -> bool:
        """Of a decoder: few queries, for keys that are not their own."""
        return self.queries.shape[2] != self.length

    @cached_property
    def weighing(self) -> Tile:
        return Tile.best(self.cpu, FLOATS, typical(self.columns))

    @cached_property
    def scoring(self) -> Tile:
        """It has the other tile's rows, which go through both products together. Wide heads make it narrow."""
        rows = self.weighing.rows
        most = max(v for r, v in self.cpu.tiles if r >= rows and v != 3)
        tiles = [Tile(FLOATS, self.cpu.lanes, rows, v) for v in (most, 2, 1) if v <= most]
        return max(tiles, key=lambda tile: min(self._block_for(tile)[0], _ENOUGH_QUERIES))

    @property
    def pitch(self) -> int:
        return -(-typical(self.columns) // self.weighing.width) * self.weighing.width

    @cached_property
    def block(self) -> tuple[int, int]:
        """How many queries and keys."""
        return self._block_for(self.scoring)

    def _block_for(self, scoring: Tile) -> tuple[int, int]:
        per_key, width, rows = typical(self.queries.shape[3]) + self.pitch, scoring.width, scoring.rows
        keys = max(min(STACK_BYTES // 8 // per_key // width, -(-typical(self.length) // width)), 1) * width
        room = STACK_BYTES // 4 - keys * (per_key + rows)
        return min(room // (self.pitch + 2) // rows - 1, _MOST_QUERIES // rows) * rows, keys

    def write(self, frame: Frame) -> None:
        Workgroup(self, frame, frame.workgroup[0]).write()


class Workgroup:
    """One block of one head's queries."""

    def __init__(self, kernel: Attention, frame: Frame, block: Index) -> None:
        self.kernel, self.code, self.lanes = kernel, frame.code, kernel.cpu.lanes
        code, (_, head, batch) = frame.code, frame.workgroup
        queries, blocks = code.size(kernel.queries.shape[2]), code.size(kernel.blocks)
        self.first: Index = 0 if blocks == 1 else block * queries // blocks
        self.rows = queries if blocks == 1 else (block + 1) * queries // blocks - self.first
        self.length = kernel.length.constant
        most_rows, most_keys = kernel.block[0] + kernel.scoring.rows, kernel.block[1]
        self.greatest, self.norms = (code.scratch(FLOAT, most_rows) for _ in range(2))
        self.unfolded = code.scratch(FLOAT, kernel.scoring.rows * self.lanes)
        """A vector for each row of a tile."""

        def query(row: Index) -> Pointer:
            return frame.address(kernel.queries, batch, head, self.first + lesser(row, self.rows - 1))

        self.head = Head(
            frame=frame,
            place=(batch, head),
            query=query,
            query_stride=code.size(kernel.queries.stride(3) or ZERO),
            keys=kernel.keys,
            values=kernel.values,
            depth=typical(kernel.queries.shape[3]),
            width=typical(kernel.columns),
            most_keys=most_keys,
            scores=code.scratch(FLOAT, most_keys * kernel.scoring.rows),
            sums=code.scratch(FLOAT, most_rows * kernel.pitch),
            pitch=kernel.pitch,
            shrinking=code.scratch(FLOAT, kernel.scoring.rows),
        )

    def keys(self) -> tuple[Index, Index]:
        """The first that it reads, and the one after its last."""
        return 0, self.code.size(self.kernel.length)

    def keys_for(self, first: Index, start: Index, count: Index) -> Index:
        """How many of a block's keys the tile at row `first` needs."""
        return count

    def masked(self, scores: Value, row: Index, span: Span) -> Value:
        return scores

    def finish(self, row: Index) -> None:
        code, kernel, head = self.code, self.kernel, self.head
        _, heads, queries, _ = map(code.size, kernel.queries.shape)
        self._normalise(row)
        result_row = (head.place[0] * queries + self.first + row) * heads + head.place[1]
        spans = code.spans(0, head.width, 2 * self.lanes)
        kernel.finish(head.frame, result_row, spans, {kernel.total: head.sums + row * head.pitch})

    def write(self) -> None:
        code, kernel, head, height = self.code, self.kernel, self.head, self.kernel.scoring.rows
        for row in code.range(0, self.rows + (height - 1)):
            (self.greatest + row).store(code.constant(LOWEST, FLOAT))
            (self.norms + row).store(code.constant(0, FLOAT))
            for column in code.range(0, head.pitch, self.lanes):
                (head.sums + (row * head.pitch + column)).store(code.constant(0, FLOAT, self.lanes))
        code.fill(self.unfolded, height * self.lanes, code.constant(0, FLOAT, self.lanes))
        tiled, direct = Tiled(head, kernel.scoring, kernel.weighing), Direct(head, self.lanes, self.rows)
        queries = code.size(kernel.queries.shape[2])
        if not (kernel.may_be_a_step and head.query_stride == 1 and head.has_dense_keys(self.lanes)):
            self._attend(tiled, self.rows)
        elif isinstance(queries, int):
            self._attend(direct if queries <= height else tiled, self.rows)
        else:
            with code.when(is_step := queries <= height):
                self._attend(direct, 1)
            with code.when(~is_step):
                self._attend(tiled, self.rows)
        for row in code.range(0, self.rows):
            self.finish(row)

    def _attend(self, products: Tiled | Direct, rows: Index) -> None:
        code, most_keys, (begin, end) = self.code, self.head.most_keys, self.keys()
        is_even = self.length is not None and self.length % most_keys == 0
        for start in code.range(begin, end, most_keys):
            count = most_keys if is_even else lesser(end - start, most_keys)
            products.prepare(start, count)
            for first in code.range(0, rows, self.kernel.scoring.rows):
                needed = self.keys_for(first, start, count)
                products.score(first, start, needed)
                self._weigh_scores(first, start, needed)
                products.add_values(first, start, needed)

    def _weigh_scores(self, first: Index, start: Index, count: Index) -> None:
        """Turns scores into weights, against the greatest score so far, and notes how the earlier sums must shrink.

        A row has only a few vectors, so the tile's rows are folded and rescaled together, each in a lane.
        """
        code, kernel, head, lanes, length = self.code, self.kernel, self.head, self.lanes, self.length
        height = kernel.scoring.rows
        rows, greatest, norms = lesser(self.rows - first, height), self.greatest + first, self.norms + first
        for row in code.range(0, rows):
            scores, top = head.scores + (row * head.most_keys - start), [code.constant(LOWEST, FLOAT, lanes)]
            for span in code.spans(start, count, lanes, top, None if length is None else length % lanes):
                known = {kernel.product: (scores + span.start).load(span.lanes)}
                value = head.at(self.first + first + row, span, known).vector(kernel.scores)
                value = span.filled(self.masked(value, first + row, span), lanes, -math.inf)
                (scores + span.start).store(value)
                top[0] = above(top[0], value)
            (self.unfolded + row * lanes).store(top[0])
        before = greatest.load(height)
        greatest.store(now := above(before, self._folded(above)))
        head.shrinking.store(shrinking := exp_of_negative(before - now))
        for row in code.range(0, rows):
            own, total = (greatest + row).load(), [code.constant(0, FLOAT, lanes)]
            for key in code.range(0, count, lanes, total):
                place = head.scores + (row * head.most_keys + key)
                place.store(weights := exp_of_negative(place.load(lanes) - own))
                total[0] += weights
            (self.unfolded + row * lanes).store(total[0])
        norms.store(fma(norms.load(height), shrinking, self._folded(operator.add)))

    def _folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        rows = range(self.kernel.scoring.rows)
        return each_folded([(self.unfolded + row * self.lanes).load(self.lanes) for row in rows], combine)

    def _normalise(self, row: Index) -> None:
        """With every key masked out, the norm is 0, and the result NaN as the softmax's is."""
        code, kernel, head = self.code, self.kernel, self.head
        norm = (self.norms + row).load()
        for column in code.range(0, head.pitch, kernel.weighing.width):
            place = head.sums + (row * head.pitch + column)
            place.store(place.load(kernel.weighing.width) * (1 / norm))
        if kernel.filler is None:
            return
        with code.when(norm.compared("ule" if kernel.filler.hides_nan else "ole", 0)):
            weight = head.frame.element(kernel.filler.weight)
            for span in code.spans(0, head.width, self.lanes):
                total = [code.constant(0, FLOAT, span.lanes)]
                for key in code.range(0, code.size(kernel.length), carried=total):
                    total[0] += head.at(key, span).vector(kernel.values) * weight
                (head.sums + (row * head.pitch + span.start)).store(total[0])
