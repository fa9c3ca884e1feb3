"""One element of an elementwise op, computed as onnxruntime would. None means unknown."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.shapes.call import Call
from passes.shapes.exactness import is_held_exactly
from passes.shapes.rules import ratios
from passes.symbolic.expr import Expr, total
from passes.symbolic.info import DT, FLOATS, INTEGERS, Element, Ratio

_GROWING = ("Add", "Sub", "Mul", "Pow", "Sum")


def compute(call: Call, dtype: ir.DataType | None, operands: Sequence[Element]) -> Element:
    if call.op == "Where":
        return _select(*operands)
    integers = [operand for operand in operands if isinstance(operand, Expr)]
    if len(integers) == len(operands):
        rule = _ON_INTEGERS.get(call.op)
        result = None if rule is None else rule(call, *integers)
        is_bounded = result is not None and result.constant is None and call.op not in _GROWING
        return result if is_bounded else fit(call, result, dtype)
    # onnxruntime computes float16 in float32, and rounds at places of its own choosing.
    if None in operands or (source := call.dtype()) not in (DT.FLOAT, DT.DOUBLE) or source is None:
        return None
    if any(isinstance(operand, Ratio) for operand in operands):
        return ratios.compute(call, operands)
    numbers = [operand.constant if isinstance(operand, Expr) else operand for operand in operands]
    if call.op not in _ON_FLOATS or None in numbers:
        return None
    with np.errstate(all="ignore"):
        typed = [np.array(number, source.numpy()) for number in numbers]
        if call.op == "Pow" and typed[1].item() != numbers[1]:  # Its exponent may be of a wider type.
            return None
        number = _ON_FLOATS[call.op](*typed)
    if number is None or np.isnan(number):
        return None
    return Expr.of(int(number)) if dtype == DT.BOOL else float(number)


def cast(call: Call, element: Element, target: ir.DataType | None) -> Element:
    if element is None or target is None or target not in INTEGERS | FLOATS:
        return None
    if isinstance(element, Expr) and target in INTEGERS:
        return _differs(call, element, Expr.of(0)) if target == DT.BOOL else fit(call, element, target)
    if isinstance(element, Expr) and element.constant is None:
        return ratios.held(call, Ratio(element), target)
    if isinstance(element, Ratio):
        if target in FLOATS:
            return ratios.held(call, element, target)
        whole = None if target == DT.BOOL else truncated(call, element.top, Expr.of(element.bottom))
        return fit(call, whole, target)
    number = element.constant or 0 if isinstance(element, Expr) else element
    if target in FLOATS:
        with np.errstate(all="ignore"):
            wide = np.array(number)  # onnxruntime reaches float16 by way of float32
            return float((wide.astype(np.float32) if target == DT.FLOAT16 else wide).astype(target.numpy()))
    if target == DT.BOOL:
        return Expr.of(int(number != 0))
    return fit(call, Expr.of(int(number)), target) if math.isfinite(number) else None


def fit(call: Call, expr: Expr | None, dtype: ir.DataType | None) -> Expr | None:
    """Drops a result that may overflow."""
    return expr if expr is not None and is_held_exactly(call, expr, dtype) else None


def survives_doubles(call: Call, items: Sequence[Expr]) -> bool:
    """onnxruntime computes some ops on integers by way of doubles."""
    return all(is_held_exactly(call, item, DT.DOUBLE) for item in items)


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


def _select(*operands: Element) -> Element:
    condition, yes, no = operands
    if not isinstance(condition, Expr):
        return None
    if condition.constant is not None:
        chosen = yes if condition.constant else no
        return None if repr(chosen) == "-0.0" else chosen  # onnxruntime may lose that sign.
    return no + condition * (yes - no) if isinstance(yes, Expr) and isinstance(no, Expr) else None


def _differs(call: Call, a: Expr, b: Expr) -> Expr:
    return Expr.of(1) if (a - b).is_known_not(0) else call.is_positive(a - b) + call.is_positive(b - a)


def _remainder(call: Call, a: Expr, b: Expr) -> Expr | None:
    if b.constant == 0 or (call.attr("fmod", 0) and not survives_doubles(call, [a, b])):
        return None
    quotient = truncated(call, a, b) if call.attr("fmod", 0) else a // b
    return None if quotient is None else a - quotient * b


def _power(call: Call, base: Expr, exponent: Expr) -> Expr | None:
    most = 64 if base.constant is not None else 8 // base.complexity()
    if exponent.constant is None or not 0 <= exponent.constant <= most:
        return None
    result = reduce(operator.mul, [base] * exponent.constant, Expr.of(1))
    return result if survives_doubles(call, [result]) else None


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
