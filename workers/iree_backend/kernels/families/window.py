"""Windows that keep channels apart: depthwise convolutions and pools. The lanes are channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.kernel import CpuKernel, Grid, ceil, typical
from workers.iree_backend.kernels.families.sliding import Slide, both, taps_of
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.fast_functions import above, fma, keeping_nan
from workers.iree_backend.mlir.sizes import Index, greater, lesser, unravel
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span

_MOST_UNROLLED_TAPS = 7
_SCRATCH_FLOATS = 4096
_LONGEST_STRETCH = 64

Combining = Literal["sum", "mean", "greatest"]
"""A mean is of the taps that are inside the input."""


@dataclass(eq=False, kw_only=True)
class Window(CpuKernel):
    """`source` has the axes batch, one for each slide, and channel. `weights` has tap and channel."""

    family = "window"

    how: Combining
    source: Term
    batch: Expr
    slides: tuple[Slide, ...]
    weights: Term | None = None
    total: Term

    def operands(self) -> Sequence[Term]:
        return [self.source, *([self.weights] if self.weights else [])]

    def sizes(self) -> Iterator[Expr]:
        yield from super().sizes()
        yield from (size for slide in self.slides for size in (slide.length, slide.places))

    def grid(self) -> Grid:
        lines = self.batch * product(slide.places for slide in self.slides[:-1])
        return ceil(self.columns, self._width), ceil(self.slides[-1].places, self._stretch), lines

    @cached_property
    def _pixels(self) -> int:
        """Side by side in the registers, where they share their loads."""
        places = typical(self.slides[-1].places)
        return min((7, 8, 6, 5, 4), key=lambda count: -(-places // count) * (count + 1))

    @cached_property
    def _stretch(self) -> int:
        tiles = -(-typical(self.slides[-1].places) // self._pixels)
        return -(-tiles // -(-tiles * self._pixels // _LONGEST_STRETCH)) * self._pixels

    @cached_property
    def _width(self) -> int:
        vector = 2 * self.cpu.lanes
        vectors = -(-typical(self.columns) // vector)
        return -(-vectors // -(-vectors * vector * self._stretch // _SCRATCH_FLOATS)) * vector

    def write(self, frame: Frame) -> None:
        code, (across, along, line), lanes = frame.code, frame.workgroup, self.cpu.lanes
        columns, places = typical(self.columns), code.size(self.slides[-1].places)
        start, first = across * self._width, along * self._stretch
        count = self._width if columns % self._width == 0 else lesser(columns - start, self._width)
        stretch = lesser(places - first, self._stretch)
        sums = code.scratch(FLOAT, self._stretch * self._width) + (0 - start)
        for pixel in code.range(0, stretch, self._pixels):
            for span in code.spans(start, count, lanes, ragged=columns % lanes):
                for number, total in enumerate(self._totals(frame, line, first + pixel, span)):
                    (sums + ((pixel + number) * self._width + span.start)).store(total)
        for pixel in code.range(0, stretch):
            spans = code.spans(start, count, 2 * lanes, ragged=columns % (2 * lanes))
            self.finish(frame, line * places + first + pixel, spans, {self.total: sums + pixel * self._width})

    def _totals(self, frame: Frame, line: Index, first: Index, span: Span) -> list[Value]:
        code, (*outer, last) = frame.code, self.slides
        batch, *places = unravel(line, [code.size(slide.places) for slide in outer])
        unrolled = last.taps if last.taps <= _MOST_UNROLLED_TAPS else 1
        # A dilated window may miss the input altogether, and onnxruntime then gives the lowest finite float.
        least = float(FLOAT.min) if any(slide.dilation > 1 for slide in self.slides) else -math.inf
        neutral = least if self.how == "greatest" else 0
        carried = [code.constant(neutral, FLOAT, span.lanes)] * self._pixels
        carried += [code.constant(0, FLOAT)] * (self._pixels * (self.how == "mean"))

        def clamped(slide: Slide, source: Index) -> tuple[Index, Value]:
            length = code.size(slide.length)
            return greater(lesser(source, length - 1), 0), code.number(source).is_within(length)

        for tap in code.range(0, taps_of(self.slides), unrolled, carried):
            _, *taps, last_tap = unravel(tap, [slide.taps for slide in self.slides])
            last_tap = 0 if unrolled > 1 else last_tap
            sources, line_is_inside = [], None
            for slide, place, own in zip(outer, places, taps, strict=True):
                source, is_inside = clamped(slide, slide.source(place, own))
                sources.append(source)
                line_is_inside = both(line_is_inside, is_inside)
            weights = [
                Evaluation(frame, tap + more, span=span).vector(self.weights) if self.weights else None
                for more in range(unrolled)
            ]
            readers: dict[int, list[tuple[int, Value | None]]] = {}
            for pixel in range(self._pixels):
                for more, weight in enumerate(weights):
                    readers.setdefault(pixel * last.step + more * last.dilation, []).append((pixel, weight))
            for offset, reading in sorted(readers.items()):
                source, is_inside = clamped(last, last.source(first, last_tap) + offset)
                is_inside = both(line_is_inside, is_inside)
                value = Evaluation(frame, batch, *sources, source, span=span).vector(self.source)
                if any(slide.overhangs for slide in self.slides):
                    value = self._or_neutral(value, is_inside)
                for pixel, weight in reading:
                    carried[pixel] = self._combined(carried[pixel], value, weight)
                    if self.how == "mean":
                        carried[self._pixels + pixel] += is_inside.to(FLOAT)
        totals, counts = carried[: self._pixels], carried[self._pixels :]
        return [total / count for total, count in zip(totals, counts, strict=True)] if counts else totals

    def _or_neutral(self, value: Value, is_inside: Value) -> Value:
        """By the bits, because LLVM would branch on a scalar condition."""
        keep = is_inside.converted("extsi", INT32)
        bits = value.bits_as(INT32) & keep
        if self.how == "greatest":
            bits |= ~keep & -(1 << 23)  # The bits of -inf.
        return bits.bits_as(FLOAT)

    def _combined(self, total: Value, value: Value, weight: Value | None) -> Value:
        if weight is not None:
            return fma(value, weight, total)
        if self.how == "greatest":
            return keeping_nan(above(total, value), value)
        return total + value
