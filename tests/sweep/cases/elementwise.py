"""Ops that compute each element from the elements at its place."""

import numpy as np
import onnx

from tests.sweep.case import Case
from tests.sweep.values import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    INTEGERS,
    NUMBERS,
    TYPES,
    U8,
    U32,
    U64,
    every_magnitude,
    ints,
    landmarks,
    normal,
    pairs,
    scattered,
)  # fmt: skip

_EXACT_UNARY = """Abs BitwiseNot Ceil Floor IsInf IsInf<detect_negative=0> IsInf<detect_positive=0> IsNaN Neg Not
    Relu Round Sign ThresholdedRelu<alpha=0.1>"""
_UNARY = """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp LeakyRelu LeakyRelu<alpha=2.5> Log Reciprocal
    Sin Sinh Softsign Sqrt Tan Tanh"""
# onnxruntime gets these by a difference with 1, so near 0 it is only as precise as 1 is.
_UNARY_BESIDE_ONE = """Celu<alpha=2.0> Elu Elu<alpha=0.3> Gelu Gelu<approximate="tanh"> HardSigmoid
    HardSigmoid<alpha=0.7,beta=0.1> HardSwish Mish Selu Sigmoid Softplus com.microsoft.FastGelu
    com.microsoft.Gelu com.microsoft.QuickGelu"""
_COMPARING = "Equal Greater GreaterOrEqual Less LessOrEqual"
_BINARY = f"Add And BitwiseAnd BitwiseOr BitwiseXor Div Max Min Mul Or PRelu Sub Xor {_COMPARING}"
_SHIFTS = ('BitShift<direction="LEFT">', 'BitShift<direction="RIGHT">')


def cases():
    for family in (_unary, _binary, _with_constants, _powers, _casts, _choosing, _chains, _sizes):
        yield from family()


