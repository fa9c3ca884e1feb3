"""Sizes that pass through floats, as in ceil(n / 2). A step is followed only if it is known not to round."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Element, Ratio

_LARGEST_BOTTOM = 2**16
_MAX_COMPLEXITY = 32


def held(view: NodeView, ratio: Ratio, dtype: ir.DataType | None) -> Ratio | None:
    """The ratio in its lowest terms, if a float of this type stands for it.

    A power of two changes only the exponent. Any other divisor rounds, but by less than the distance to the
    next integer, as long as the dividend is exact.
    """
    factors = [factor for _, factor in ratio.top.terms]
    common = math.gcd(ratio.bottom, *factors)
    top, bottom = ratio.top // common, ratio.bottom // common
    if dtype not in (DT.FLOAT, DT.DOUBLE) or bottom > _LARGEST_BOTTOM or top.complexity() > _MAX_COMPLEXITY:
        return None
    whole = math.gcd(*factors) // common or 1
    twos = min(whole & -whole, _LARGEST_BOTTOM) if bottom == 1 else 1
    return Ratio(top, bottom) if view.holds_exactly(top // twos, dtype) else None


def as_ratio(element: Element) -> Ratio | None:
    if isinstance(element, float) and math.isfinite(element):
        top, bottom = element.as_integer_ratio()
        return Ratio(Expr.of(top), bottom)
    return element if isinstance(element, Ratio) else None


def compute(view: NodeView, operands: Sequence[Element]) -> Ratio | None:
    ratios = [ratio for operand in operands if (ratio := as_ratio(operand))]
    if len(ratios) != len(operands):
        return None
    a, b = ratios[0], ratios[-1]
    if view.op in ("Floor", "Ceil"):
        return Ratio((a.top + (a.bottom - 1) * (view.op == "Ceil")) // a.bottom)
    if not (a.is_exact and b.is_exact):
        return None
    if view.op == "Mul":
        result = Ratio(a.top * b.top, a.bottom * b.bottom)
    elif view.op in ("Add", "Sub"):
        sign = 1 if view.op == "Add" else -1
        result = Ratio(a.top * b.bottom + b.top * a.bottom * sign, a.bottom * b.bottom)
    elif view.op == "Div" and (divisor := b.top.constant or 0) > 0:
        result = Ratio(a.top * b.bottom, a.bottom * divisor)
    else:
        return None
    return held(view, result, view.dtype())
