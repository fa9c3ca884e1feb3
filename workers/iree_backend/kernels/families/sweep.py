"""One panel of weights times a block of rows. A shard's products share this function, and so its compile time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.mlir.elements import UINT8, bytes_of
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, ceiling, greater, lesser
from workers.iree_backend.mlir.value import Value

CACHE_LINE = 64
LONGEST_SUM = 8192
"""A float that sums more products than this at once drifts, if they have one sign."""
_LOW_TILES = (1, 2, 4)


@dataclass(frozen=True)
class Sweep:
    """All that the function's code depends on. Sizes are its arguments."""

    tile: Tile
    stride: int | None
    """From one word of a row to the next, unless it is dynamic."""
    unroll: int
    is_short: bool
    """One turn of the loop takes all the words of a tap."""
    is_long: bool
    prefetches: int
    """How many tiles, at the least, share the fetching of the next panel. With 0, none do."""
    may_be_few: bool = False
    """The rows are dynamic, and may be too few for one tile."""

    def write(
        self,
        code: KernelCode,
        inputs: Pointer,
        listed: Value,
        rows: Value,
        taps: Value,
        words: Value,
        stride: Value,
        panel: Pointer,
        following: Pointer,
        sums: Pointer,
        pitch: Value,
        columns: Value,
        *streams: Pointer,
    ) -> None:
        """`inputs` has the address of each row's words, `listed` for each tap. It and `sums` allow for an overhang.

        Each tile first asks for its place in the `streams`, whose rows are `columns` apart, to come into the cache.
        """
        tile = self.tile
        step, count = stride if self.stride is None else self.stride, self.unroll if self.is_short else words
        chunk, line = LONGEST_SUM // 4 // self.unroll * self.unroll, tile.line * bytes_of(panel.element)
        share = ceiling(line, greater(ceiling(rows, tile.rows), self.prefetches or 1))
        fetches = self.prefetches and math.ceil(line * self.unroll / self.prefetches / CACHE_LINE)
        for number, first, height in self._cover(code, rows):
            for row in code.range(first, first + height) if streams else ():
                for stream, at in itertools.product(streams, range(0, 4 * tile.width, CACHE_LINE)):
                    ((stream + row * columns).of(UINT8) + at).prefetch()
            totals = tile.zeros(code, height)
            for tap in code.range(0, taps, carried=totals):
                table = inputs + (tap * listed + first)
                starts = [Pointer((table + row).load(), tile.dot.activations) for row in range(height)]
                for start in code.range(0, count, chunk, totals) if self.is_long else [0]:
                    done = tap * count + start
                    steps = lesser(count - start, chunk) if self.is_long else count
                    ahead = following + (number * taps * count + done) * share
                    part = tile.zeros(code, height) if self.is_long else totals
                    for turn in code.range(0, steps, self.unroll, part):
                        for more in range(fetches):
                            (ahead + turn * share + more * CACHE_LINE).prefetch()
                        here = [each + (start + turn) * step for each in starts]
                        tile.add(part, here, step, panel + (done + turn) * tile.line, self.unroll)
                    if self.is_long:
                        totals[:] = [total + more for total, more in zip(totals, part, strict=True)]
            for place, total in zip(tile.places(sums + first * pitch, height, pitch), totals, strict=True):
                place.store(total)

    def _cover(self, code: KernelCode, rows: Value) -> Iterator[tuple[Index, Index, int]]:
        """Covers the rows with tiles, and yields each one's number, first row and height. The last may overhang.

        Some are a row shorter than the rest: one much shorter would have too few sums to hide an add's latency.
        """
        height = self.tile.rows
        tiles, lower = ceiling(rows, height), 0
        # A whole tile would compute its overhang for nothing, which doubles the work for a few rows.
        for low in (low for low in _LOW_TILES if self.may_be_few and low < height - 1):
            fits = (rows - (lower + 1)).is_within(low - lower)
            with code.when(fits):
                yield 0, 0, low
            tiles, lower = fits.choose(0, tiles), low
        tall = lesser(greater(rows - tiles * (height - 1), 0), tiles)
        for number in code.range(0, tall):
            yield number, number * height, height
        for number in code.range(tall, tiles) if height > 1 else ():
            yield number, number * (height - 1) + tall, height - 1
