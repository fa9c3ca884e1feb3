"""Weights of a few bits each, with a scale for each block: how they are packed, and their product's inner loop."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from workers.iree_backend.kernels.families.kernel import CpuKernel, Grid, loads
from workers.iree_backend.kernels.families.sweep import CACHE_LINE
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import FLOAT, INT32, INT64, UINT8, bytes_of
from workers.iree_backend.mlir.fast_functions import above, fma
from workers.iree_backend.mlir.llvm import Pointer, frozen, round_to_even
from workers.iree_backend.mlir.sizes import Index, leftover, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import over_lanes, reinterpret, shuffle

_LONGEST_CHUNK = 32
"""The most that share one scale of the activations. Sums of that many 4-bit products fit in 16 bits."""
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Codes:
    """A panel holds one tile's columns, block by block: its words of codes, its scales, and any zero points.

    A word is as the model has it. One mask takes a code from each of its fields, and the activations are put in
    the order to match. In the tile's instruction the codes stand in the activations' place, which is unsigned.
    """

    tile: Tile
    bits: int
    block: int
    zero_points: DataType | None
    """The type that they are kept as. Without any, they are in the middle of the codes' range."""

    @property
    def is_quantising(self) -> bool:
        """The activations are rounded to 8 bits."""
        return self.tile.dot.group > 1

    @property
    def shift(self) -> int:
        """What is taken off codes and zero points alike, for an instruction on signed bytes."""
        return 128 * (self.bits == 8 and self.tile.dot.activations == DataType.INT8)

    @property
    def words(self) -> int:
        """Of one column in one block."""
        return self.block * self.bits // 32

    @property
    def length(self) -> int:
        """Of one block of a panel, in words."""
        zero_point = bytes_of(self.zero_points) if self.zero_points else 0
        return self.tile.width * (4 * (self.words + 1) + zero_point) // 4

    @property
    def chunk(self) -> int:
        return min(self.block, _LONGEST_CHUNK)

    @property
    def staged_element(self) -> DataType:
        return self.tile.dot.weights

    @property
    def chunk_bytes(self) -> int:
        """Of staged activations. Rounded ones are followed by their scale, and by their sum times the zero point."""
        return self.chunk * bytes_of(self.staged_element) + 8 * self.is_quantising

    @property
    def _steps(self) -> int:
        """Of the tile's loop, for one word."""
        return 32 // self.bits // self.tile.dot.group

    @property
    def _middle(self) -> int:
        return (1 << self.bits - 1) - self.shift

    def stage(self, x: Value, place: Pointer) -> None:
        """Writes a chunk of activations as `multiply` reads it."""
        group, per_word = self.tile.dot.group, 32 // self.bits
        if not self.is_quantising:
            place.of(FLOAT).store(x)
            return
        largest = over_lanes(abs(x), above)
        rounded = round_to_even(x * (127 / above(largest, 1e-36)))
        whole = frozen(rounded.to(INT32)).to(self.staged_element)
        order = [
            word + field * self._steps + step
            for word in range(0, self.chunk, per_word)
            for step in range(self._steps)
            for field in range(group)
        ]
        place.of(self.staged_element).store(shuffle(whole, whole, order))
        scale, after = largest / 127, (place + (self.chunk_bytes - 8)).of(FLOAT)
        after.store(scale)
        # The sum is of floats, so that it carries a NaN or an infinity to the results.
        total = over_lanes(rounded, operator.add)
        (after + 1).store(total * scale * (-1 if self.zero_points else -self._middle))

    def multiply(
        self,
        code: KernelCode,
        staged: Pointer,
        pitch: Value,
        rows: Value,
        blocks: Value,
        panel: Pointer,
        sums: Pointer,
    ) -> None:
        """Adds to `sums`, whose rows lie side by side. The rows of `staged` are `pitch` bytes apart."""
        whole = rows - leftover(rows, self.tile.rows)
        add = self._of_integers if self.is_quantising else self._of_floats
        for start, stop, height in ((0, whole, self.tile.rows), (whole, rows, 1)):
            for first in code.range(start, stop, height):
                starts = [staged + (first + row) * pitch for row in range(height)]
                places = self.tile.places(sums + first * self.tile.width, height, self.tile.width)
                add(code, starts, blocks, panel, places)

    def _of_floats(
        self, code: KernelCode, rows: list[Pointer], blocks: Value, panel: Pointer, places: list[Pointer]
    ) -> None:
        tile = self.tile
        totals = tile.zeros(code, len(rows))
        for number in code.range(0, blocks, carried=totals):
            block = self._fetched(panel, number)
            for word in code.range(0, self.words, carried=totals):
                for step in range(self._steps):
                    weights = [
                        (self._codes(block, word, step, vector).to(FLOAT) - zero) * scale
                        for vector, (scale, zero) in enumerate(self._scales(block))
                    ]
                    at = number * self.block + word * self._steps + step
                    self._add(totals, weights, [tile.word(row.of(FLOAT) + at) for row in rows])
        for place, total in zip(places, totals, strict=True):
            place.store(place.load(tile.lanes) + total)

    def _of_integers(
        self, code: KernelCode, rows: list[Pointer], blocks: Value, panel: Pointer, places: list[Pointer]
    ) -> None:
        tile, chunks = self.tile, self.block // self.chunk
        words, element = self.words // chunks, tile.dot.activations
        for number in code.range(0, blocks):
            block = self._fetched(panel, number)
            for chunk in code.range(0, chunks):
                here = [row + (number * chunks + chunk) * self.chunk_bytes for row in rows]
                totals = tile.zeros(code, len(rows))
                for word in range(words):
                    for step in range(self._steps):
                        weights = [
                            reinterpret(self._codes(block, chunk * words + word, step, vector), element)
                            for vector in range(tile.vectors)
                        ]
                        at = 4 * (word * self._steps + step)
                        staged = [tile.word((x + at).of(self.staged_element)) for x in here]
                        self._add(totals, weights, staged)
                scales = self._scales(block)
                for at, (place, total) in enumerate(zip(places, totals, strict=True)):
                    after = (here[at // tile.vectors] + (self.chunk_bytes - 8)).of(FLOAT)
                    (scale, zero), offset = scales[at % tile.vectors], (after + 1).load()
                    exact = tile.widened(total).to(FLOAT)
                    offset = offset * zero if self.zero_points else offset
                    centred = fma(exact, after.load(), offset)
                    place.store(fma(centred, scale, place.load(tile.lanes)))

    def _add(self, totals: list[Value], weights: Sequence[Value], words: Sequence[Value]) -> None:
        for row, word in enumerate(words):
            for at, vector in enumerate(weights, row * len(weights)):
                totals[at] = self.tile.added(totals[at], vector, word)

    def _fetched(self, panel: Pointer, number: Index) -> Pointer:
        block = panel + number * self.length
        for ahead in range(0, 4 * self.length, CACHE_LINE):
            (block.of(UINT8) + (_PREFETCH_BYTES + ahead)).prefetch()
        return block

    def _codes(self, block: Pointer, word: Index, step: int, vector: int) -> Value:
        tile, field = self.tile, 32 // self.tile.dot.group
        raw = (block + (word * tile.width + vector * tile.lanes)).load(tile.lanes)
        mask = sum((1 << self.bits) - 1 << at for at in range(0, 32, field))
        return raw if self._steps == 1 else (raw.to(DataType.UINT32) >> step * self.bits).to(INT32) & mask

    def _scales(self, block: Pointer) -> list[tuple[Value, Value | int]]:
        """For each vector of columns, with its zero points."""
        tile = self.tile
        scales = (block + self.words * tile.width).of(FLOAT)
        zeros = (scales + tile.width).of(self.zero_points or FLOAT)
        return [
            (
                (scales + at).load(tile.lanes),
                (zeros + at).load(tile.lanes).to(FLOAT) if self.zero_points else self._middle,
            )
            for at in range(0, tile.width, tile.lanes)
        ]


@dataclass(eq=False, kw_only=True)
class CodePacking(CpuKernel):
    """Runs once, when the module loads. The operands have the axes column and block, or column and byte."""

    family = "layout"

    codes: Codes
    source: View
    scales: Term
    zero_points: Term | None
    """Bytes hold them packed, as the codes are."""

    def operands(self) -> Sequence[Term]:
        return [*loads(self.source), self.scales, *([self.zero_points] if self.zero_points else [])]

    def grid(self) -> Grid:
        return (-(-(self.source.shape[0].constant or 0) // self.codes.tile.width),)

    def write(self, frame: Frame) -> None:
        code, codes, number, width = frame.code, self.codes, frame.workgroup[0], self.codes.tile.width
        (packed,), (columns, length) = self.results, map(code.size, self.source.shape)
        blocks = length // (4 * codes.words)
        for lane in code.range(0, width):
            column = lesser(number * width + lane, columns - 1)
            for block in code.range(0, blocks):
                place = frame.pointers[packed] + (number * blocks + block) * codes.length
                for word in code.range(0, codes.words):
                    raw = frame.address(self.source, column, (block * codes.words + word) * 4).word()
                    flipped = raw ^ 0x80808080 if codes.shift else raw
                    (place + (word * width + lane)).store(flipped)
                scales = (place + codes.words * width).of(FLOAT)
                (scales + lane).store(frame.element(self.scales, column, block))
                if self.zero_points and codes.zero_points:
                    zero = self._zero_point(frame, self.zero_points, column, block) - codes.shift
                    place = (scales + width).of(codes.zero_points) + lane
                    place.store(zero.to(codes.zero_points))

    def _zero_point(self, frame: Frame, given: Term, column: Index, block: Index) -> Value:
        bits = self.codes.bits
        if given.dtype != DataType.UINT8:
            return frame.element(given, column, block)
        byte = frame.element(given, column, block * bits // 8).to(DataType.UINT64)
        return ((byte >> leftover(block * bits, 8)) & (1 << bits) - 1).to(INT64).to(FLOAT)
