"""What each elementwise op makes of one element of each operand."""

import functools
import math
import operator
from collections.abc import Callable

from onnx_ir import DataType

from workers.iree_backend.formulas import narrow
from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.scalars import Scalar
from workers.iree_backend.rewrites.site import Site

Formula = Callable[..., Scalar]
"""Takes the site, then a Scalar for each operand, or None for one that is left out."""


def _plain(function: Callable[..., Scalar]) -> Formula:
    return lambda _site, *operands: function(*operands)


def _folding(function: Callable[[Scalar, Scalar], Scalar]) -> Formula:
    return lambda _site, *operands: functools.reduce(function, operands)


def _harmless_divisor(y: Scalar) -> Scalar:
    """A CPU ends the process on a division by 0, or of the least integer by -1."""
    return (y.equals(0) | y.equals(-1) if y.is_signed else y.equals(0)).choose(1, y)


def _divide(_site: Site, x: Scalar, y: Scalar) -> Scalar:
    if x.is_float:
        return x / y
    quotient = y.equals(0).choose(0, x / _harmless_divisor(y))
    return y.equals(-1).choose(-x, quotient) if x.is_signed else quotient


def _mod(site: Site, x: Scalar, y: Scalar) -> Scalar:
    rest = x % (y if x.is_float else _harmless_divisor(y))
    if site.attribute("fmod") or not x.is_signed:
        return rest
    rest = (~rest.equals(0) & ((rest < 0) ^ (y < 0))).choose(rest + y, rest)
    return rest.with_sign_of(y) if x.is_float else rest


def _bit_shift(site: Site, x: Scalar, by: Scalar) -> Scalar:
    """LLVM leaves a shift by the whole width undefined."""
    last = x.dtype.bitwidth - 1
    is_beyond = (by < 0) | (by > last)
    amount = is_beyond.choose(last, by)
    if site.attribute("direction") == "LEFT":
        return is_beyond.choose(0, x << amount)
    return x >> amount if x.is_signed else is_beyond.choose(0, x >> amount)


def _pow(site: Site, x: Scalar, y: Scalar) -> Scalar:
    known = site.known(site[1])
    exponent = known.item() if known is not None and known.size == 1 else None
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if not x.is_float:
        return _whole_power(x, y.to(DataType.INT64))
    if exponent in (0.5, -0.5):
        root = x.equals(-math.inf).choose(math.inf, abs(x.apply("math.sqrt")))
        return root if exponent > 0 else 1 / root
    if exponent == -1:
        return 1 / x
    fits = y.dtype == DataType.FLOAT or (isinstance(exponent, int) and abs(exponent) < 2**24)
    common = x.dtype if fits else DataType.DOUBLE
    return functions.power(x.to(common), y.to(common))


def _whole_power(x: Scalar, y: Scalar) -> Scalar:
    """From the 64th power on only 0, 1 and -1 have a result that fits."""
    result, square = x.like(1), x
    for bit in range(6):
        result = (y & 2**bit).equals(0).choose(result, result * square)
        square = square * square
    return (((y < 0) | (y > 63)) & ~abs(x).equals(1)).choose(0, result)


def _cast(site: Site, x: Scalar) -> Scalar:
    """A float reaches a narrow integer through a wider one, so that -1.0 wraps as it does in onnxruntime."""
    source, target = site.dtype(site[0]), site.dtype(site.node.outputs[0])
    if source in narrow.NARROW:
        x = narrow.decoded(x, source)
    if target in narrow.NARROW:
        return narrow.encoded(site, x, target)
    if target.is_floating_point():
        return x.to(DataType.DOUBLE if target == DataType.DOUBLE else DataType.FLOAT)
    if x.is_float and target.is_integer() and target.bitwidth < 32:
        return x.to(DataType.INT32)
    return x.to(DataType.INT64) if x.is_float and target == DataType.UINT32 else x


def _bit_cast(site: Site, x: Scalar) -> Scalar:
    target = site.dtype(site.node.outputs[0])
    return x.bits_as(target) if x.is_float or target.is_floating_point() else x


