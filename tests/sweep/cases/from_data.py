"""Ops whose sizes, pads or axes come from their inputs, and those that size their result by its elements."""

import itertools
import random

import ml_dtypes
import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.windows import COORDINATES, written
from tests.sweep.values import BOOL, F16, F32, F64, I32, I64, U8, ints, normal, scattered, with_specials

_END = np.iinfo(np.int64).max
NARROW = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("int4", "uint4", "int2", "uint2"),
    )
]


def cases():
    for case in itertools.chain(_layouts(), _making(), _selecting(), _suppressing(), _resizes()):
        case.exact, case.opens_others = not case.floor, case.op == "NonMaxSuppression"
        yield case


def _lists(*rows, dtype=I64):
    return [np.array(row, dtype) for row in rows]


def _layouts():
    for dtype, dynamic in ((F32, False), (F32, True), (BOOL, True), (I64, False), (F16, False)):
        x = scattered(2, 3, 4, dtype=dtype)
        targets = _lists((4, 2, 3), (0, -1, 2), (-1, 1, 0), (24, 1, -1))
        yield Case("y = Reshape(x, s)", {"x": x, "s": targets}, dynamic=dynamic)
        slices = {
            "a": _lists((0, 1), (-1, 20), (5, -9), (1, 2), (-9, 3), (2, 2)),
            "b": _lists((2, 9), (-9, 0), (1, _END), (1, -1), (-9, _END), (-_END, 0)),
            "c": _lists((0, 2), (1, -1), (-2, 0), (2, 1), (0, 2), (2, 1)),
            "d": _lists((1, 2), (-1, -3), (1, 1), (1, 1), (-1, -1), (-_END, -1)),
        }
        yield Case("y = Slice(x, a, b, c, d)", {"x": x, **slices}, dynamic=dynamic)
        sizes = _lists((1, 2, 1), (0, 4, 0), (3, 0, 1))
        yield Case("y, y1, y2 = Split<axis = -1>(x, s)", {"x": x, "s": sizes}, dynamic=dynamic)
        yield Case("y = Unsqueeze(x, a)", {"x": x, "a": _lists((0, 1), (4, -3), (3, 1))}, dynamic=dynamic)
        thin = x.reshape(1, 6, 1, 4, 1)
        yield Case("y = Squeeze(x, a)", {"x": thin, "a": _lists((0, 2), (-1, 0), (4, -3))}, dynamic=dynamic)
        targets = _lists((1, 1, 1, 1), (2, 2, 5, 4), (3, 1, 0, 1))
        yield Case("y = Expand(x, s)", {"x": x[:, :1], "s": targets}, dynamic=dynamic)
        yield Case("y = Tile(x, s)", {"x": x, "s": _lists((1, 2, 3), (2, 0, 1))}, dynamic=dynamic)
        pads = _lists((0, 1, 2, 1, 2, 0), (0, -1, 1, 0, 1, -2), (0, 0, 0, 0, 0, 0), (0, 0, -4, 0, 0, 0))
        yield Case("y = Pad(x, p, c)", {"x": x, "p": pads, "c": x.flat[3]}, dynamic=dynamic)
    for mode in ("constant", "edge", "reflect", "wrap"):
        pads = _lists((1, 2, 3, 0), (-1, 2, 2, -2), *([(9, 0, 13, 7)] * (mode != "reflect")))
        feeds = {"x": normal(4, 2, 5), "p": pads, "a": _lists((0, 2), (-1, 0))}
        yield Case(f'y = Pad<mode = "{mode}">(x, p, "", a)', feeds, dynamic=True)
    yield Case("y = Pad(x, p)", {"x": normal(0, 3), "p": ints(1, 0, 1, 2)})
    yield Case("y = Reshape<allowzero = 1>(x, s)", {"x": normal(0, 3), "s": _lists((3, 0), (0, 7))})
    yield Case("y = Reshape(x, s)", {"x": normal(0, 6), "s": _lists((0, 3, 2), (-1, 2, 3))})
    yield Case("y = CenterCropPad(x, s)", {"x": normal(5, 4, 3), "s": _lists((2, 7, 3), (8, 1, 4))})
    for op, how, dtype in itertools.product(
        ("CumSum", "CumProd"), ("", "<exclusive = 1>", "<exclusive = 1, reverse = 1>"), (F32, F64, I32)
    ):
        feeds = {"x": normal(2, 3, 4, dtype=dtype), "a": _lists(0, 1, -1, dtype=I32)}
        yield Case(f"y = {op}{how}(x, a)", feeds, dynamic=dtype == F32, floor=1, opset=26)
    for mode, places in (("linear", _lists((0, 3), (2, 1))), ("circular", _lists((4, 13), (0, 2)))):
        feeds = {"x": normal(2, 3, 5, 4), "u": normal(2, 3, 2, 4), "i": places}
        yield Case(f'y = TensorScatter<mode = "{mode}">(x, u, i)', feeds, opset=24)


