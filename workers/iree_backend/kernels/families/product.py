"""Products with weights. A convolution is one too: its rows are pixels, and each tap points at other inputs."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from passes.shapes import Expr
from passes.symbolic.expr import ZERO, extremum, product
from workers.iree_backend.kernels.families.joining import Joining
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.families.packing import Panels
from workers.iree_backend.kernels.families.rows import RowKernel
from workers.iree_backend.kernels.families.sliding import Slide, both, taps_of
from workers.iree_backend.kernels.families.sweep import CACHE_LINE, LONGEST_SUM, Sweep
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.mlir.elements import ADDRESS, FLOAT, INT32, INT64, UINT8, bytes_of
from workers.iree_backend.mlir.llvm import Pointer, frozen
from workers.iree_backend.mlir.sizes import Index, ceiling, greater, lesser, unravel
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import listed, over_lanes

_WORKGROUP_STEPS = 1 << 14
"""Steps of a tile's loop in one workgroup: about 30 microseconds, against a fraction of one to start it."""
_LEAST_WORKGROUPS, _LEAST_TILES = 8, 3
_ADDRESSES = 4
"""In one vector. A load from the upper half of a wider store would wait until that has reached the cache."""
_WEIGHTS_THAT_STAY_CACHED = 128 << 10
_WEIGHTS_FOR_A_MAKER, _ROWS_FOR_A_MAKER = 288 << 10, 64


@dataclass(frozen=True)
class Blocking:
    """One workgroup's share. It does not affect how the weights are packed."""

    tiles: int
    panels: int
    prefetches: bool


