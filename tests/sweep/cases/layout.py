"""Ops that move, pick or make elements without computing with them."""

import itertools

import numpy as np
import onnx

from tests.sweep.case import Case
from tests.sweep.values import (
    BOOL,
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    TYPES,
    U8,
    ints,
    landmarks,
    normal,
    scattered,
)

_END = np.iinfo(np.int64).max
_SOME_TYPES = (F32, F64, I64, U8, BOOL)


def cases():
    for family in (_moving, _slices, _picking, _scattering, _making, _control_flow, _many):
        for case in family():
            case.exact = not case.floor
            yield case


def _moving():
    for dtype in TYPES:
        nodes = "t = Transpose<perm = [2, 0, 1]>(x)  y = Concat<axis = -2>(t, t)"
        yield Case(nodes, {"x": scattered(2, 3, 4, dtype=dtype)})
    for dynamic in (False, True):
        x = {"x": scattered(2, 8, 4, 6)}
        for nodes, constant in (
            *(
                ("y = Reshape(x, c)", ints(0, -1, 3)),
                ("y = Reshape(x, c)", ints(-1, 2)),
                ("y = Tile(x, c)", ints(2, 1, 1, 3)),
            ),
            *(("y = Unsqueeze(x, c)", ints(-1, 1)), ("y = Expand(x, c)", ints(2, 1, 1, 1, 1))),
            *(
                ("y, y1, y2 = Split<axis = 1>(x, c)", ints(3, 0, 5)),
                ("t = Unsqueeze(x, c)  y = Squeeze(t, c)", ints(-2)),
            ),
        ):
            yield Case(nodes, x, {"c": constant}, dynamic)
        for op in (
            *(
                "Flatten<axis = 0>",
                "Flatten<axis = -1>",
                "Identity",
                "Transpose",
                "SpaceToDepth<blocksize = 2>",
            ),
            *("DepthToSpace<blocksize = 2>", 'DepthToSpace<blocksize = 2, mode = "CRD">'),
        ):
            yield Case(f"y = {op}(x)", x, dynamic=dynamic)
        yield Case("y, y1, y2 = Split<axis = 1, num_outputs = 3>(x)", x, dynamic=dynamic)
        for how, lengths in (
            ("<batch_axis = 0, time_axis = 1>", ints(8, 3)),
            ("", ints(2, 1, 0, 2, 2, 1, 1, 2)),
        ):
            yield Case(f"y = ReverseSequence{how}(x, n)", x | {"n": lengths}, dynamic=dynamic)
    for op, shape in (("DepthToSpace", (1, 4, 3, 5)), ("SpaceToDepth", (1, 1, 4, 6))):
        yield Case(
            f"t = Concat<axis = 1>(x, x)  y = {op}<blocksize = 2>(t)", {"x": normal(*shape)}, dynamic=True
        )
    for op in ("Shape<start = -2>", "Shape<start = 1, end = 9>", "Size"):
        yield Case(f"y = {op}(x)", {"x": normal(2, 3, 4)}, dynamic=True)
    for dtype, upper in itertools.product(_SOME_TYPES, (0, 1)):
        feeds = {"x": scattered(2, 3, 4, dtype=dtype), "k": list(ints(0, 1, -2, 9))}
        yield Case(f"y = Trilu<upper = {upper}>(x, k)", feeds)


def _slices():
    for (start, end, step), dynamic in itertools.product(
        (
            *((1, -1, 1), (-99, _END, 2), (-1, -_END - 1, -1), (5, 0, -2), (_END, -99, -3), (4, 2, 1)),
            *((2, 4, -1), (-3, 99, 5), (99, 100, 1), (-99, -99, -1)),
        ),
        (False, True),
    ):
        constants = {"s": ints(start), "e": ints(end), "a": ints(-1), "t": ints(step)}
        x = [normal(2, length) for length in ((7, 3, 1, 8) if dynamic else (7,))]
        yield Case("y = Slice(x, s, e, a, t)", {"x": x}, constants, dynamic)
    for step in (1, 2, -1):
        bounds = {"s": [ints(n) for n in (0, -3, 5, 99, -99)], "e": [ints(n) for n in (4, _END, 1, 0, -1)]}
        yield Case("y = Slice(x, s, e, a, t)", {"x": normal(7, 2), **bounds}, {"a": ints(0), "t": ints(step)})


def _picking():
    for dtype, index in zip(_SOME_TYPES, itertools.cycle((I64, I32))):
        x, dynamic = scattered(4, 5, 3, dtype=dtype), dtype == F64
        picks = np.array([[0, -1], [-4, 3]], index)
        yield Case("y = Gather<axis = 1>(x, i)", {"x": x, "i": picks}, dynamic=dynamic)
        yield Case("y = Gather<axis = -1>(x, i)", {"x": x}, {"i": index.type(-1)}, dynamic)
        yield Case("y = GatherElements<axis = 1>(x, i)", {"x": x, "i": picks[..., None]}, dynamic=dynamic)
        yield Case("y = GatherND(x, i)", {"x": x, "i": picks.astype(I64)}, dynamic=dynamic)
        yield Case("y = GatherND<batch_dims = 1>(x, i)", {"x": x, "i": ints(0, -1, 4, -5)[:, None]})
    yield Case("y = Gather(x, i)", {"x": np.arange(2**24 + 9).astype(U8), "i": ints(2**24 + 1, -2)})
    for dtype, axis in itertools.product((F32, I64), (-1, 0)):
        indices = np.array([[0, 4, -1], [-5, 5, -6]], dtype)
        values = np.array([-3, 2**53 + 1] if dtype == I64 else [-np.inf, 0.1], dtype)
        yield Case(f"y = OneHot<axis = {axis}>(x, d, v)", {"x": indices}, {"d": dtype.type(5), "v": values})


