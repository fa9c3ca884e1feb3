"""Winograd's 3x3 convolution: transform patches of the input, multiply each point of them, and transform back.

A patch of 4x4 gives 2x2 results with 16 products in place of 36, and each result still depends on its own window
alone. A patch of 6x6 saves more, but rounds about three times as much.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from numpy.polynomial.polynomial import polyfromroots

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.families.packing import Panels
from workers.iree_backend.kernels.families.sliding import Slide, both
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, lesser, unravel
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import over_lanes

Matrix = tuple[tuple[float, ...], ...]

MOST_CHANNELS = 1024


@dataclass(frozen=True)
class Scheme:
    """Along one axis: `results` of (`inputs` of the patch, times `weights` of the filter)."""

    inputs: Matrix
    weights: Matrix
    results: Matrix

    @property
    def step(self) -> int:
        return len(self.results)

    @property
    def points(self) -> int:
        return len(self.inputs)


def _interpolating(*points: float) -> Scheme:
    """Toom-Cook's scheme for these points and infinity."""
    others = {point: [other for other in points if other != point] for point in points}
    inputs = [(*polyfromroots(others[point]).tolist(), 0) for point in points]
    weights = [
        tuple(point**power / math.prod(point - other for other in others[point]) for power in range(3))
        for point in points
    ]
    powers = range(len(points) - 1)
    return Scheme(
        inputs=(*inputs, tuple(polyfromroots(points).tolist())),
        weights=(*weights, (0, 0, 1)),
        results=tuple((*(point**power for point in points), int(power == powers[-1])) for power in powers),
    )


SMALL = _interpolating(0, 1, -1)
# With the usual points, 1 and 2, the worst error is four times as large.
LARGE = _interpolating(0, 3 / 4, -3 / 4, 3 / 2, -3 / 2)


@dataclass(eq=False, kw_only=True)
class _Transform(CpuKernel):
    """A workgroup takes one line of patches. `source` is the input, with the axes batch, height, width and channel."""

    family = "winograd"

    scheme: Scheme
    source: View
    batch: Expr
    slides: tuple[Slide, ...]

    def operands(self) -> Sequence[Term]:
        return loads(self.source)

    def sizes(self) -> Iterator[Expr]:
        yield from super().sizes()
        yield from (size for slide in self.slides for size in slide.sizes)

    def grid(self) -> Grid:
        return (self.batch * ceil(self.slides[0].places, self.scheme.step),)

    def _patches(self, frame: Frame) -> Iterator[tuple[Index, Index, list[Index]]]:
        """Each one's number, its image, and the place of its first result."""
        code, step = frame.code, self.scheme.step
        down, across = (code.size(ceil(slide.places, step)) for slide in self.slides)
        image, line = unravel(frame.workgroup[0], [down])
        for patch in code.range(0, across):
            yield frame.workgroup[0] * across + patch, image, [line * step, patch * step]

    def _padding(self, code: KernelCode) -> Pointer:
        """A pixel of zeros."""
        lanes, channels = self.cpu.lanes, typical(self.source.shape[3])
        padding = code.scratch(FLOAT, channels + lanes)
        code.fill(padding, channels, code.constant(0, FLOAT, lanes))
        return padding

    def _square(
        self, frame: Frame, image: Index, corner: Sequence[Index], side: int, padding: Pointer
    ) -> list[list[Pointer]]:
        """The input's pixels, from the first one that the result at `corner` reads."""
        code = frame.code
        ys, xs = (
            [slide.source(code, first, more) for more in range(side)]
            for slide, first in zip(self.slides, corner, strict=True)
        )

        def pixel(*place: Index) -> Pointer:
            inside = (
                code.number(at).is_within(code.size(slide.length))
                for at, slide in zip(place, self.slides, strict=True)
            )
            address = frame.address(self.source, image, *place).address
            return Pointer(both(*inside).choose(address, padding.address), FLOAT)

        return [[pixel(y, x) for x in xs] for y in ys]

    def _into_points(
        self,
        frame: Frame,
        image: Index,
        corner: Sequence[Index],
        padding: Pointer,
        first: Pointer,
        pitch: int,
    ) -> None:
        """Stores a patch's points `pitch` apart."""
        pixels = self._square(frame, image, corner, self.scheme.points, padding)
        for span in frame.code.spans(0, typical(self.source.shape[3]), self.cpu.lanes):
            patch = [[(each + span.start).load(span.lanes) for each in line] for line in pixels]
            for point, value in enumerate(_transformed(self.scheme.inputs, patch)):
                (first + span.start + point * pitch).store(value)


