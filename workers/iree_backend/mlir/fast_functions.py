"""The functions of a kernel, on vectors of float32. Each is within 5 parts in 10 million, and keeps NaN.

The coefficients are minimax fits of the relative error, lowest power first.
"""

import math
from collections.abc import Sequence

from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.functions import polynomial
from workers.iree_backend.mlir.value import Value

_EXP = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983929, 0.00829022907)
_ERF = (
    (1.12837911, 0.193543524, 0.0531015471, 0.00388328126, 0.00028456506, 1.98680004e-06),
    (1.0, 0.50485605, 0.115349367, 0.015207123, 0.00118555711, 3.74203155e-05),
)
_TANH = (
    (1.0, 0.133810252, 0.0034955868, 2.06090626e-05, 1.33546338e-08),
    (1.0, 0.467143416, 0.0258769765, 0.00032856327, 7.77654691e-07),
)
_LN2_HIGH = 0.693359375
"""So short that its product with an exponent is exact."""
_ROUNDING = 1.5 * 2**23 + 127
"""Adding it rounds to an integer, and leaves that in the low bits, biased like a float's exponent."""


def fma(x: Value, factor: Value | float, term: Value | float) -> Value:
    return x.apply("math.fma", factor, term)


def above(x: Value, bound: Value | float) -> Value:
    """The greater, in one instruction. A NaN in `x` stays."""
    return (x < bound).choose(bound, x)


def below(x: Value, bound: Value | float) -> Value:
    return (x > bound).choose(bound, x)


def keeping_nan(result: Value, operand: Value) -> Value:
    """`result`, or NaN where `operand` is. It takes two instructions, and one of them serves many results."""
    ones = operand.is_nan().converted("extsi", INT32)
    return (result.bits_as(INT32) | ones).bits_as(FLOAT)


def exp_of_negative(x: Value) -> Value:
    """Right below 88, and 0 where the result would be subnormal."""
    x = above(x, -127 * math.log(2))
    biased = fma(x, math.log2(math.e), _ROUNDING)
    power = biased - _ROUNDING
    rest = fma(power, -_LN2_HIGH, x)
    rest = fma(power, _LN2_HIGH - math.log(2), rest)
    scale = (biased.bits_as(INT32) << 23).bits_as(FLOAT)
    return polynomial(rest, _EXP, fma) * scale


def exp(x: Value) -> Value:
    root = exp_of_negative(below(x * 0.5, 80))
    return root * root


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp_of_negative(below(-x, 128 * math.log(2))))


def softplus(x: Value) -> Value:
    """The logarithm of 1 + e is twice the inverse hyperbolic tangent of e / (2 + e), whose series is short."""
    small = exp_of_negative(-abs(x))
    ratio = small / (small + 2)
    return fma(ratio, polynomial(ratio * ratio, [2 / odd for odd in range(1, 14, 2)], fma), above(x, 0))


def erf(x: Value) -> Value:
    return _saturating(x, 4.1, *_ERF)


def tanh(x: Value) -> Value:
    return _saturating(x, 9.6, *_TANH)


def _saturating(x: Value, end: float, top: Sequence[float], bottom: Sequence[float]) -> Value:
    """An odd function that levels off at 1. The fit has passed 1 at `end`, so large values give exactly that."""
    x = below(above(x, -end), end)
    square = x * x
    return below(above(x * polynomial(square, top, fma) / polynomial(square, bottom, fma), -1), 1)
