"""Slice, whose ends are clamped, and may count from either end of a dim."""

import numpy as np
import onnx_ir as ir

from passes.symbolic.expr import extremum
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.procedure import LARGEST_DIM
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.layout.parts import part_of, strided_copy
from workers.iree_backend.ways.axes import by_axis, read_axes
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsView, KernelSite
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


def _slice_view(site: KernelSite) -> Term:
    term, before, starts = site.term(0), site.shape_of(0), site.integers(1)
    axes = site.numbers(3) if site.has(3) else range(len(starts))
    steps = site.numbers(4) if site.has(4) else [1] * len(starts)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        if step < 1 or not (start.is_known_nonnegative() or (-start - 1).is_known_nonnegative()):
            raise UnfitError("it runs backwards, or its start may count from either end")
        first = start if start.is_known_nonnegative() else extremum("max", [start + before[axis], 0])
        term = part_of(term, axis % len(before), first, site.result_shape[axis], step)
    return term


def _backward_slice(site: RewriteSite) -> Replacement:
    """IREE misjudges a backward slice that starts past the end, so those gather."""
    op, x, steps = site.op, site[0], site.known(site[4]) if site.has(4) else None
    if steps is None or (steps > 0).all():
        raise UnfitError("no step is known to be backward")
    axes = site.known(site[3]) if site.has(3) else np.arange(len(steps))
    if axes is None:
        raise UnfitError("its axes are not known")
    for place, (axis, step) in enumerate(zip(axes.tolist(), steps.tolist(), strict=True)):
        start, end = (op("Gather", site.cast(site[at], INT64), [place]) for at in (1, 2))
        if step > 0:
            x = op("Slice", x, start, end, [axis], [step])
            continue
        size = site.size(x, axis)
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        is_open = op("Or", op("Equal", end, 2**31 - 1), op("Equal", end, 2**63 - 1))
        start, end = _clamped(site, start, size, 0), op("Where", is_open, -1, _clamped(site, end, size, -1))
        count = op("Div", op("Add", op("Max", op("Sub", start, end), 0), -step - 1), -step)
        x = op("Gather", x, op("Add", op("Mul", site.counting(count), step), start), axis=axis)
    return x


def _clamped(site: RewriteSite, place: ir.Value, size: ir.Value, least: int) -> ir.Value:
    op = site.op
    counted = op("Add", place, op("Where", op("Less", place, 0), size, 0))
    return op("Min", op("Max", counted, least), op("Sub", size, 1))


def _slice(w: NodeWriter) -> Array:
    x, starts, ends = w[0], w.integers(1), w.integers(2)
    rank = len(x.shape)
    axes = read_axes(w, 3, rank, len(starts))
    steps = by_axis(w, axes, w.integers(4) if w.optional(4) else [1] * len(axes), [1] * rank)
    starts, ends = by_axis(w, axes, starts, [0] * rank), by_axis(w, axes, ends, x.shape)
    shape, origin, strides = [], w.number(0), list[Value]()
    for axis, (size, start, end, step) in enumerate(zip(x.shape, starts, ends, steps, strict=True)):
        w.require(~step.equals(0), "a step is 0")
        step, is_back = step.clamped(-LARGEST_DIM, LARGEST_DIM), step < 0
        last = size - is_back.to(INT64)
        first = (start < 0).choose(start + size, start).maximum(0).minimum(last)
        stop = (end < 0).choose(end + size, end).clamped(-is_back.to(INT64), last)
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        stop = (is_back & (end.equals(2**31 - 1) | end.equals(2**63 - 1))).choose(-1, stop)
        span = is_back.choose(first - stop, stop - first).maximum(0)
        shape.append((span + abs(step) - 1) / abs(step).maximum(1))
        inner = w.product(x.shape[axis + 1 :])
        origin, strides = origin + first * inner, [*strides, step * inner]
    return strided_copy(w, x, w.result(shape), origin, strides)


ENTRIES = {
    "Slice": Entry(
        AsView(_slice_view),
        Rewrite(_backward_slice, unless=by_data(3, 4)),
        Iree(unless=by_data(3, 4)),
        Procedure(_slice),
    ),
}