@dataclass(eq=False, kw_only=True)
class IntoPoints(_Transform):
    """A result's row has a patch's channels, point by point."""

    def write(self, frame: Frame) -> None:
        padding, (result,) = self._padding(frame.code), self.results
        for number, image, corner in self._patches(frame):
            row = frame.address(self.place(result), number)
            self._into_points(frame, image, corner, padding, row, typical(self.source.shape[3]))


@dataclass(eq=False, kw_only=True)
class FromPoints(_Transform):
    """`products` has a row for each patch, with its sums point by point.

    The transforms add inputs that the plain algorithm weighs first, so they overflow sooner, and can take one
    infinity from another. A patch with a result that is not finite is therefore computed again in the plain way.
    """

    products: View
    weights: Term
    """With the axes group, height, width, depth and column."""
    total: Term

    def operands(self) -> Sequence[Term]:
        return [*loads(self.source, self.products), self.weights]

    def write(self, frame: Frame) -> None:
        for number, image, corner in self._patches(frame):
            self._from_points(
                frame, image, corner, frame.address(self.products, number), typical(self.columns)
            )

    def _from_points(
        self, frame: Frame, image: Index, corner: Sequence[Index], first: Pointer, pitch: int
    ) -> None:
        code, lanes, channels, step = frame.code, self.cpu.lanes, typical(self.columns), self.scheme.step
        (top, left), (height, width) = corner, (code.size(slide.places) for slide in self.slides)
        sums = code.scratch(FLOAT, step * step * channels)
        total = self._transform(code, first, pitch, sums)
        with code.when((total - total).compared("uno", 0)):
            self._convolve(frame, image, top, left, sums)
        for y in code.range(0, lesser(height - top, step)):
            for x in code.range(0, lesser(width - left, step)):
                own = {self.total: sums + (y * step + x) * channels}
                row = (image * height + top + y) * width + left + x
                self.finish(frame, row, code.spans(0, channels, 2 * lanes), own)

    def _transform(self, code: KernelCode, first: Pointer, pitch: int, sums: Pointer) -> Value:
        """Returns the sum of all the results, which is finite only if each of them is."""
        lanes, channels = self.cpu.lanes, typical(self.columns)
        points, total = self.scheme.points, [code.constant(0, FLOAT, lanes)]
        for span in code.spans(0, channels, lanes, total):
            values = [(first + span.start + point * pitch).load(span.lanes) for point in range(points**2)]
            patch = [values[first : first + points] for first in range(0, points**2, points)]
            results = _transformed(self.scheme.results, patch)
            for pixel, value in enumerate(results):
                (sums + span.start + pixel * channels).store(value)
            total[0] += span.filled(functools.reduce(operator.add, results), lanes, 0)
        return over_lanes(total[0], operator.add)

    def _convolve(self, frame: Frame, image: Index, top: Index, left: Index, sums: Pointer) -> None:
        code, channels, step = frame.code, typical(self.columns), self.scheme.step
        padding = self._padding(code)
        for span in code.spans(0, channels, self.cpu.lanes):
            totals = [code.constant(0, FLOAT, span.lanes)] * step**2
            for tap in code.range(0, 9, carried=totals):
                y, x = unravel(tap, [3])
                pixels = list(
                    itertools.chain(*self._square(frame, image, (top + y, left + x), step, padding))
                )
                for depth in code.range(0, typical(self.source.shape[3]), carried=totals):
                    weights = Evaluation(frame, 0, y, x, depth, span=span).vector(self.weights)
                    totals[:] = [
                        fma(weights, (pixel + depth).load(), total)
                        for pixel, total in zip(pixels, totals, strict=True)
                    ]
            for pixel, total in enumerate(totals):
                (sums + span.start + pixel * channels).store(total)


