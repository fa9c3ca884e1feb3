"""One line of a window's results, from lines of its input that lie padded on the stack. A shard's windows share it."""

import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import above, fma, keeping_nan
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, leftover
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import shuffle

_MOST_UNROLLED_TAPS = 7

Count = TypeVar("Count", int, Index)
Combining = Literal["product", "sum", "greatest"]


@dataclass(frozen=True)
class Stencil:
    """All that the function's code depends on. A line lies vector by vector of channels, then pixel by pixel."""

    how: Combining
    lanes: int
    pixels: int
    """Side by side in the registers, where they share their loads."""
    lines: int
    taps: int
    step: int
    dilation: int
    """These three are along the line."""
    depth: int
    """A result reads all of its group of so many channels. A vector holds whole groups, or a group whole vectors."""
    first: float
    """What the totals start from."""

    @property
    def weights(self) -> int:
        """Of one vector of results."""
        return self.lines * self.taps * self.depth * self.lanes

    def reach(self, pixels: Count) -> Count:
        """How many of a line's pixels so many results read."""
        return (pixels - 1) * self.step + (self.taps - 1) * self.dilation + 1

    def write(
        self, code: KernelCode, lines: Pointer, vectors: Value, pixels: Value, weights: Pointer, sums: Pointer
    ) -> None:
        """`pixels` is a multiple of the record's own, and `sums` has the layout of a line of that many."""
        lanes, pitch = self.lanes, self.reach(pixels) * self.lanes
        unrolled = self.taps if self.taps <= _MOST_UNROLLED_TAPS else 1
        for vector in code.range(0, vectors):
            origin = (vector - leftover(vector, math.ceil(self.depth / lanes))) * pitch
            for pixel in code.range(0, pixels, self.pixels):
                totals = [code.constant(self.first, FLOAT, lanes)] * self.pixels
                for line in code.range(0, self.lines, carried=totals):
                    start = Pointer((lines + line).load(), FLOAT) + (origin + pixel * (self.step * lanes))
                    for tap in code.range(0, self.taps, unrolled, totals):
                        own = vector * self.weights + (line * self.taps + tap) * (self.depth * lanes)
                        self._add(
                            code,
                            totals,
                            start + tap * (self.dilation * lanes),
                            pitch,
                            weights + own,
                            unrolled,
                        )
                for number, total in enumerate(totals):
                    (sums + (vector * pixels + pixel) * lanes + number * lanes).store(total)

    def _add(
        self, code: KernelCode, totals: list[Value], start: Pointer, pitch: Index, weights: Pointer, taps: int
    ) -> None:
        lanes, is_wide = self.lanes, self.depth >= self.lanes > 1
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(taps):
                readers.setdefault(pixel * self.step + tap * self.dilation, []).append((pixel, tap))
        for channel in code.range(0, self.depth, carried=totals) if is_wide else range(self.depth):
            here = start + (channel // lanes * pitch + leftover(channel, lanes)) if is_wide else start
            places = (weights + channel * lanes + tap * self.depth * lanes for tap in range(taps))
            factors = [place.load(lanes) for place in places if self.how == "product"]
            for offset, reading in sorted(readers.items()):
                value = (here + offset * lanes).load(0 if is_wide else lanes).spread(lanes)
                if isinstance(channel, int) and self.depth > 1:
                    value = shuffle(
                        value, value, [lane - lane % self.depth + channel for lane in range(lanes)]
                    )
                for pixel, tap in reading:
                    if factors:
                        totals[pixel] = fma(value, factors[tap], totals[pixel])
                    elif self.how == "greatest":
                        totals[pixel] = keeping_nan(above(totals[pixel], value), value)
                    else:
                        totals[pixel] += value
