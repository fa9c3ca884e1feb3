"""Elementary functions that hold over the whole range of a float32.

IREE's own are polynomials fitted near 0, or textbook identities that cancel or overflow.
"""

import math
from collections.abc import Callable, Sequence

from onnx_ir import DataType

from workers.iree_backend.mlir.value import Value

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
"""2^192 / (2 pi)."""
_LARGE = 2.0**13
"""From here on, 1 is lost beside the square."""


def exp(x: Value) -> Value:
    """IREE's gives 0 for a subnormal result."""
    if x.dtype != DataType.FLOAT:
        return x.apply("math.exp")
    is_low = x < -80
    return is_low.choose(x + 32, x).apply("math.exp") * is_low.choose(x.like(math.exp(-32)), 1)


def log(x: Value) -> Value:
    """IREE's takes a subnormal for the least normal number."""
    if x.dtype != DataType.FLOAT:
        return x.apply("math.log")
    is_low = x < 2.0**-126
    return is_low.choose(x * 2.0**32, x).apply("math.log") - is_low.choose(x.like(32 * math.log(2)), 0)


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of the sum."""
    total = x + 1
    mended = total.apply("math.log") * total.equals(math.inf).choose(1, x / (total - 1))
    return total.equals(1).choose(x, mended)


def expm1(x: Value) -> Value:
    terms = 7 if x.dtype == DataType.FLOAT else 13
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return (abs(x) < 0.25).choose(series, x.apply("math.exp") - 1)


def sin(x: Value) -> Value:
    quarter, sine, cosine = _by_quarters(x)
    size = (quarter & 1).equals(0).choose(sine, cosine)
    return (quarter & 2).equals(0).choose(size, -size) * x.like(1).with_sign_of(x)


def cos(x: Value) -> Value:
    quarter, sine, cosine = _by_quarters(x)
    size = (quarter & 1).equals(0).choose(cosine, -sine)
    return (quarter & 2).equals(0).choose(size, -size)


def tan(x: Value) -> Value:
    quarter, sine, cosine = _by_quarters(x)
    is_even = (quarter & 1).equals(0)
    return is_even.choose(sine, -cosine) / is_even.choose(cosine, sine) * x.like(1).with_sign_of(x)


def _by_quarters(x: Value) -> tuple[Value, Value, Value]:
    """The whole quarter turns nearest to |x|, modulo 4, and the sine and cosine of what is left.

    |x| is a 24-bit integer times a power of 2. Of that power over 2 pi only the fraction matters, so the
    exponent picks 64 bits of a constant, and a product that wraps gives the angle to 2^-40 of a turn.
    """
    size = abs(x)
    bits = size.bits_as(DataType.UINT32)
    digits = ((bits & 0x7FFFFF) | 0x800000).to(DataType.UINT64)
    # For the exponent field e, the bits wanted start e - 150 places after the point.
    place = ((bits >> 23).maximum(126) - 126).to(DataType.UINT64)
    table = _TURNS_PER_RADIAN << 40
    words = [place.like(table >> shift) for shift in (192, 128, 64, 0)]
    first, second = (
        (place < 64).choose(words[at], (place < 128).choose(words[at + 1], words[at + 2])) for at in (0, 1)
    )
    within = place & 63
    turns = digits * ((first << within) | ((second >> 1) >> (63 - within)))
    is_small = size < 0.75
    quarter = is_small.choose(0, ((turns + 2**61) >> 62).to(DataType.INT32))
    rest = turns << 2
    # In two parts, since few vector units convert 64-bit integers.
    high, low = (rest >> 32).to(DataType.INT32), (rest >> 8).to(DataType.INT32) & 0xFFFFFF
    reduced = (high.to(x.dtype) + low.to(x.dtype) * 2.0**-24) * (math.pi / 2**33)
    angle = is_small.choose(size, (size < math.inf).choose(reduced, math.nan))
    return quarter, *within_an_eighth(angle)


def within_an_eighth(angle: Value) -> tuple[Value, Value]:
    """The sine and cosine of at most an eighth of a turn."""
    square, terms = angle * angle, 9 if angle.dtype == DataType.DOUBLE else 5
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)])
    return sine, polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(terms + 1)])


def asin(x: Value) -> Value:
    return (x / ((1 - x) * (x + 1)).apply("math.sqrt")).apply("math.atan")


def acos(x: Value) -> Value:
    return ((1 - x) / (x + 1)).apply("math.sqrt").apply("math.atan") * 2


def sinh(x: Value) -> Value:
    size = abs(x)
    grown = expm1(size)
    return (size < 20).choose((grown + grown / (grown + 1)) * 0.5, _half_exp(size)).with_sign_of(x)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _half_exp(x: Value) -> Value:
    """It is finite a little further than exp(x) is."""
    root = (x * 0.5).apply("math.exp")
    return root * 0.5 * root


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    beyond_one = size + square / ((square + 1).apply("math.sqrt") + 1)
    return _log1p_or_of_twice(beyond_one, size).with_sign_of(x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return (x < 1).choose(math.nan, _log1p_or_of_twice(excess + (excess * (x + 1)).apply("math.sqrt"), x))


def _log1p_or_of_twice(beyond_one: Value, x: Value) -> Value:
    is_large = x > _LARGE
    return log1p(is_large.choose(x - 1, beyond_one)) + is_large.choose(x.like(math.log(2)), 0)


def atanh(x: Value) -> Value:
    size = abs(x)
    return (size > 1).choose(math.nan, log1p(size * 2 / (1 - size)) * 0.5).with_sign_of(x)


def softplus(x: Value) -> Value:
    return x.maximum(0) + log1p(exp(-abs(x)))


def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`. IREE takes the logarithm of any base."""
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & ~y.is_nan())
    size = is_one.choose(1, y.equals(1).choose(abs(x), exp(y * log(abs(x)))))
    is_odd = (y - (y * 0.5).apply("math.floor") * 2).equals(1)
    has_no_root = (x < 0) & (x > -math.inf) & (y.apply("math.floor") < y)
    return has_no_root.choose(math.nan, is_odd.choose(size.with_sign_of(x), size))


def polynomial(
    x: Value,
    coefficients: Sequence[float],
    step: Callable[[Value, Value, float], Value] = lambda total, x, coefficient: total * x + coefficient,
) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = step(total, x, coefficient)
    return total
