"""Elementwise ops with many operands, and ops that make or mask a tensor by position."""

import functools

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _sum(site: Site) -> ir.Value:
    operands = [site[place] for place in range(len(site.node.inputs))]
    return functools.reduce(lambda total, term: site.op("Add", total, term), operands)


def _clip(site: Site) -> Replacement:
    """A bound that is left out is the type's largest finite number, so it still clips an infinity."""
    dtype, given = site.dtype(site[0]), [site.optional(1), site.optional(2)]
    if all(given) or dtype not in (ir.DataType.FLOAT16, _FLOAT, ir.DataType.DOUBLE):
        return None
    low, high = (site.constant(sign * np.finfo(dtype.numpy()).max, dtype) for sign in (-1, 1))
    return site.op("Clip", site[0], given[0] or low, given[1] or high)


def _range(site: Site) -> Replacement:
    """IREE takes a limit behind the start for a huge length, and counts in the operands' own type."""
    op, dtype, (length,) = site.op, site.dtype(site[0]), site.dims(site.node.outputs[0])
    wide = _INT64 if dtype.is_integer() else ir.DataType.DOUBLE if dtype.bitwidth == 64 else _FLOAT
    if wide != _INT64 and not length and (whole := _whole_operands(site)):
        return site.cast(op("Range", *whole), dtype)  # IREE would work the length out again, in floats.
    if wide == dtype and (length or _counts_up(site)):
        return None
    start, limit, step = (site.cast(site[place], wide) for place in range(3))
    if not length:
        limit = op("Where", op("Greater", step, 0), op("Max", limit, start), op("Min", limit, start))
    return site.cast(op("Range", start, limit, step), dtype)


def _whole_operands(site: Site) -> list[ir.Value] | None:
    """Of a Range that counts up to a size."""
    start, step, cast = site.known(site[0]), site.known(site[2]), site[1].producer()
    if start != 0 or step != 1 or cast is None or cast.op_type != "Cast":
        return None
    size = cast.inputs[0]
    assert size is not None
    known = site.shapes.info(size).integers() if site.dtype(size) == _INT64 else None
    is_length = known is not None and known[0] == site.symbolic(site.node.outputs[0])[0]
    return [site.constant(0), size, site.constant(1)] if is_length else None


def _counts_up(site: Site) -> bool:
    match [site.shapes.info(site[place]).integers() for place in range(3)]:
        case [(start,), (limit,), (step,)]:
            return (limit - start).is_known_nonnegative() and step.is_known_nonnegative()
    return False


def _trilu(site: Site) -> Replacement:
    op, x = site.op, site[0]
    diagonal = op("Sub", site.positions(x, -1), site.positions(x, -2))
    limit = np.zeros((), np.int64) if site.optional(1) is None else site[1]
    kept = op("GreaterOrEqual" if site.attribute("upper", 1) else "LessOrEqual", diagonal, limit)
    return op("And", kept, x) if site.dtype(x) == ir.DataType.BOOL else op("Where", kept, x, 0)


REWRITES: dict[str, Rewrite] = {
    "Clip": _clip,
    "Mean": lambda site: site.op("Div", _sum(site), len(site.node.inputs)),
    "Range": _range,
    "Sum": lambda site: site.op("Identity", _sum(site)),
    "Trilu": _trilu,
}