LEANINGS: dict[str, Callable[[Blocking], Blocking]] = {
    "fewer-rows": lambda own: replace(own, tiles=-(-own.tiles // 3), panels=own.panels * 3),
    "more-rows": lambda own: replace(own, tiles=own.tiles * 3, panels=-(-own.panels // 2)),
    "other-prefetch": lambda own: replace(own, prefetches=not own.prefetches),
}
"""The changes to a blocking that tuning tries."""


@dataclass(eq=False, kw_only=True)
class Product(CpuKernel):
    """`source` has the axes batch, one for each slide, and channel. `total` stands for the sums in the results."""

    family = "product"

    source: View
    slides: tuple[Slide, ...]
    packed: View
    panels: Panels
    total: Term
    zero_point: Term | None = None
    """Of the source, where it has not been taken off already."""
    has_pixels: bool = False
    """Its rows are those of an image, and so seldom few."""
    leaning: str = ""
    """One of `LEANINGS` changes the blocking."""
    maker: Joining | RowKernel | None = None

    def __post_init__(self) -> None:
        if self.scratch_bytes(1, 1) > STACK_BYTES:
            raise UnfitError("the window is too large")

    def with_maker(self, makers: Mapping[Buffer, CpuKernel]) -> CpuKernel:
        """A workgroup then takes all the panels, so they must be few."""
        panels, buffer, (rows, *_, depth) = self.panels, self.source.buffer, self.source.shape
        maker, later = (
            makers.get(buffer),
            [view.buffer for term in self.results.values() for view in term.views()],
        )
        is_small = (
            panels.sections == 1 and panels.count * panels.words * panels.line_bytes <= _WEIGHTS_FOR_A_MAKER
        )
        if (
            not (is_small and self.source.is_whole and typical(rows) >= _ROWS_FOR_A_MAKER)
            or self.slides
            or buffer in later
        ):
            return self
        with contextlib.suppress(UnfitError):
            if isinstance(maker, RowKernel) and not maker.reduces:
                results = {buffer: maker.results[buffer].reshaped((rows, depth))}
                maker = replace(maker, rows=rows, columns=depth, results=results)
            elif not (isinstance(maker, Joining) and maker.columns == depth):
                return self
            joined = replace(self, maker=maker, nodes=[*self.nodes, *maker.nodes])
            joined.require_room(maker.results[buffer])
            if joined.scratch_bytes(2, panels.count) <= STACK_BYTES:
                return joined
        return self

    def operands(self) -> Sequence[Term]:
        source = [*self.maker.operands(), *self.maker.results.values()] if self.maker else loads(self.source)
        return [*source, *loads(self.packed), *([self.zero_point] if self.zero_point else [])]

    def sizes(self) -> Iterator[Expr]:
        yield from super().sizes()
        yield from (size for slide in self.slides for size in slide.sizes)
        yield from self.maker.sizes() if self.maker else ()

    def grid(self) -> Grid:
        return -(-self.panels.count // self.blocking.panels), self._blocks, self.panels.sections

    @cached_property
    def blocking(self) -> Blocking:
        panels, tiles = self.panels, -(-typical(self._places) // self.panels.tile.rows)
        steps = taps_of(self.slides) * panels.words
        if self.maker or panels.count * steps * panels.line_bytes <= _WEIGHTS_THAT_STAY_CACHED:
            # Whole rows at a time, so that inputs and results stream through memory in order.
            blocking = Blocking(max(_WORKGROUP_STEPS // (steps * panels.count), 1), panels.count, False)
        else:
            # Each panel comes from far away, and should serve many rows.
            rows = min(tiles, 128 // panels.tile.rows + 1)
            blocking = Blocking(
                rows, max(_WORKGROUP_STEPS // (steps * rows), 2 + 6 * bool(self.zero_point)), True
            )
        blocking = LEANINGS[self.leaning](blocking) if self.leaning in LEANINGS else blocking
        count = panels.count if self.maker else min(blocking.panels, panels.count)
        blocking = replace(
            blocking, tiles=min(max(blocking.tiles, 2 * bool(self.maker)), tiles), panels=count
        )

        def is_too_large(blocking: Blocking) -> bool:
            count = -(-tiles // blocking.tiles) * -(-panels.count // blocking.panels) * panels.sections
            is_worth_sharing = blocking.tiles * blocking.panels * steps > _WORKGROUP_STEPS // 8
            return self.scratch_bytes(blocking.tiles, blocking.panels) > STACK_BYTES or (
                count < _LEAST_WORKGROUPS and is_worth_sharing
            )

        while is_too_large(blocking) and blocking.tiles * blocking.panels > 1:
            if self.maker and blocking.tiles <= 2:
                break
            if not self.maker and blocking.panels > 1 and (blocking.prefetches or blocking.tiles <= 2):
                blocking = replace(blocking, panels=-(-blocking.panels // 2))
            else:
                blocking = replace(blocking, tiles=-(-blocking.tiles // 2))
        return blocking

    @property
    def _places(self) -> Expr:
        return self.source.shape[0] * product(slide.places for slide in self.slides)

    @property
    def _blocks(self) -> Expr:
        """Dynamic rows may be far fewer than the blocking supposes, and must still make enough workgroups."""
        height, across = self.panels.tile.rows, -(-self.panels.count // self.blocking.panels)
        needed = ceil(self._places, self.blocking.tiles * height)
        wanted = -(-_LEAST_WORKGROUPS // (across * self.panels.sections))
        if self._places.constant or wanted == 1:
            return needed
        return extremum("max", [needed, extremum("min", [wanted, self._places // (_LEAST_TILES * height)])])

    @property
    def _padding_length(self) -> int:
        overhangs = any(slide.overhangs for slide in self.slides)
        return (self.panels.groups * self.panels.depth + 2 * CACHE_LINE) * overhangs

    def scratch_bytes(self, tiles: int, panels: int) -> int:
        """Of a block."""
        tile = self.panels.tile
        sums = 4 * (panels + self.panels.is_corrected) * tile.width
        padding = self._padding_length * bytes_of(tile.dot.activations)
        addresses = 8 * (tiles * tile.rows + _ADDRESSES) * taps_of(self.slides)
        made = 4 * (tiles * tile.rows + 1) * self.panels.depth * bool(self.maker)
        return (tiles + 1) * tile.rows * sums + addresses + padding + made

    def write(self, frame: Frame) -> None:
        """Multiplies a block, then finishes its results row by row."""
        code, panels, blocking, (across, down, section) = (
            frame.code,
            self.panels,
            self.blocking,
            frame.workgroup,
        )
        places, blocks, width = code.size(self._places), code.size(self._blocks), panels.tile.width
        if isinstance(places, int) and isinstance(blocks, int) and places % blocks == 0:
            first_row: Index = down * (places // blocks)
            rows: Index = places // blocks
        else:
            first_row = down * places // blocks
            rows = (down + 1) * places // blocks - first_row
        first_panel, is_even = across * blocking.panels, panels.count % blocking.panels == 0
        count = blocking.panels if is_even else lesser(panels.count - first_panel, blocking.panels)
        if self.maker:
            made = code.scratch(
                panels.tile.dot.activations, blocking.tiles * panels.tile.rows * panels.depth + 4
            )
            frame = replace(
                frame, pointers={**frame.pointers, self.source.buffer: made + first_row * -panels.depth}
            )
            self.maker.write_rows(frame, code.range(first_row, first_row + rows))
        block = ProductBlock(self, frame, blocking.tiles, blocking.panels, section, blocking.prefetches)
        start = block.group * panels.columns + first_panel * width
        block.multiply(
            first_row, rows, first_panel, count, [frame.address(v, first_row, start) for v in self._streams()]
        )
        count = count * width
        if panels.columns % width:
            count = lesser(count, panels.columns - first_panel * width)
        lanes = panels.tile.lanes * (2 if panels.tile.vectors % 2 == 0 else 1)
        for row in code.range(0, rows):
            result_row, is_inside = self._destination(code, first_row + row, block.phases)
            with code.when(is_inside):
                sums = {self.total: block.sums + (row * block.pitch - start)}
                self.finish(
                    frame, result_row, code.spans(start, count, lanes, ragged=panels.columns % lanes), sums
                )

    def _streams(self) -> list[View]:
        """The floats that finishing writes and reads. They are none or two, so that more products share a sweep."""
        views = [
            *map(self.place, self.results),
            *(view for term in self.results.values() for view in term.views()),
        ]
        dense = [
            view for view in views if view.axes == self.place(view.buffer).axes and view.buffer.dtype == FLOAT
        ]
        is_in_order = all(slide.results is None for slide in self.slides)
        return dense[:1] + dense[-1:] if is_in_order and typical(self.rows) >= self.panels.tile.rows else []

    def _destination(
        self, code: KernelCode, row: Index, phases: Sequence[Index]
    ) -> tuple[Index, Value | None]:
        slides = self.slides
        if all(slide.results is None for slide in slides):
            return row, None
        row, *places = unravel(row, [code.size(slide.places) for slide in slides])
        is_inside = None
        for slide, place, phase in zip(slides, places, phases, strict=True):
            result, length = place * slide.phases + phase + slide.shift, code.size(slide.result_length)
            row, is_inside = row * length + result, both(is_inside, code.number(result).is_within(length))
        return row, is_inside


class ProductBlock:
    """The sums of up to so many tiles and panels of a product, on the stack, in rows that are `pitch` apart."""

    def __init__(
        self,
        kernel: Product,
        frame: Frame,
        tiles: int,
        panels: int,
        section: Index = 0,
        prefetches: bool = False,
    ) -> None:
        self.kernel, self.frame, self.code, self.panels = kernel, frame, frame.code, kernel.panels
        self.tile, self.taps, self.section = self.panels.tile, taps_of(kernel.slides), section
        self.group, *self.phases = unravel(section, self.panels.phases)
        most_rows, spare = (tiles + 1) * self.tile.rows, self.panels.is_corrected * self.tile.width
        self.pitch = panels * self.tile.width + spare
        self.listed = tiles * self.tile.rows + _ADDRESSES
        self.inputs = self.code.scratch(ADDRESS, self.listed * self.taps)
        self.sums = self.code.scratch(self.tile.dot.total, most_rows * self.pitch) + spare
        self.padding = self._padding() if kernel._padding_length else None
        is_many = min(-(-typical(kernel._places, 1) // self.tile.rows), tiles) >= 4
        self.prefetches = prefetches * (4 if is_many else 2)

    def multiply(
        self, first_row: Index, rows: Index, first_panel: Index, count: Index, streams: Sequence[Pointer] = ()
    ) -> None:
        code, panels, width = self.code, self.panels, self.tile.width
        self._find_inputs(first_row, rows)
        # The panel of ones goes into the place before the first, and only if a weight has a zero point.
        for number in code.range(self._first_needed(first_panel, count) if panels.is_corrected else 0, count):
            source = first_panel + number
            if panels.is_corrected:
                source = (code.number(number) < 0).choose(panels.count, source)
            self._sweep(
                rows, self._panel(source), self.sums + number * width, [s + number * width for s in streams]
            )
            if panels.is_corrected:
                with code.when(code.number(number) >= 0):
                    self._correct(rows, self._panel(source), self.sums + number * width)

    def _panel(self, number: Index) -> Pointer:
        return self.panels.panel(self.frame.address(self.kernel.packed), self.section, number)

    def _find_inputs(self, first_row: Index, rows: Index) -> None:
        """For each tap and row, the address of its channels. Outside the input, that of a row of padding.

        It takes the rows line by line, in vectors. The last row is repeated, for a tile that overhangs.
        """
        code, kernel, slides = self.code, self.kernel, self.kernel.slides
        *lengths, width = [code.size(slide.places) for slide in slides] or [first_row + rows]
        overhang = ceiling(rows, self.tile.rows) * self.tile.rows - rows
        first_line = first_row // width if slides else 0
        for line in code.range(first_line, ceiling(first_row + rows, width) if slides else 1):
            left = greater(first_row - line * width, 0)
            right, done = lesser(first_row + rows - line * width, width), line * width - first_row
            spare = code.number(done + right).equals(rows).choose(overhang, 0)
            for at in code.range(left, right + spare, _ADDRESSES):
                across = lesser(listed(code, range(_ADDRESSES), INT64) + at, right - 1)
                batch, *places = [*unravel(line, lengths), across] if slides else [across]
                for tap, sources, is_inside in self._taps(places):
                    found = self.frame.address(kernel.source, batch, *sources, self.group * self.panels.depth)
                    address = (found + code.constant(0, INT64, _ADDRESSES)).address
                    if self.padding and is_inside:
                        address = is_inside.choose(
                            address, (self.padding + code.constant(0, INT64, _ADDRESSES)).address
                        )
                    (self.inputs + (tap * self.listed + done + at)).store(address)

    def _taps(self, places: Sequence[Index]) -> Iterator[tuple[Index, list[Index], Value | None]]:
        """A nest of loops, one for each axis."""
        if not places:
            yield 0, [], None
            return
        axis = len(places) - 1
        slide, size = self.kernel.slides[axis], self.panels.filters[axis]
        for outer, sources, is_inside in self._taps(places[:-1]):
            for tap in self.code.range(0, slide.taps):
                source = slide.source(self.code, places[-1], tap)
                within = self.code.number(source).is_within(self.code.size(slide.length))
                if size % slide.phases:  # The zeros that fill up the filter would make NaN of an infinity.
                    within &= self.code.number(tap * slide.phases + self.phases[axis]) < size
                inside = both(is_inside, within) if slide.overhangs else is_inside
                yield outer * slide.taps + tap, [*sources, source], inside

    def _padding(self) -> Pointer:
        code, element = self.code, self.tile.dot.activations
        padding, lanes = code.scratch(element, self.kernel._padding_length), CACHE_LINE // bytes_of(element)
        given = self.kernel.zero_point
        zero = self.frame.element(given).spread(lanes) if given else code.constant(0, element, lanes)
        code.fill(padding, self.kernel._padding_length - lanes, zero)
        return padding

    def _sweep(self, rows: Index, panel: Pointer, sums: Pointer, streams: Sequence[Pointer]) -> None:
        code, kernel, words = self.code, self.kernel, self.panels.words
        stride = code.size(kernel.source.stride(-1) or ZERO) * self.tile.dot.group
        # LLVM would regroup the separate adds of several steps, and then run out of registers.
        unrolls = (4, 3, 2, 1) if self.tile.dot.accumulates else (1,)
        unroll = next(count for count in unrolls if words % count == 0)
        sweep = Sweep(
            replace(self.tile, rows=min(rows, self.tile.rows)) if isinstance(rows, int) else self.tile,
            stride=stride if isinstance(stride, int) else None,
            unroll=unroll,
            is_short=words == unroll,
            is_long=words * self.taps > LONGEST_SUM and self.tile.dot.total != INT32,
            prefetches=self.prefetches,
            may_be_few=not (
                kernel.has_pixels or kernel._places.is_known_not_one() or kernel._places.constant
            ),
        )
        following = (panel + self.panels.length).of(UINT8)
        code.call(
            sweep.write,
            self.inputs,
            self.listed,
            rows,
            self.taps,
            words,
            stride,
            panel,
            following,
            sums,
            self.pitch,
            code.size(kernel.columns),
            *streams,
        )

    def _first_needed(self, first_panel: Index, count: Index) -> Value:
        code, lanes = self.code, self.tile.lanes
        seen = [code.constant(0, INT32, lanes)]
        for number in code.range(0, count, carried=seen):
            _, zero_points = self.panels.corrections(self._panel(first_panel + number))
            for vector in range(self.tile.vectors):
                seen[0] |= (zero_points + vector * lanes).load(lanes)
        return over_lanes(seen[0], operator.or_).equals(0).choose(0, -1)

    def _correct(self, rows: Index, panel: Pointer, sums: Pointer) -> None:
        """Σ (x - a)(w - b) = Σ xw - a Σ w - b Σ (x - a). Where b is 0, the row's sum is not there and not needed."""
        assert self.kernel.zero_point
        code, width = self.code, self.tile.width
        column_sums, zero_points = (each.load(width) for each in self.panels.corrections(panel))
        zero = self.frame.element(self.kernel.zero_point.cast(INT32))
        for row in code.range(0, rows):
            own = (self.sums + (row * self.pitch - width)).load()
            centred = frozen(own) - zero * (self.taps * self.panels.depth)
            place = sums + row * self.pitch
            place.store(place.load(width) - column_sums * zero - zero_points * centred)
