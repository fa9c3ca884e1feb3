"""Pad. A convolution's kernel takes a plain one into itself."""

import numpy as np
import onnx_ir as ir

from passes.symbolic.expr import ONE, ZERO
from workers.iree_backend.kernels.families.bordering import MODES, Border
from workers.iree_backend.kernels.selection.multiplying import bordered
from workers.iree_backend.kernels.writing.terms import number
from workers.iree_backend.kernels.writing.views import UnfitError, View, inverse, static
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import BOOL
from workers.iree_backend.mlir.procedure import LARGEST_DIM
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.axes import by_axis, read_axes
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, is_laid_out
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


def _kernel(site: KernelSite) -> View:
    """Around an image whose channels are last, and stay so."""
    x, shape, pads, mode = (
        site.term(0),
        site.shape_of(0),
        site.integers(1),
        site.attribute("mode", "constant"),
    )
    rank, filler = len(shape), site.term(2).corner([]) if site.has(2) else number(0, x.dtype)
    site.require_kernel_before(x)
    if (
        site.has(3)
        or mode not in MODES
        or x.dtype == BOOL
        or not all(pad.is_known_nonnegative() for pad in pads)
    ):
        raise UnfitError("it names its axes, wraps around, or may take elements away")
    dense = [
        a for a in range(1, rank) if all(view.stride(a) == ONE for view in filter(is_laid_out, x.views()))
    ]
    if (
        rank < 3
        or not dense
        or any(pads[axis] != ZERO or pads[rank + axis] != ZERO for axis in (0, dense[0]))
    ):
        raise UnfitError("it pads the batch or the channels")
    order = [*(axis for axis in range(rank) if axis != dense[0]), dense[0]]
    borders = [Border(pads[axis], shape[axis], site.result_shape[axis]) for axis in order[1:-1]]
    static(shape[dense[0]])
    own = tuple(shape[axis] for axis in order)
    return bordered(site.planner, x.transposed(order), own, borders, filler, mode).transposed(inverse(order))


def _as_plain_pad(site: RewriteSite) -> Replacement:
    """IREE pads only with a constant, and a negative pad makes it read out of bounds."""
    op, x, rank = site.op, site[0], site.rank(site[0])
    pads = site.shapes.value(site[1]) if site.has(1) else None
    axes = site.known(site[3]) if site.has(3) else np.arange(rank)
    if not isinstance(pads, tuple) or axes is None:
        raise UnfitError("its pads or its axes are not known")
    is_constant = site.attribute("mode", "constant") == "constant"
    if is_constant and not site.has(3) and all(pad.is_known_nonnegative() for pad in pads):
        raise UnfitError("it only adds a constant")

    def part(at: int, sign: int) -> ir.Value:
        """What a pad adds, or with a negative sign what it takes away."""
        if (static := pads[at].constant) is not None:
            return site.constant([max(sign * static, 0)])
        return op("Max", op("Mul", op("Gather", site[1], [at]), sign), 0)

    added = [site.constant([0])] * (2 * rank)
    for head, axis in enumerate(int(axis) % rank for axis in axes):
        tail = head + len(axes)
        if not (pads[head].is_known_nonnegative() and pads[tail].is_known_nonnegative()):
            x = op("Slice", x, part(head, -1), op("Sub", site.size(x, axis), part(tail, -1)), [axis])
        added[axis], added[rank + axis] = part(head, 1), part(tail, 1)
        if not is_constant and (pads[head].constant, pads[tail].constant) != (0, 0):
            x = _padded_with_itself(site, x, axis, added[axis], added[rank + axis])
    if not is_constant:
        return op("Identity", x)
    return op("Pad", x, op("Concat", *added, axis=0), site.optional(2))


def _padded_with_itself(
    site: RewriteSite, x: ir.Value, axis: int, head: ir.Value, tail: ir.Value
) -> ir.Value:
    op, size, mode = site.op, site.size(x, axis), site.attribute("mode")
    at, last = op("Sub", site.counting(op("Add", op("Add", size, head), tail)), head), op("Sub", size, 1)
    if mode == "edge":
        source = op("Min", op("Max", at, 0), last)
    elif mode == "wrap":
        source = op("Mod", at, size)
    else:
        turn = op("Mod", op("Abs", at), op("Max", op("Mul", last, 2), 1))
        source = op("Sub", last, op("Abs", op("Sub", last, turn)))
    return op("Gather", x, source, axis=axis)


def _pad(w: NodeWriter) -> Array:
    """A negative pad is taken away first, so it decides what the other end repeats."""
    x, pads, mode = w[0], w.integers(1), w.site.attribute("mode", "constant")
    rank, half = len(x.shape), len(pads) // 2
    axes = read_axes(w, 3, rank, rank)
    for pad in pads:
        w.require((pad >= -LARGEST_DIM) & (pad <= LARGEST_DIM), "a pad is too large")
    heads, tails = (by_axis(w, axes, side, [0] * rank) for side in (pads[:half], pads[half:]))
    sides = list(zip(x.shape, heads, tails, strict=True))
    y = w.result([size + head + tail for size, head, tail in sides])
    kept = [size + head.minimum(0) + tail.minimum(0) for size, head, tail in sides]
    for length, head, tail in zip(kept, heads, tails, strict=True) if mode != "constant" else ():
        w.require((length > 0) | y.count.equals(0), "nothing is left to pad with")
        if mode == "reflect":
            w.require((head.maximum(tail) < length) | y.count.equals(0), "a pad is longer than its dim")

    def constant(*index: Value) -> Value:
        source, is_inside = [at - head for at, head in zip(index, heads, strict=True)], w.number(0).equals(0)
        for at, size in zip(source, x.shape, strict=True):
            is_inside &= (at >= 0) & (at < size)
        filling = w[2][0] if w.optional(2) else w.block.constant(0, x.dtype)
        return w.guarded(is_inside, lambda: x[source], filling)

    def repeated(*index: Value) -> Value:
        source = []
        for at, head, length in zip(index, heads, kept, strict=True):
            place, last = at - head.maximum(0), length - 1
            if mode == "wrap":
                place = (place % length + length) % length
            elif mode == "reflect":
                place = last - abs(last - abs(place))
            source.append(place.clamped(0, last) - head.minimum(0))
        return x[source]

    if mode == "constant" and w.optional(2):
        w.require(w[2].count.equals(1), "the value to pad with must be one number")
    return w.filled(y, constant if mode == "constant" else repeated)


ENTRIES = {
    "Pad": Entry(
        ByKernel(_kernel),
        Rewrite(_as_plain_pad, unless=by_data(1, 3)),
        Iree(unless=by_data(1, 3)),
        Procedure(_pad),
    )
}
