"""The ops that onnxruntime's quantiser writes, as a standard op between DequantizeLinear and QuantizeLinear."""

from collections.abc import Callable

import onnx_ir as ir

from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.ops.windows.pools import QUANTISED
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.rewrites import Composite, Replacement, RewriteSite


def _real(site: RewriteSite, position: int, **attributes: int) -> ir.Value:
    """An operand that its scale and its zero point follow."""
    operands = (site[position], site[position + 1], site.optional(position + 2))
    return site.op("DequantizeLinear", *operands, **attributes)


def _quantised(site: RewriteSite, value: ir.Value, position: int) -> ir.Value:
    """By the scale at `position`, and the zero point after it."""
    zero = site.optional(position + 1)
    zero = site.constant(0, site.dtype(site.result)) if zero is None else zero
    return site.op("QuantizeLinear", value, site[position], zero)


def _binary(site: RewriteSite) -> Replacement:
    return _quantised(
        site, site.op(site.node.op_type.removeprefix("QLinear"), _real(site, 0), _real(site, 3)), 6
    )


def _unary(site: RewriteSite) -> Replacement:
    op, x, rank = site.op, _real(site, 0), site.rank(site[0])
    if is_channels_last := site.attribute("channels_last"):
        x = op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    y = op(site.node.op_type.removeprefix("QLinear"), x, **site.attributes("channels_last"))
    if site.node.op_type == "QLinearAveragePool":
        site.made[-1].metadata_props[QUANTISED] = ""
    return _quantised(site, op("Transpose", y, perm=[0, *range(2, rank), 1]) if is_channels_last else y, 3)


def _concat(site: RewriteSite) -> Replacement:
    parts = [_real(site, position) for position in range(2, len(site.node.inputs), 3)]
    return _quantised(site, site.op("Concat", *parts, **site.attributes()), 0)


def _softmax(site: RewriteSite) -> Replacement:
    """onnxruntime takes a whole number of steps for 1."""
    op, x, axis = site.op, _real(site, 0), site.attribute("axis", -1)
    if site.attribute("opset") < 13:
        shares = op("Reshape", op("Softmax", op("Flatten", x, axis=axis), axis=-1), op("Shape", x))
    else:
        shares = op("Softmax", x, axis=axis)
    steps = op("Mul", shares, op("Floor", op("Div", 1, site[3])))
    return op("QuantizeLinear", steps, site.constant(1, FLOAT), site[4])


def _where(site: RewriteSite) -> Replacement:
    return _quantised(site, site.op("Where", site[0], _real(site, 1), _real(site, 4)), 7)


def _gemm(site: RewriteSite) -> Replacement:
    op, bias = site.op, site.optional(6)
    operands = [_real(site, 0), _real(site, 3, axis=0 if site.attribute("transB") else 1)]
    if bias is not None:
        scale = op("Mul", site[1], site[4])
        if site.rank(bias) == 1 and site.dims(bias) != [1]:
            operands.append(op("DequantizeLinear", bias, scale, axis=0))
        else:
            operands.append(op("Mul", site.cast(bias, FLOAT), scale))
    y = op("Gemm", *operands, beta=site.attribute("alpha", 1.0), **site.attributes())
    return _quantised(site, y, 7) if site.has(7) else y


def _scaled_product(
    site: RewriteSite, sums: ir.Value, left: ir.Value, right: ir.Value, bias: int
) -> ir.Value:
    y = site.op("Mul", site.cast(sums, site.dtype(left)), site.op("Mul", left, right))
    return site.biased(y, bias)


def _matmul_to_float(site: RewriteSite) -> Replacement:
    sums = site.op("MatMulInteger", site[0], site[1], site.optional(4), site.optional(5))
    return _scaled_product(site, sums, site[2], site[3], 6)


def _dynamic_matmul(site: RewriteSite) -> Replacement:
    steps, scale, zero = site.op_with_outputs(3, "DynamicQuantizeLinear", site[0])
    return _scaled_product(
        site, site.op("MatMulInteger", steps, site[1], zero, site.optional(3)), scale, site[2], 4
    )


_RULES: dict[str, Callable[[RewriteSite], Replacement]] = {
    "DequantizeLinear": lambda site: _real(site, 0, **site.attributes()),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _gemm,
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _binary),
    **dict.fromkeys(
        ("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"), _unary
    ),
    "QLinearConcat": _concat,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": lambda site: site.op("QuantizeLinear", *site.node.inputs, **site.attributes()),
}
ENTRIES = {f"com.microsoft::{op}": Entry(Composite(rule)) for op, rule in _RULES.items()}
