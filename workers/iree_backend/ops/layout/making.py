"""Ops that make or mask a tensor by position."""

import numpy as np
import onnx_ir as ir

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import BOOL, DOUBLE, FLOAT, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, whole, widened
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


def _safe_range(site: RewriteSite) -> Replacement:
    """IREE takes a limit behind the start for a huge length, and counts in the operands' own type."""
    op, dtype, (length,) = site.op, site.dtype(site[0]), site.dims(site.result)
    wide = INT64 if dtype.is_integer() else DOUBLE if dtype.bitwidth == 64 else FLOAT
    if wide != INT64 and not length and (whole := _whole_operands(site)):
        return site.cast(op("Range", *whole), dtype)  # IREE would work the length out again, in floats.
    if wide == dtype and (length or _counts_up(site)):
        raise UnfitError("IREE counts it rightly")
    start, limit, step = (site.cast(site[place], wide) for place in range(3))
    if not length:
        limit = op("Where", op("Greater", step, 0), op("Max", limit, start), op("Min", limit, start))
    return site.cast(op("Range", start, limit, step), dtype)


def _whole_operands(site: RewriteSite) -> list[ir.Value] | None:
    """Of a Range that counts up to a size."""
    start, step, cast = site.known(site[0]), site.known(site[2]), site[1].producer()
    if start != 0 or step != 1 or cast is None or cast.op_type != "Cast":
        return None
    size = cast.inputs[0]
    assert size is not None
    known = site.shapes.info(size).integers() if site.dtype(size) == INT64 else None
    is_length = known is not None and known[0] == site.symbolic(site.result)[0]
    return [site.constant(0), size, site.constant(1)] if is_length else None


def _counts_up(site: RewriteSite) -> bool:
    match [site.shapes.info(site[place]).integers() for place in range(3)]:
        case [(start,), (limit,), (step,)]:
            return (limit - start).is_known_nonnegative() and step.is_known_nonnegative()
    return False


def _trilu(site: RewriteSite) -> Replacement:
    op, x = site.op, site[0]
    diagonal = op("Sub", site.positions(x, -1), site.positions(x, -2))
    limit = site[1] if site.has(1) else np.zeros((), np.int64)
    kept = op("GreaterOrEqual" if site.attribute("upper", 1) else "LessOrEqual", diagonal, limit)
    return op("And", kept, x) if site.dtype(x) == BOOL else op("Where", kept, x, 0)


def _range(w: NodeWriter) -> Array:
    def operand(place: int) -> Value:
        return widened(w[place][0]) if w[place].dtype.is_floating_point() else w[place][0].to(INT64)

    def length() -> list[Value]:
        span, step = operand(1) - operand(0), operand(2)
        if step.is_float:
            wide = DOUBLE if w.site.has_doubles else step.dtype
            count = whole((span.to(wide) / step.to(wide)).apply("math.ceil"))
        else:
            count = ((step < 0).choose(-span, span).maximum(0) + abs(step) - 1) / abs(step).maximum(1)
        return [step.equals(0).choose(-1, count.maximum(0))]

    for place in range(3):
        w.require(w[place].count.equals(1), "its operands must be single numbers")
    (count,) = w.computed(1, length)
    w.require(count >= 0, "its step is 0")
    return w.filled(w.result([count]), lambda at: operand(0) + operand(2) * at.to(operand(2).dtype))


def _constant_of_shape(w: NodeWriter) -> Array:
    y, value = w.result(w.integers(0)), w.site.attribute("value")
    return w.filled(y, lambda *_: w.block.constant(0 if value is None else value.numpy().item(), y.dtype))


ENTRIES = {
    **dict.fromkeys(("Constant", "EyeLike", "Shape", "Size"), Entry(Iree())),
    "ConstantOfShape": Entry(Iree(unless=by_data(0)), Procedure(_constant_of_shape)),
    "Range": Entry(Rewrite(_safe_range, unless=by_data(2)), Iree(unless=by_data(2)), Procedure(_range)),
    "Trilu": Entry(Rewrite(_trilu)),
}
