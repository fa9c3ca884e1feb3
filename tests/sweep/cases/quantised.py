"""Quantised ops, with scales and zero points as quantisers write them."""

import itertools
import random

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.windows import window, written
from tests.sweep.values import F16, F32, I8, I16, I32, U8, U16, every_magnitude, normal, whole_range

_SIGNS = ((U8, U8), (U8, I8), (I8, I8))


def cases():
    for family in (_conversions, _products, _convolutions, _contrib):
        yield from family()


def _scale(size, *shape, dtype=F32):
    return (size * np.random.default_rng(shape).uniform(0.5, 1.5, shape)).astype(dtype)


def _zero(dtype, *shape):
    middle = 0 if dtype.kind == "i" else 2 ** (8 * dtype.itemsize - 1)
    return (middle + np.random.default_rng(shape).integers(-9, 10, shape)).astype(dtype)


def _weights(*shape, dtype):
    """Signed ones stay within 7 bits, since onnxruntime's sums of pairs saturate on some CPUs."""
    return whole_range(*shape, dtype=dtype) // dtype.type(2 if dtype == I8 else 1)


def _quantised(name, dtype, size, *shape):
    return {f"{name}s": _scale(size, *shape), f"{name}z": _zero(dtype, *shape)}


def _conversions():
    forms = (("", ()), ("", (1,)), ("<axis = 0>", (4,)), ("", (6,)), ("<axis = -1>", (6,)))
    forms += (("<axis = 1, block_size = 2>", (4, 3, 6)), ("<axis = 2, block_size = 4>", (4, 6, 2)))
    for dtype, (how, shape) in itertools.product((U8, I8, U16, I16, I32), forms):
        if dtype in (U8, I8) or shape in ((), (4,)):
            constants = {"s": _scale(0.02, *shape), "z": _zero(dtype, *shape) * dtype.type(dtype != I32)}
            x = [normal(4, 6, 6, spread=spread) for spread in (1, 500)]
            q = whole_range(4, 6, 6, dtype=dtype)
            yield Case(f"y = QuantizeLinear{how}(x, s, z)", {"x": x}, constants, shape == (4,))
            yield Case(f"y = DequantizeLinear{how}(x, s, z)", {"x": q}, constants, shape == (4,))
    for dtype in (U8, I8):
        constants = {"s": F32.type(0.5), "z": dtype.type(3)}
        yield Case(
            "y = QuantizeLinear(x, s, z)",
            {"x": [every_magnitude(F32), np.arange(-1024, 1024, dtype=F32) / 4]},
            constants,
        )
        yield Case("y = DequantizeLinear(x, s)", {"x": every_magnitude(dtype)}, {"s": F32.type(0.1)})
        nodes = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
        yield Case(nodes, {"x": normal(256, spread=40), **constants})
        half = {"s": F16.type(0.03), "z": dtype.type(3)}
        yield Case("y = QuantizeLinear(x, s, z)", {"x": normal(256, dtype=F16)}, half)
        yield Case("y = DequantizeLinear(x, s, z)", {"x": every_magnitude(dtype)}, half)
    for how in ("", "<output_dtype = 3>"):
        yield Case(f"y = QuantizeLinear{how}(x, s)", {"x": normal(256, spread=9)}, {"s": F32.type(0.1)})
    x = [
        normal(5, 9, mean=mean, spread=spread)
        for mean, spread in ((0, 1), (9, 1), (-9, 1), (0, 0), (0, 1e20))
    ]
    for dynamic in (False, True):
        yield Case("y, y1, y2 = DynamicQuantizeLinear(x)", {"x": x}, dynamic=dynamic)


def _products():
    for (left, right), columns in itertools.product(_SIGNS, ((), (5,))):
        x, w = {"x": whole_range(2, 7, 40, dtype=left)}, {"w": _weights(40, 5, dtype=right)}
        constants = w | _quantised("x", left, 0.02) | _quantised("w", right, 0.004, *columns)
        constants |= _quantised("r", left, 0.1)
        yield Case("y = MatMulInteger(x, w, xz, wz)", x, constants, dynamic=bool(columns))
        yield Case("y = QLinearMatMul(x, xs, xz, w, ws, wz, rs, rz)", x, constants, rounds=True)
        nodes = "y = com.microsoft.MatMulIntegerToFloat(x, w, xs, ws, xz, wz, b)"
        yield Case(nodes, x, constants | {"b": normal(5)}, cancels=True)
        constants |= {"b": normal(5, dtype=I32, spread=2000), "t": w["w"].T.copy()}
        x = {"x": x["x"][0]}
        nodes = "y = com.microsoft.QGemm<transB = 1>(x, xs, xz, t, ws, wz, b, rs, rz)"
        yield Case(nodes, x, constants, rounds=True)
        yield Case(
            "y = com.microsoft.QGemm<alpha = 0.5>(x, xs, xz, w, ws, wz, b)", x, constants, cancels=True
        )
        nodes = "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)"
        yield Case(nodes, {"x": normal(3, 40)}, constants, cancels=True)
    for left, right in _SIGNS:
        x, w = np.full((2, 20_001), np.iinfo(left).max, left), np.abs(_weights(20_001, 3, dtype=right))
        yield Case("y = MatMulInteger(x, w)", {"x": x, "w": w})
    feeds = {"x": whole_range(2, 3, 4, dtype=U8), "w": whole_range(2, 4, 3, dtype=U8)}
    yield Case("y = MatMulInteger(x, w, a, b)", feeds, {"a": _zero(U8), "b": _zero(U8, 2, 1, 3)})
    yield Case("y = MatMulInteger(x, w, a)", feeds | {"w": feeds["w"][0, :, 0].copy()}, {"a": _zero(U8)})


