"""The mean and the variance of groups of channels, in an image whose channels are last.

One pass sums the elements and their squares. In float64 their difference loses less than rounding the mean does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from workers.iree_backend.kernels.families.kernel import CpuKernel, Grid, Sealed, ceil, loads, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT
from workers.iree_backend.mlir.fast_functions import above, fma
from workers.iree_backend.mlir.sizes import lesser

MOST_CHANNELS = 3072
"""The stack holds two sums and two results for each."""
_PART_ELEMENTS, _LEAST_PART = 1 << 14, 64


def parts(pixels: Expr, channels: int) -> tuple[Expr, int]:
    """How many parts of an image are summed side by side, and the pixels in each."""
    length = max(_PART_ELEMENTS // channels, _LEAST_PART)
    return ceil(pixels, length), length


@dataclass(eq=False, kw_only=True)
class PartialSums(Sealed):
    """`source` has the axes batch, pixel and channel. For each part, a row of sums and one of the squares' sums."""

    family = "moments"

    source: Term
    batch: Expr
    pixels: Expr

    def operands(self) -> Sequence[Term]:
        return [self.source]

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.pixels)

    def grid(self) -> Grid:
        return parts(self.pixels, typical(self.columns))[0], self.batch

    def write(self, frame: Frame) -> None:
        code, (part, image, _), channels = frame.code, frame.workgroup, typical(self.columns)
        (count, length), (result,) = parts(self.pixels, channels), self.results
        row = frame.address(self.place(result), (image * code.size(count) + part) * 2)
        for span in code.spans(0, channels, 2 * self.cpu.lanes):
            sums = [code.constant(0, DOUBLE, span.lanes)] * 2
            for pixel in code.range(
                part * length, lesser(part * length + length, code.size(self.pixels)), 1, sums
            ):
                value = Evaluation(frame, image, pixel, span=span).vector(self.source).to(DOUBLE)
                sums[:] = sums[0] + value, fma(value, value, sums[1])
            for number, total in enumerate(sums):
                (row + number * channels + span.start).store(total)


@dataclass(eq=False, kw_only=True)
class Moments(CpuKernel):
    """A row is an image. In each channel, `mean` and `variance` stand for those of its group of `width` channels."""

    family = "moments"

    sums: View
    """With the axes batch, part, power and channel."""
    pixels: Expr
    width: int
    mean: Term
    variance: Term

    def operands(self) -> Sequence[Term]:
        return loads(self.sums)

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.pixels)

    def grid(self) -> Grid:
        return (self.rows,)

    def write(self, frame: Frame) -> None:
        code, image, channels, lanes = frame.code, frame.workgroup[0], typical(self.columns), self.cpu.lanes
        sums, means = code.scratch(DOUBLE, 2 * channels + lanes), code.scratch(FLOAT, 2 * channels)
        code.fill(sums, 2 * channels, code.constant(0, DOUBLE, lanes))
        for part in code.range(0, code.size(self.sums.shape[1])):
            for span in code.spans(0, 2 * channels, lanes):
                more = (frame.address(self.sums, image, part) + span.start).load(span.lanes)
                (sums + span.start).store((sums + span.start).load(span.lanes) + more)
        share = 1 / code.number(code.size(self.pixels) * self.width).to(DOUBLE)
        for first in code.range(0, channels, self.width):
            totals = [code.constant(0, DOUBLE)] * 2
            for channel in code.range(0, self.width, carried=totals):
                totals[:] = [
                    total + (sums + n * channels + first + channel).load() for n, total in enumerate(totals)
                ]
            mean = totals[0] * share
            for channel in code.range(0, self.width):
                (means + first + channel).store(mean.to(FLOAT))
                (means + channels + first + channel).store(
                    above(totals[1] * share - mean * mean, 0).to(FLOAT)
                )
        self.finish(
            frame, image, code.spans(0, channels, lanes), {self.mean: means, self.variance: means + channels}
        )