def _making():
    yield Case("y = ConstantOfShape<value = int32[1] {7}>(s)", {"s": _lists((2, 3), (0, 4))})
    for dtype in (F32, I64, I32):
        ends = {"a": (1, 10, 3, -7), "b": (8, 3, 3, 20), "c": (3, -2, 1, -1)}
        yield Case("y = Range(a, b, c)", {name: _lists(*row, dtype=dtype) for name, row in ends.items()})
    for dtype, axis in ((I64, -1), (F32, 0), (I64, 1)):
        labels = np.array([[0, 2, -1], [5, -6, 3]], dtype)
        feeds = {"x": labels, "d": _lists(3, 6, dtype=dtype), "v": np.array([2, 5], F32)}
        yield Case(f"y = OneHot<axis = {axis}>(x, d, v)", feeds)


def _selecting():
    for dtype, shape in ((BOOL, (3, 1, 5)), (F32, (4, 6)), (I64, (7,)), (U8, (2, 3)), (F32, ())):
        mixed = np.asarray(scattered(*shape, dtype=dtype) * (normal(*shape) > 0), dtype)
        runs = [*with_specials(mixed), np.zeros(shape, dtype), np.ones(shape, dtype)]
        yield Case("y = NonZero(x)", {"x": runs}, dynamic=dtype != I64)
    masked = "m = Greater(x, z)  i = NonZero(m)  t = Transpose(i)  g = GatherND(x, t)  e = Exp(g)"
    runs = [normal(3, 5, mean=mean) for mean in (0, 9, -9)]
    zero = {"z": np.zeros((), F32)}
    yield Case(f"{masked}  y = ScatterND(x, t, e)", {"x": runs}, zero, True, floor=1, op="NonZero")
    for how, length in (("", 30), ("<axis = 0>", 2), ("<axis = -2>", 2), ("<axis = 2>", 6)):
        conditions = [normal(length, dtype=BOOL), np.zeros(length, BOOL), np.ones(length, BOOL)]
        yield Case(f"y = Compress{how}(x, c)", {"x": scattered(2, 3, 4), "c": conditions}, dynamic=True)


def _suppressing():
    for centred, operands in itertools.product((0, 1), ("", ", n", ", n, o", ", n, o, t")):
        boxes = [np.abs(normal(2, 40, 4, seed=seed)) for seed in (0, 1)]
        feeds = {
            "b": [*boxes, np.round(boxes[0] * 2)],
            "s": [normal(2, 3, 40), np.round(normal(2, 3, 40))],
            "n": _lists([5], [_END], [-1], [40]),
            "o": _lists([0.3], [0.5], [0], [1], dtype=F32),
            "t": _lists([0], [-1], [9], dtype=F32),
        }
        feeds = {name: runs for name, runs in feeds.items() if name in "bs" + operands}
        yield Case(
            f"y = NonMaxSuppression<center_point_box = {centred}>(b, s{operands})", feeds, dynamic=True
        )


def _resizes():
    modes = [{}, {"nearest_mode": "ceil"}, {"mode": "linear"}, {"mode": "cubic"}]
    modes += [
        {"mode": "cubic", "exclude_outside": 1},
        *({"mode": m, "antialias": 1} for m in ("linear", "cubic")),
    ]
    for number, (mode, coordinates) in enumerate(itertools.product(modes, COORDINATES)):
        draw, attributes = random.Random(number), mode | {"coordinate_transformation_mode": coordinates}
        feeds, roi = {"x": normal(2, 3, 7, 10)}, '""'
        if "crop" in coordinates:
            feeds["r"], roi = np.array([0, 0, 0.2, -0.1, 1, 1, 0.9, 1.2], F32), "r"
            attributes["extrapolation_value"] = 3.0
        if draw.random() < 0.5:
            scales = [[1, 1, *draw.choices([0.2, 0.3, 0.5, 0.6, 1, 1.5, 2, 3], k=2)] for _ in range(6)]
            feeds["s"], operands = _lists(*scales, [1, 1, 1.05, 1.05], dtype=F32), "s"
        else:
            feeds["s"] = [ints(2, 3, draw.randint(1, 16), draw.randint(1, 16)) for _ in range(6)]
            operands = '"", s'
        yield Case(
            f"y = Resize{written(attributes)}(x, {roi}, {operands})", feeds, dynamic=number % 2, floor=4
        )