def _convolutions():
    for number in range(24):
        draw, (left, right) = random.Random(number), _SIGNS[number % 3]
        count, groups, channels = draw.choice([1, 2, 2, 2]), draw.choice([1, 1, 2, 4]), (4,) * (number % 2)
        attributes = window(draw, count) | {"group": groups}
        x = {"x": whole_range(2, 4, *draw.sample(range(7, 12), count), dtype=left)}
        constants = {"w": _weights(4, 4 // groups, *attributes["kernel_shape"], dtype=right)}
        constants |= _quantised("x", left, 0.02) | _quantised("w", right, 0.004, *channels)
        constants |= _quantised("r", left, 0.05) | {"b": np.array([9000, -7000, 300, -40], I32)}
        constants["wz"] = np.full_like(constants["wz"], constants["wz"].flat[0] if right == U8 else 0)
        how, bias = written(attributes), draw.choice([", b", ", b", ""])
        if number < 14:
            nodes = f"y = QLinearConv{how}(x, xs, xz, w, ws, wz, rs, rz{bias})"
            yield Case(nodes, x, constants, rounds=True)
        elif number < 20:
            yield Case(f"y = ConvInteger{how}(x, w, xz, wz)", x, constants | {"wz": _zero(right)})
        else:
            nodes = f"""a = DequantizeLinear(x, xs, xz)  k = DequantizeLinear<axis = 0>(w, ws, wz)
                c = DequantizeLinear<axis = 0>(b, bs)  r = Conv{how}(a, k, c)  y = QuantizeLinear(r, rs, rz)"""
            yield Case(nodes, x, constants | {"bs": constants["xs"] * constants["ws"]}, rounds=True)


def _contrib():
    for dtype in (U8, I8):
        x, z = whole_range(2, 3, 8, 9, dtype=dtype), whole_range(3, 1, 9, dtype=dtype, seed=1)
        constants = {"xs": F32.type(0.0217361), "zs": F32.type(0.0130977), "rs": F32.type(0.0341893)}
        constants |= dict(zip(("xz", "zz", "rz"), _zero(dtype, 3), strict=True))
        for op in ("QLinearAdd", "QLinearMul"):
            nodes = f"y = com.microsoft.{op}(x, xs, xz, z, zs, zz, rs, rz)"
            yield Case(nodes, {"x": x, "z": z}, constants, rounds=True)
        for op in (
            *("QLinearSigmoid", "QLinearLeakyRelu<alpha = 0.2>", "QLinearGlobalAveragePool"),
            "QLinearGlobalAveragePool<channels_last = 1>",
            "QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>",
        ):
            yield Case(f"y = com.microsoft.{op}(x, xs, xz, rs, rz)", {"x": x}, constants, rounds=True)
        for how in ("axis = -1, opset = 13", "axis = 2, opset = 11"):
            nodes = f"y = com.microsoft.QLinearSoftmax<{how}>(x, xs, xz, ps, pz)"
            shares = {"ps": F32.type(1 / 256), "pz": dtype.type(np.iinfo(dtype).min)}
            yield Case(nodes, {"x": x}, constants | shares, rounds=True)
        nodes = "y = com.microsoft.QLinearWhere(c, x, xs, xz, z, zs, zz, rs, rz)"
        yield Case(nodes, {"x": x, "z": z, "c": x[0] % 3 == 0}, constants, rounds=True)
        nodes = "y = com.microsoft.QLinearConcat<axis = 1>(rs, rz, x, xs, xz, x, zs, zz)"
        yield Case(nodes, {"x": x}, constants, rounds=True)
        nodes = "f = com.microsoft.DequantizeLinear(x, xs, xz)  y = com.microsoft.QuantizeLinear(f, rs, rz)"
        yield Case(nodes, {"x": x}, constants, rounds=True)
