"""Builds the kernels of a group norm on an image whose channels are last."""

from passes.shapes import Expr
from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.families import moments
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.kernels.writing.terms import Term, apply, load
from workers.iree_backend.kernels.writing.views import Shape, UnfitError, static
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT


def standardised(
    planner: KernelPlanner, x: Term, shape: Shape, groups: int, epsilon: float, scale: Term, bias: Term
) -> Term:
    """`x` has the axes batch, channel and pixel, and `scale` and `bias` that of the channels."""
    (batch, columns, pixels), (channels,) = shape, static(shape[1])
    if channels > moments.MOST_CHANNELS or not any(view.stride(1) == ONE for view in x.views()):
        raise UnfitError("its channels are not last, or too many")
    count, _ = moments.parts(pixels, channels)
    summing = moments.PartialSums(
        cpu=planner.cpu,
        rows=batch * count * 2,
        columns=columns,
        source=x.transposed((0, 2, 1)),
        batch=batch,
        pixels=pixels,
    )
    kernel = moments.Moments(
        cpu=planner.cpu,
        rows=batch,
        columns=columns,
        sums=planner.add(summing, Term("total", DOUBLE), (batch, count, Expr.of(2), columns)),
        pixels=pixels,
        width=channels // groups,
        mean=Term("total", FLOAT),
        variance=Term("total", FLOAT),
    )
    small, scale, bias = (batch, columns, ONE), scale.broadcast(shape[:2]), bias.broadcast(shape[:2])
    mean, factor, bias = (
        load(view).broadcast(shape)
        for view in (
            planner.add(kernel, kernel.mean, small),
            planner.further(scale / apply("math.sqrt", kernel.variance + epsilon), small),
            planner.further(bias, small),
        )
    )
    return (x - mean) * factor + bias
