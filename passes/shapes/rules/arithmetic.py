"""One element of an elementwise op, computed as onnxruntime would. None means unknown."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.shapes.call import Call
from passes.shapes.expr import Expr, total
from passes.shapes.info import DT, FLOATS, INTEGERS, Element, Ratio


def compute(call: Call, dtype: ir.DataType | None, operands: Sequence[Element]) -> Element:
    if call.op == "Where":
        return _select(*operands)
    integers = [operand for operand in operands if isinstance(operand, Expr)]
    if len(integers) == len(operands):
        rule = _ON_INTEGERS.get(call.op)
        return None if rule is None else fit(rule(call, *integers), dtype)
    # onnxruntime computes float16 in float32, and rounds at places of its own choosing.
    if None in operands or (source := call.dtype()) not in (DT.FLOAT, DT.DOUBLE) or source is None:
        return None
    if any(isinstance(operand, Ratio) for operand in operands):
        return _on_ratios(call, operands)
    numbers = [operand.constant if isinstance(operand, Expr) else operand for operand in operands]
    if call.op not in _ON_FLOATS or None in numbers:
        return None
    with np.errstate(all="ignore"):
        result = _ON_FLOATS[call.op](*(np.array(number, source.numpy()) for number in numbers))
    if result is None or np.isnan(result):
        return None
    return Expr.of(int(result)) if dtype == DT.BOOL else float(result)


def cast(call: Call, element: Element, target: ir.DataType | None) -> Element:
    if element is None or target is None or target not in INTEGERS | FLOATS:
        return None
    if isinstance(element, Expr) and target in INTEGERS:
        return _differs(call, element, Expr.of(0)) if target == DT.BOOL else fit(element, target)
    if isinstance(element, Expr) and element.constant is None:
        return None if target == DT.FLOAT16 else Ratio(element)
    if isinstance(element, Ratio):
        if target in FLOATS:
            return None if target == DT.FLOAT16 else element
        return None if target == DT.BOOL else truncated(call, element.top, Expr.of(element.bottom))
    number = element.constant or 0 if isinstance(element, Expr) else element
    if target in FLOATS:
        with np.errstate(all="ignore"):
            wide = np.array(number)  # onnxruntime reaches float16 by way of float32
            return float((wide.astype(np.float32) if target == DT.FLOAT16 else wide).astype(target.numpy()))
    if target == DT.BOOL:
        return Expr.of(int(number != 0))
    return fit(Expr.of(int(number)), target) if math.isfinite(number) else None


def fit(expr: Expr | None, dtype: ir.DataType | None) -> Expr | None:
    """Drops a constant that would overflow."""
    limit = 2**31 if dtype == DT.INT32 else 2**63
    return expr if expr is not None and -limit <= (expr.constant or 0) < limit else None


def truncated(call: Call, top: Expr, bottom: Expr) -> Expr | None:
    """Integer division as in C, toward zero."""
    if bottom.constant == 0:
        return None
    if not call.nonnegative(bottom):
        if not call.nonnegative(-bottom):
            return None
        top, bottom = -top, -bottom
    quotient = top // bottom
    if call.nonnegative(top) or quotient * bottom == top:
        return quotient
    return call.extremum("max", [top, 0]) // bottom - call.extremum("max", [-top, 0]) // bottom


def as_fraction(number: float) -> tuple[Fraction, bool] | None:
    """The simple fraction that a float32 factor stands for, and whether exactly.

    An inexact one counts only if it is so near that a product which should be whole rounds to it.
    """
    if not math.isfinite(number):
        return None
    given = Fraction(number)
    simple = given.limit_denominator(1024)
    return (simple, simple == given) if abs(simple - given) * 2**25 <= abs(simple) else None


def _select(*operands: Element) -> Element:
    condition, yes, no = operands
    if not isinstance(condition, Expr):
        return None
    if condition.constant is not None:
        return yes if condition.constant else no
    return no + condition * (yes - no) if isinstance(yes, Expr) and isinstance(no, Expr) else None


def _differs(call: Call, a: Expr, b: Expr) -> Expr:
    return Expr.of(1) if (a - b).is_known_not(0) else call.is_positive(a - b) + call.is_positive(b - a)


def _remainder(call: Call, a: Expr, b: Expr) -> Expr | None:
    if b.constant == 0:
        return None
    quotient = truncated(call, a, b) if call.attr("fmod", 0) else a // b
    return None if quotient is None else a - quotient * b


def _power(call: Call, base: Expr, exponent: Expr) -> Expr | None:
    most = 64 if base.constant is not None else 8 // base.complexity()
    if exponent.constant is None or not 0 <= exponent.constant <= most:
        return None
    result = reduce(operator.mul, [base] * exponent.constant, Expr.of(1))
    return result if abs(result.constant or 0) < 2**53 else None  # onnxruntime goes through a double


_ON_INTEGERS: dict[str, Callable[..., Expr | None]] = {
    "Add": lambda call, a, b: a + b,
    "Sub": lambda call, a, b: a - b,
    "Mul": lambda call, a, b: a * b,
    "Div": truncated,
    "Mod": _remainder,
    "Pow": _power,
    "Neg": lambda call, a: -a,
    "Abs": lambda call, a: call.extremum("max", [a, -a]),
    "Sign": lambda call, a: call.is_positive(a) - call.is_positive(-a),
    "Relu": lambda call, a: call.extremum("max", [a, 0]),
    "Sum": lambda call, *items: total(items),
    "Min": lambda call, *items: call.extremum("min", items),
    "Max": lambda call, *items: call.extremum("max", items),
    "Equal": lambda call, a, b: 1 - _differs(call, a, b),
    "Greater": lambda call, a, b: call.is_positive(a - b),
    "Less": lambda call, a, b: call.is_positive(b - a),
    "GreaterOrEqual": lambda call, a, b: call.is_positive(a - b + 1),
    "LessOrEqual": lambda call, a, b: call.is_positive(b - a + 1),
    "Not": lambda call, a: 1 - a,
    "And": lambda call, a, b: a * b,
    "Or": lambda call, a, b: a + b - a * b,
    "Xor": lambda call, a, b: a + b - 2 * a * b,
}


def _exact_power(base: Any, exponent: Any) -> Any:
    """Libraries round powers differently, so only one that needs no rounding is known."""
    result = np.power(np.float64(base), np.float64(exponent))
    return result if result == np.float32(result) else None


# IEEE 754 fixes the rounding of all these.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Pow": _exact_power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Min": lambda *items: reduce(np.minimum, items),
    "Max": lambda *items: reduce(np.maximum, items),
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
}


def _as_ratio(element: Element) -> Ratio | None:
    if isinstance(element, float) and (found := as_fraction(element)):
        return Ratio(Expr.of(found[0].numerator), found[0].denominator, found[1])
    return element if isinstance(element, Ratio) else None


def _on_ratios(call: Call, operands: Sequence[Element]) -> Ratio | None:
    """Follows sizes through floats, as in floor(n * 0.5), while at most one step has rounded."""
    ratios = [ratio for operand in operands if (ratio := _as_ratio(operand))]
    if len(ratios) != len(operands):
        return None
    a, b = ratios[0], ratios[-1]
    if call.op in ("Floor", "Ceil"):
        return Ratio((a.top + (a.bottom - 1) * (call.op == "Ceil")) // a.bottom)
    # A factor such as 1/3 is a rounded constant. Anything else that is inexact was rounded before.
    unrounded = all(x.exact or x.top.constant is not None for x in (a, b))
    if call.op == "Mul" and unrounded and any(x.exact and x.bottom == 1 for x in (a, b)):
        return _bounded(Ratio(a.top * b.top, a.bottom * b.bottom, a.exact and b.exact))
    if not (a.exact and b.exact):
        return None
    if call.op in ("Add", "Sub"):
        sign = 1 if call.op == "Add" else -1
        return _bounded(Ratio(a.top * b.bottom + b.top * a.bottom * sign, a.bottom * b.bottom))
    if call.op == "Div" and (divisor := b.top.constant or 0) > 0:
        return _bounded(Ratio(a.top * b.bottom, a.bottom * divisor, divisor.bit_count() == 1))
    return None


def _bounded(ratio: Ratio) -> Ratio | None:
    small = ratio.bottom <= 4096 and all(abs(factor) <= 4096 for _, factor in ratio.top.terms)
    return ratio if small and ratio.top.complexity() <= 32 else None