def _scattering():
    for reduction, dtype in itertools.product(("none", "add", "mul", "max", "min"), (F32, I64, U8)):
        again = -2 if reduction == "none" else -1  # ONNX forbids a repeated index without a reduction.
        x, floor = normal(4, 5, dtype=dtype, mean=20, spread=15), int(dtype == F32)
        feeds = {"x": x, "i": ints(0, 4, again, 1, 2, 0).reshape(2, 3), "u": x[2:, :3].copy()}
        yield Case(f'y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, u)', feeds, floor=floor)
        feeds = {"x": x, "i": ints(3, 0, again)[:, None], "u": x[1:].copy()}
        yield Case(f'y = ScatterND<reduction = "{reduction}">(x, i, u)', feeds, {}, dtype == I64, floor=floor)
    feeds = {"x": normal(4, 5), "i": ints(0, -1, 2, 2).reshape(2, 2), "u": normal(2)}
    yield Case("t = ScatterND(x, i, u)  y = Add(t, x)", feeds, op="ScatterND")
    for mode in ("linear", "circular"):
        feeds = {"x": normal(2, 5, 3), "u": normal(2, 2, 3), "i": ints(1, 3 + (mode == "circular"))}
        yield Case(f'y = TensorScatter<mode = "{mode}">(x, u, i)', feeds, opset=24)


def _making():
    for dtype in TYPES:
        value = onnx.numpy_helper.from_array(landmarks(dtype)[-2:-1])
        to = value.data_type
        if dtype in (*_SOME_TYPES, I32):
            name, number = (
                onnx.TensorProto.DataType.Name(to).lower(),
                landmarks(dtype)[-1 if dtype.kind != "f" else 5],
            )
            nodes = f"s = Shape(x)  y = ConstantOfShape<value = {name}[1] {{{number.item() + 0}}}>(s)"
            yield Case(nodes, {"x": normal(2, 3)}, dynamic=True)
            yield Case(
                f"y = EyeLike<dtype = {to}, k = {to % 3 - 1}>(x)", {"x": normal(3, 4)}, dynamic=dtype == F32
            )
    for dtype, start, limit, step in (
        *(
            (I64, 2**53 + 1, 2**53 + 900, 7),
            (I64, 900, -3, -4),
            (I32, 2**24 + 1, 2**24 + 200, 1),
            (I16, -300, 5, 3),
        ),
        *((F32, 0.1, 30, 0.3), (F64, 0.1, 30, 0.3), (F32, 5, -40, -0.25), (F16, 0, 90, 0.5), (I64, 5, 1, 1)),
    ):
        operands = {name: dtype.type(each) for name, each in zip("abc", (start, limit, step), strict=True)}
        floor = 30 * (dtype.kind == "f")
        yield Case("y = Range(a, b, c)", operands, floor=floor)
        yield Case(
            "r = Range(a, b, c)  y = Add(r, x)", {"x": np.zeros(1, dtype)}, operands, floor=floor, op="Range"
        )
    nodes = "n = Size(x)  y = Range(a, n, c)"
    yield Case(
        nodes, {"x": [normal(length) for length in (9, 2, 10)]}, {"a": I64.type(3), "c": I64.type(2)}, True
    )
    for op, periodic in itertools.product(("BlackmanWindow", "HammingWindow", "HannWindow"), (0, 1)):
        yield Case(f"y = {op}<periodic = {periodic}>(n)", {"n": [I64.type(10), I64.type(401)]}, floor=1)


def _control_flow():
    x = {"x": normal(3, 4)}
    nodes = """y = If<then_branch = t () => (float[3,4] a) { a = Sin(x) },
        else_branch = e () => (float[3,4] b) { b = Neg(x) }>(c)"""
    yield Case(nodes, {"x": x["x"] * 1e7, "c": [np.True_, np.False_]}, floor=1, op="If")
    nodes = """y = Loop<body = b (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] w) {
        on = Identity(go)  f = Cast<to = 1>(i)  w = Add(v, f) }>(n, c, x)"""
    yield Case(nodes, x | {"n": list(ints(3, 0, 2)), "c": [np.True_, np.True_, np.False_]}, op="Loop")
    for dynamic in (False, True):
        counted = nodes.replace("[3,4]", "[M,N]") if dynamic else nodes
        yield Case(counted, x | {"n": list(ints(3, 0, -2))}, {"c": np.True_}, dynamic, op="Loop")
    nodes = """y = Loop<body = b (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] w) {
        on = Less(i, two)  w = Add(v, v) }>(n, c, x)"""
    yield Case(nodes, x | {"n": list(ints(9, 1))}, {"c": np.True_, "two": I64.type(2)}, op="Loop")
    for how in (
        "",
        ", scan_input_directions = [1]",
        ", scan_output_directions = [1]",
        ", scan_output_axes = [1]",
    ):
        nodes = f"""y, y1 = Scan<num_scan_inputs = 1{how},
            body = b (float[4] s, float[4] r) => (float[4] t, float[4] o) {{
            t = Add(s, r)  o = Neg(t) }}>(z, x)"""
        yield Case(nodes, x | {"z": normal(4)}, op="Scan")
        if not how:
            yield Case(nodes.replace("[4]", "[N]"), x | {"z": normal(4)}, dynamic=True, op="Scan")


def _many():
    feeds = {f"x{n}": normal(2, 1 + n % 2, seed=n) for n in range(40)}
    yield Case(f"y = Concat<axis = 1>({', '.join(feeds)})", feeds)
    yield Case(f"y = Concat<axis = 0>({', '.join(['x'] * 300)})", {"x": normal(2, 3)}, dynamic=True)