def _unary():
    for dtype in TYPES:
        x = {"x": every_magnitude(dtype)}
        yield from (Case(f"y = {op}(x)", x, exact=True) for op in _EXACT_UNARY.split())
        yield from (Case(f"y = {op}(x)", x) for op in _UNARY.split())
        yield from (Case(f"y = {op}(x)", x, floor=0.1) for op in _UNARY_BESIDE_ONE.split())
        # An integer goes through a float32, and the largest would round to beyond the type.
        yield Case("y = Shrink<lambd=1.5,bias=1.0>(x)", {"x": x["x"] // 2} if dtype in INTEGERS else x)
        yield Case("y = Swish<alpha=1.5>(x)", x, floor=0.1, opset=24)
    for op in ("Cos", "Neg", "Sin", "Tan"):
        yield Case(f"y = {op}(x)", {"x": every_magnitude(F32).reshape(32, 1, 64)}, dynamic=True)
    for dtype in (F32, I64, I32):
        for op in ("Abs", "Neg", "Sign", "Round"):
            yield Case(f"y = {op}(x)", {"x": list(landmarks(dtype))}, exact=True)


def _operands(op, dtype, x, z):
    """Without what stops onnxruntime: an integer division by 0, or one that overflows."""
    if op.startswith(("Div", "Mod")) and dtype in INTEGERS:
        z = np.where((z == 0) | ((x == np.iinfo(dtype).min) & (z.astype(I64) == -1)), dtype.type(3), z)
    return {"x": x, "z": z}


def _binary():
    newest = {"Mod": 28, "Mod<fmod=1>": 21} | dict.fromkeys(_SHIFTS, 28)
    for op in (*_BINARY.split(), *newest, "Mean", "Sum"):
        opset = newest.get(op, 21)
        for dtype in TYPES:
            feeds = _operands(op, dtype, *pairs(dtype))
            yield Case(f"y = {op}(x, z)", feeds, exact=dtype not in FLOATS, opset=opset)
        for dtype in (F32, I64, BOOL):
            x = every_magnitude(dtype)
            x = _operands(op, dtype, x, x)["z"]
            yield Case(f"y = {op}(x, x)", {"x": x}, opset=opset)
        for dtype in (F32, I32, U8):  # IREE computes with tensors of rank 0 in other ways.
            feeds = _operands(op, dtype, *(scattered(40, dtype=dtype, seed=seed) for seed in range(2)))
            yield Case(f"y = {op}(x, z)", {name: list(each) for name, each in feeds.items()}, opset=opset)
        feeds = {"x": normal(3, 1, 5, dtype=I32), "z": np.abs(normal(4, 1, dtype=I32)) + 1}
        yield Case(f"y = {op}(x, z)", feeds, dynamic=True, opset=opset)
    for op in ("Max", "Mean", "Min", "Sum"):
        feeds = {"x": normal(3, 1, 5), "z": normal(4, 1), "w": normal(5)}
        yield Case(f"y = {op}(x, z, w)", feeds, floor=1)
        yield Case(f"y = {op}(x)", {"x": landmarks(F32)})


def _with_constants():
    right = {
        F32: (0.0, 6.2831855, np.inf, np.nan),
        F64: (0.1,),
        I64: (-7, 2**53 + 1),
        I32: (2**24 + 1,),
        U8: (200,),
        U32: (2**32 - 5,),
    }
    left = {F32: (0.0,), I64: (2**62 + 3,)}
    for op in f"Add Div Max Min Mod Mod<fmod=1> Mul Sub {_COMPARING}".split():
        for operands, table in (("x, c", right), ("c, x", left)):
            for dtype, constants in table.items():
                x = every_magnitude(dtype)
                x = _operands(op, dtype, x, x)["z"]
                for c in constants:
                    yield Case(f"y = {op}({operands})", {"x": x}, {"c": dtype.type(c)})


def _powers():
    for base, exponent in ((F32, F32), (F64, F64), (F16, F16), (F32, I64), (F32, I32), (F32, F64)):
        yield Case("y = Pow(x, z)", dict(zip("xz", pairs(base, exponent), strict=True)))
    for dtype in (F32, F64, F16):
        for c in (-2, -1, -0.5, 0, 1 / 3, 0.5, 1, 1.5, 2, 3, 4, 7):
            yield Case("y = Pow(x, c)", {"x": every_magnitude(dtype)}, {"c": dtype.type(c)})
    for c in (-2, 0, 1, 2, 10000):
        yield Case("y = Pow(c, x)", {"x": every_magnitude(F32)}, {"c": F32.type(c)})
    yield Case("y = Pow(x, c)", {"x": every_magnitude(F32)}, {"c": I64.type(3)})
    for dtype in (I32, I64):
        x, z = (each.ravel() for each in np.meshgrid(np.arange(-11, 12), np.arange(9)))
        for exponent in (dtype, F32):
            yield Case("y = Pow(x, z)", {"x": x.astype(dtype), "z": z.astype(exponent)})
        for c in (2, 3):
            yield Case("y = Pow(x, c)", {"x": every_magnitude(dtype)}, {"c": dtype.type(c)})


def _casts():
    for source in TYPES:
        for target in TYPES:
            x = every_magnitude(source)
            if source in FLOATS and target in INTEGERS:  # ONNX defines no result beyond the target's range.
                ends, wide = np.iinfo(target), x.astype(F64)
                x = np.where((wide > ends.min - 1.0) & (wide < ends.max + 1.0), x, np.zeros((), source))
            if source != target:
                to = onnx.helper.np_dtype_to_tensor_dtype(target)
                yield Case(f"y = Cast<to = {to}>(x)", {"x": x}, exact=target not in FLOATS)
    for source, through in (
        (F32, I32),
        (I64, F32),
        (I64, I32),
        (I32, U8),
        (I32, BOOL),
        (F64, F32),
        (I8, U64),
    ):
        there, back = map(onnx.helper.np_dtype_to_tensor_dtype, (through, source))
        x = normal(64, spread=1000) if source == F32 else every_magnitude(source)
        x = x // 4 if source == I64 else x
        yield Case(f"t = Cast<to = {there}>(x)  y = Cast<to = {back}>(t)", {"x": x}, exact=True)
    yield Case("y = CastLike(x, z)", {"x": every_magnitude(I64), "z": normal(2, dtype=F64)})


def _choosing():
    for dtype in TYPES:
        x, z = pairs(dtype)
        keep = every_magnitude(BOOL, x.size)
        yield Case("y = Where(k, x, z)", {"x": x, "z": z, "k": keep}, exact=True)
        yield Case("y = Where(k, x, c)", {"x": x, "k": keep}, {"c": landmarks(dtype)[-2]}, exact=True)
    for dtype in NUMBERS:
        x, marks = every_magnitude(dtype), np.sort(scattered(8, dtype=dtype))
        bounds = {"a": [marks[1], marks[6], marks[0]], "b": [marks[6], marks[1], marks[7]]}
        yield Case("y = Clip(x, a, b)", {"x": x, **bounds}, exact=True)
        if dtype in (F32, F64, I64, U8):
            yield Case("y = Clip(x, a)", {"x": x}, {"a": marks[2]}, exact=True)
            yield Case('y = Clip(x, "", b)', {"x": x}, {"b": marks[6]}, exact=True)
            yield Case("y = Clip(x, a, b)", {"x": x}, {"a": dtype.type(0), "b": dtype.type(6)}, exact=True)
    yield Case("y = PRelu(x, s)", {"x": normal(2, 3, 3, 3)}, {"s": normal(3, 1, 1)})
    yield Case("y = PRelu(x, s)", {"x": normal(2, 3, 3, 3)}, {"s": normal(3)})
    yield Case("y, y1 = Dropout(x, r)", {"x": landmarks(F32)}, {"r": F32.type(0.5)}, exact=True)
    yield Case("y = com.microsoft.BiasGelu(x, b)", {"x": normal(4, 8, spread=4)}, {"b": normal(8)}, floor=0.1)


def _sizes():
    """IREE computes with sizes on the host, by other code than with tensors."""
    x = {"x": [np.zeros(length, U8) for length in (9, 2, 2**24 + 3)]}
    for op in ("Add", "Div", "Max", "Mod", "Mul"):
        for difference in ("Sub(n, c)", "Add(n, c)"):
            yield Case(
                f"n = Shape(x)  d = {difference}  y = {op}(d, t)", x, {"c": ints(5), "t": ints(2)}, True
            )
    yield Case("n = Shape(x)  y = Neg(n)", x, dynamic=True)


def _chains():
    """What a compiler is tempted to simplify, and the sign of a zero, which a division shows."""
    x = {"x": every_magnitude(F32)}
    for op in ("Abs", "Ceil", "Floor", "Neg", "Round", "Sqrt"):
        yield Case(f"t = {op}(x)  y = Reciprocal(t)", x, op=op)
    for first, second in (("Exp", "Log"), ("Log", "Exp"), ("Reciprocal", "Reciprocal")):
        yield Case(f"t = {first}(x)  y = {second}(t)", x, floor=1)
    yield Case("t = Add(x, c)  y = Sub(t, c)", x, {"c": F32.type(12582912)}, exact=True)
    yield Case("t = Mul(x, x)  y = Sqrt(t)", x)
    yield Case("t = Mul(c, c)  d = Add(x, t)  y = Div(x, d)", x, {"c": F32.type(1e-20)})