def _clip(_site: Site, x: Scalar, low: Scalar | None = None, high: Scalar | None = None) -> Scalar:
    x = x if low is None else (x < low).choose(low, x)
    return x if high is None else (x > high).choose(high, x)


def _sign(x: Scalar) -> Scalar:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def _is_inf(site: Site, x: Scalar) -> Scalar:
    above, below = (int(site.attribute(f"detect_{side}", 1)) for side in ("positive", "negative"))
    return (x.equals(math.inf) & above) | (x.equals(-math.inf) & below)


def _shrink(site: Site, x: Scalar) -> Scalar:
    wide = x if x.is_float else x.to(DataType.FLOAT)
    bias, reach = site.attribute("bias", 0.0), site.attribute("lambd", 0.5)
    return _cast(site, (wide < -reach).choose(wide + bias, (wide > reach).choose(wide - bias, 0)))


def _hard_sigmoid(x: Scalar, slope: float, middle: float) -> Scalar:
    return (x * slope + middle).minimum(1).maximum(0)


def _elu(x: Scalar, depth: float, width: float = 1) -> Scalar:
    return (x < 0).choose(functions.expm1(x / width) * depth, x)


def _selu(site: Site, x: Scalar) -> Scalar:
    return _elu(x, site.attribute("alpha", 1.6732632)) * float(site.attribute("gamma", 1.050701))


FORMULAS: dict[str, Formula] = {
    "Abs": _plain(abs),
    "Acos": _plain(functions.acos),
    "Acosh": _plain(functions.acosh),
    "Add": _plain(operator.add),
    "Asin": _plain(functions.asin),
    "Asinh": _plain(functions.asinh),
    "Atanh": _plain(functions.atanh),
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "BitwiseAnd": _plain(operator.and_),
    "BitwiseNot": _plain(operator.invert),
    "BitwiseOr": _plain(operator.or_),
    "BitwiseXor": _plain(operator.xor),
    "Cast": _cast,
    "Celu": lambda site, x: _elu(x, site.attribute("alpha", 1.0), site.attribute("alpha", 1.0)),
    "Clip": _clip,
    "Cos": _plain(functions.cos),
    "Cosh": _plain(functions.cosh),
    "Div": _divide,
    "Elu": lambda site, x: _elu(x, site.attribute("alpha", 1.0)),
    "Equal": _plain(Scalar.equals),
    "Exp": _plain(functions.exp),
    "Greater": _plain(operator.gt),
    "GreaterOrEqual": _plain(operator.ge),
    "HardSigmoid": lambda site, x: _hard_sigmoid(
        x, site.attribute("alpha", 0.2), site.attribute("beta", 0.5)
    ),
    "HardSwish": _plain(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "IsInf": _is_inf,
    "IsNaN": _plain(Scalar.is_nan),
    "LeakyRelu": lambda site, x: (x < 0).choose(x * site.attribute("alpha", 0.01), x),
    "Less": _plain(operator.lt),
    "LessOrEqual": _plain(operator.le),
    "Log": _plain(functions.log),
    "Max": _folding(Scalar.maximum),
    "Min": _folding(Scalar.minimum),
    "Mish": _plain(lambda x: x * functions.softplus(x).apply("math.tanh")),
    "Mod": _mod,
    "Mul": _plain(operator.mul),
    "Neg": _plain(operator.neg),
    "PRelu": _plain(lambda x, slope: (x < 0).choose(x * slope, x)),
    "Pow": _pow,
    "Relu": _plain(lambda x: (x < 0).choose(0, x)),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sign": _plain(_sign),
    "Sin": _plain(functions.sin),
    "Sinh": _plain(functions.sinh),
    "Softplus": _plain(functions.softplus),
    "Softsign": _plain(lambda x: x / (abs(x) + 1)),
    "Sub": _plain(operator.sub),
    "Tan": _plain(functions.tan),
    "ThresholdedRelu": lambda site, x: (x > site.attribute("alpha", 1.0)).choose(x, 0),
    "Where": _plain(Scalar.choose),
}
