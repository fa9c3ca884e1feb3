"""Products and elementwise ops."""

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site


def _matmul(site: Site) -> Replacement:
    """IREE refuses a vector beside a batch of matrices."""
    op, ranks = site.op, (site.rank(site[0]), site.rank(site[1]))
    if min(ranks) > 1 or max(ranks) < 3:
        return None
    if ranks[0] == 1:
        return op("Squeeze", op("MatMul", op("Unsqueeze", site[0], [0]), site[1]), [ranks[1] - 2])
    return op("Squeeze", op("MatMul", site[0], op("Unsqueeze", site[1], [1])), [ranks[0] - 1])


def _bit_shift(site: Site) -> Replacement:
    """LLVM leaves a shift by the whole width undefined."""
    op, x, by, dtype = site.op, site[0], site[1], site.dtype(site[0])
    amount = site.cast(by, ir.DataType.INT64)
    beyond = op("Or", op("Less", amount, 0), op("Greater", amount, dtype.bitwidth - 1))
    shifted = op("BitShift", x, op("Where", beyond, dtype.bitwidth - 1, by), **site.attributes())
    fills_with_sign = dtype.is_signed() and site.attribute("direction") == "RIGHT"
    return shifted if fills_with_sign else op("Where", beyond, 0, shifted)


def _cast(site: Site) -> Replacement:
    """IREE converts a float to uint8 as to int8, so what becomes of 128 and more depends on the CPU."""
    target = site.dtype(site.node.outputs[0])
    if target != ir.DataType.UINT8 or not site.dtype(site[0]).is_floating_point():
        return None
    return site.cast(site.cast(site[0], ir.DataType.INT32), target)


def _range(site: Site) -> Replacement:
    dtype = site.dtype(site[0])
    if dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return None
    return site.cast(site.op("Range", *(site.cast(site[at], ir.DataType.FLOAT) for at in range(3))), dtype)


def _hardmax(site: Site) -> Replacement:
    op, x, axis = site.op, site[0], site.attribute("axis", -1)
    first = op("ArgMax", x, axis=axis, keepdims=1)
    return site.cast(op("Equal", first, site.positions(x, axis)), site.dtype(x))


def _trilu(site: Site) -> Replacement:
    op, x = site.op, site[0]
    diagonal = op("Sub", site.positions(x, -1), site.positions(x, -2))
    limit = np.zeros((), np.int64) if site.optional(1) is None else site[1]
    kept = op("GreaterOrEqual" if site.attribute("upper", 1) else "LessOrEqual", diagonal, limit)
    return op("And", kept, x) if site.dtype(x) == ir.DataType.BOOL else op("Where", kept, x, 0)


def _pow(site: Site) -> Replacement:
    """Beyond a few constant exponents IREE takes the base's logarithm, even of 0 or less."""
    op, x, dtype, known = site.op, site[0], site.dtype(site[0]), site.known(site[1])
    if not dtype.is_floating_point() or (
        known is not None and known.size == 1 and known.item() in (0.5, 2, 3)
    ):
        return None
    y = site.cast(site[1], dtype)
    size = op(
        "Where", op("Or", op("Equal", y, 0), op("Equal", op("Abs", x), 1)), 1, op("Pow", op("Abs", x), y)
    )
    is_odd = op("Equal", op("Sub", y, op("Mul", op("Floor", op("Mul", y, 0.5)), 2)), 1)
    has_sign = op("Less", op("Add", x, op("Reciprocal", x)), 0)  # -0 too.
    signed = op("Where", op("And", has_sign, is_odd), op("Neg", size), size)
    return op("Where", op("And", op("Less", x, 0), op("Less", op("Floor", y), y)), np.nan, signed)


def _lp_normalization(site: Site) -> Replacement:
    """IREE divides by a norm of 0."""
    op, x = site.op, site[0]
    norm = site.reduce(f"ReduceL{site.attribute('p', 2)}", x, [site.attribute("axis", -1)])
    return op("Div", x, op("Where", op("Equal", norm, 0), np.inf, norm))


def _dynamic_quantize(site: Site) -> Replacement:
    """IREE divides by a range of 0."""
    op, x, axes = site.op, site[0], range(site.rank(site[0]))
    low, high = (op(kind, site.reduce(f"Reduce{kind}", x, axes, 0), 0) for kind in ("Min", "Max"))
    scale = op("Where", op("Equal", low, high), 1, op("Div", op("Sub", high, low), 255))

    def clipped(value: ir.Value) -> ir.Value:
        return op("Min", op("Max", value, 0), 255)

    zero = op("Round", clipped(op("Neg", op("Div", low, scale))))
    quantised = clipped(op("Add", op("Round", op("Div", x, scale)), zero))
    return site.cast(quantised, ir.DataType.UINT8), scale, site.cast(zero, ir.DataType.UINT8)


REWRITES: dict[str, Rewrite] = {
    "BitShift": _bit_shift,
    "Cast": _cast,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Hardmax": _hardmax,
    "LpNormalization": _lp_normalization,
    "MatMul": _matmul,
    "Pow": _pow,
    "Range": _range,
    "Trilu": _trilu,
}
