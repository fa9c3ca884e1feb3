"""Weights that are quantised in blocks."""

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.windows import written
from tests.sweep.values import F16, F32, I32, U8, ints, normal, whole_range


def cases():
    for family in (_products, _gathers, _mixtures):
        yield from family()


def _products():
    for bits, block, depth, zero_points, extra in (
        *((4, 32, 64, None, ""), (4, 16, 40, U8, "bias"), (4, 128, 300, F32, ""), (4, 32, 96, U8, "flat")),
        *((8, 32, 70, U8, "bias"), (8, 64, 64, None, ""), (2, 16, 80, U8, ""), (2, 64, 128, None, "")),
        *((4, 16, 48, U8, "groups"), (4, 32, 64, U8, "half"), (4, 256, 20, None, "vector")),
    ):
        blocks, dtype = -(-depth // block), F16 if extra == "half" else F32
        constants = {
            "w": whole_range(7, blocks, block * bits // 8, dtype=U8),
            "s": normal(7, blocks, spread=2.0**-bits, dtype=dtype),
        }
        if zero_points == U8:
            constants["z"] = whole_range(7, -(-blocks * bits // 8), dtype=U8, seed=1)
        elif zero_points:
            constants["z"] = normal(7, blocks, mean=2 ** (bits - 1))
        if extra == "flat":
            constants |= {name: constants[name].ravel() for name in "sz"}
        elif extra == "groups":
            constants["g"] = np.random.default_rng(0).permutation(depth).astype(I32) // block
        elif extra == "bias":
            constants["b"] = normal(7)
        operands = ", ".join(name if name in constants else '""' for name in "wszgb")
        how = written({"K": depth, "N": 7, "bits": bits, "block_size": block})
        x = normal(*(() if extra == "vector" else (2, 3)), depth, dtype=dtype)
        feeds = {"open": np.zeros((2, 3) if extra == "bias" else ()), "x": x}
        yield Case(f"y = com.microsoft.MatMulNBits{how}(x, {operands})", feeds, constants, True, cancels=True)


def _gathers():
    for bits, shape, has_zero_points in (
        *((4, (9, 32), False), (4, (9, 24), True), (8, (9, 40), True), (2, (9, 20), True)),
        (4, (9, 2, 16), True),
    ):
        blocks = -(-shape[-1] * 8 // bits // 16)
        constants = {"w": whole_range(*shape, dtype=U8), "s": normal(*shape[:-1], blocks)}
        if has_zero_points:
            constants["z"] = whole_range(*shape[:-1], -(-blocks * bits // 8), dtype=U8, seed=1)
        how = written({"bits": bits, "block_size": 16, "quantize_axis": len(shape) - 1})
        nodes = f"y = com.microsoft.GatherBlockQuantized{how}(w, i, s{', z' * has_zero_points})"
        indices = [ints(0, 8, -1, -9, 3, 3).reshape(2, 3), ints(9, -10, 1, 2, 2**40, 4).reshape(2, 3)]
        yield Case(nodes, {"i": indices}, constants, dynamic=has_zero_points)


def _mixtures():
    feeds = {"x": normal(11, 32), "scores": normal(11, 5)}
    floats = {"u": normal(5, 9, 32), "b": normal(5, 9), "d": normal(5, 32, 9)}
    yield Case("y = com.microsoft.MoE<k = 2>(x, scores, u, b, d)", feeds, floats, True, cancels=True)
    codes = {"u": whole_range(5, 32, 16, dtype=U8), "us": normal(5, 32, 2, spread=0.1)}
    codes |= {"d": whole_range(5, 32, 8, dtype=U8), "ds": normal(5, 32, 1, spread=0.1)}
    how = '<k = 3, block_size = 16, activation_type = "swiglu", swiglu_fusion = 1>'
    yield Case(f'y = com.microsoft.QMoE{how}(x, scores, u, us, "", d, ds)', feeds, codes, True, cancels=True)