@dataclass(eq=False, kw_only=True)
class ThroughPoints(FromPoints):
    """All three steps for one tile of patches, on the stack. `products` are the weights, in a section for each point.

    The stack has a slot for each point, and one more: a point's sums go where the inputs of the one before it were.
    """

    panels: Panels

    def grid(self) -> Grid:
        return (ceil(patches(self.batch, self.slides, self.scheme), self.panels.tile.rows),)

    def write(self, frame: Frame) -> None:
        code, panels, tile, step = frame.code, self.panels, self.panels.tile, self.scheme.step
        pitch, sides = _pitch(panels), [code.size(ceil(slide.places, step)) for slide in self.slides]
        slot, first = tile.rows * pitch, frame.workgroup[0] * tile.rows
        count = lesser(code.size(patches(self.batch, self.slides, self.scheme)) - first, tile.rows)
        slots, padding = code.scratch(FLOAT, (panels.sections + 1) * slot), self._padding(code)

        def own() -> Iterator[tuple[Pointer, Index, list[Index]]]:
            for number in code.range(0, count):
                image, *places = unravel(first + number, sides)
                yield slots + number * pitch, image, [place * step for place in places]

        for row, image, corner in own():
            self._into_points(frame, image, corner, padding, row + slot, slot)
        for point in code.range(0, panels.sections):
            inputs = [
                slots + ((point + 1) * slot + lesser(row, count - 1) * pitch) for row in range(tile.rows)
            ]
            for number in code.range(0, panels.count):
                sums, panel = (
                    tile.zeros(code, tile.rows),
                    panels.panel(frame.address(self.products), point, number),
                )
                tile.multiply(code, sums, inputs, 1, panel, panels.words, 2 - panels.words % 2)
                places = tile.places(slots + (point * slot + number * tile.width), tile.rows, pitch)
                for place, total in zip(places, sums, strict=True):
                    place.store(total)
        for row, image, corner in own():
            self._from_points(frame, image, corner, row, slot)


def _pitch(panels: Panels) -> int:
    lanes = panels.tile.lanes
    return max(math.ceil(panels.depth / lanes) * lanes, panels.count * panels.tile.width)


def on_the_stack(panels: Panels, scheme: Scheme) -> Panels | None:
    """With as many rows as `ThroughPoints` has room for, unless they are too few to hide the weights' loads."""
    slots = STACK_BYTES // (4 * _pitch(panels)) - scheme.step**2 - 3
    rows = min(slots // (panels.sections + 1), panels.tile.rows)
    return replace(panels, tile=replace(panels.tile, rows=rows)) if rows >= min(6, panels.tile.rows) else None


def patches(batch: Expr, slides: Sequence[Slide], scheme: Scheme) -> Expr:
    return batch * product(ceil(slide.places, scheme.step) for slide in slides)


def _transformed(matrix: Matrix, patch: Sequence[Sequence[Value]]) -> list[Value]:
    """Along both axes, and flattened."""
    across = [[_combination(factors, line) for factors in matrix] for line in patch]
    return [_combination(factors, column) for factors in matrix for column in zip(*across, strict=True)]


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    (factor, total), *rest = sorted(
        ((factor, value) for factor, value in zip(factors, values, strict=True) if factor),
        key=lambda pair: pair[0] != 1,
    )
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, factor, total)
    return total
