"""The analysis claims only what is so in the tensor's own type, and as onnxruntime reads the op."""

import numpy as np
import pytest

from passes.folding import fold_shapes
from passes.shapes import ShapeAnalysis, Unknown
from tests.passes.shapes.oracle import check_claims, check_folding, named, observe, parse, shape_of

FLOAT, INT32, INT64, DOUBLE = 1, 6, 7, 11
NAMES = {FLOAT: "float", INT32: "int32", INT64: "int64", DOUBLE: "double"}
ROUNDING_LENGTHS = (0, 1, 10, 90, 170, 46_341, 2_396_747, 5_592_407, 2**24 + 1, 2**24 + 3, 2**31 - 1)


def sized(length):
    """An input that has the length but takes no memory."""
    return {"x": np.zeros((length, 0), np.float32)}


def computing(dtype, steps, number, use="y = Identity(k)"):
    return parse(f"""g (float[n, 0] x) => (y) <{NAMES[dtype]}[1] c = {{{number}}}, int64[1] zero = {{0}}> {{
        s = Shape <end = 1> (x)  v = Cast <to = {dtype}> (s)  {steps}  k = Cast <to = 7> (w)  {use} }}""")


def assert_exact(model, lengths):
    runs = list(map(sized, lengths))
    before = list(observe(model, runs))
    for observed in before:
        check_claims(model, observed)
    fold_shapes(model)
    for old, new in zip(before, observe(model, runs), strict=True):
        np.testing.assert_array_equal(new["y"], old["y"], strict=True)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
@pytest.mark.parametrize("number", [0.7, 0.1, 1 / 3, 0.75, 0.5, 1, 3, 147 / 160])
@pytest.mark.parametrize(
    "steps", ["w = Mul(v, c)", "q = Div(v, c) w = Ceil(q)", "q = Mul(v, c) w = Add(q, c)", "w = Sub(c, v)"]
)
def test_a_size_that_passes_through_floats_is_rounded_as_they_round(dtype, number, steps):
    assert_exact(computing(dtype, steps, number), ROUNDING_LENGTHS)


@pytest.mark.parametrize(
    ("dtype", "steps", "number"),
    [
        (INT32, "w = Mul(v, v)", 0),
        (INT32, "w = Add(v, c)", 1),
        (INT32, "q = Mul(v, c) w = Div(q, c)", 100_000),
        (INT64, "q = Mul(v, c) w = Div(q, c)", 2**40),
        (INT64, "q = Add(v, c) w = Max(q, v)", 2**63 - 1),
        (INT64, "q = Mul(v, v) r = Mul(q, v) w = Sign(r)", 0),
        (INT64, "w = Mod <fmod = 1> (c, c) ", 2**53 + 1),
        (INT64, "q = Sub(c, v) w = Div(q, c)", 7),
        (INT64, "q = Sub(c, v) w = Mod <fmod = 1> (q, c)", -7),
        (INT64, "q = Sub(c, v) w = Mod(q, c)", -7),
        (INT64, "q = Concat <axis = 0> (c, c) w = ReduceSum(q)", 2**53 + 1),
        (INT64, "q = Cast <to = 3> (v) w = Abs(q)", 0),
    ],
)
def test_integers_wrap_and_divide_as_in_onnxruntime(dtype, steps, number):
    assert_exact(computing(dtype, steps, number), ROUNDING_LENGTHS)


def test_a_size_that_a_compiler_needs_is_followed_up_to_a_stated_limit():
    use = "t = Concat <axis = 0> (k, zero) y = Reshape(x, t)"
    model = computing(FLOAT, "q = Div(v, c) w = Ceil(q)", 3, use)
    analysis = ShapeAnalysis(model)
    assert [str(each) for each in analysis.value(named(model, "k"))] == ["(n + 2)//3"]
    assert {(str(size), largest) for size, largest in analysis.limits} == {("n", 2**24)}
    for observed in observe(model, map(sized, (1, 2, 90, 2**24 - 2, 2**24))):
        check_claims(model, observed, analysis)
    rounding = computing(FLOAT, "w = Mul(v, c)", 0.7, use)
    assert isinstance(ShapeAnalysis(rounding).value(named(rounding, "k")), Unknown)


@pytest.mark.parametrize(
    ("split", "keepdims", "expected"),
    [("int64 s = {1}", 0, "3"), ("int64 s = {1}", 1, "1, 3"), ("int64[4] s = {1, 1, 1, 1}", 0, "1, 3")],
)
def test_split_to_sequence_keeps_its_axis_only_where_onnxruntime_does(split, keepdims, expected):
    model = parse(f"""g (float[4, 3] x) => (int64[?] y) <{split}, int64 first = {{0}}> {{
        parts = SplitToSequence <axis = 0, keepdims = {keepdims}> (x, s)
        q = SequenceAt(parts, first)  y = Shape(q) }}""")
    assert shape_of(model, "q") == expected
    check_folding(model, [{"x": np.zeros((4, 3), np.float32)}])


def test_the_dims_that_a_sequence_declares_are_not_taken_for_granted():
    model = parse("""g (seq(float[n, 3]) parts, float[n] x) => (int64[?] y, float[n] z) <int64 last = {-1}> {
        q = SequenceAt(parts, last)  y = Shape(q)  z = Neg(x) }""")
    check_folding(model, [{"parts": [np.zeros((5, 4), np.float32)], "x": np.zeros(2, np.float32)}])


@pytest.mark.parametrize("declared", ["float[?]", "float[3]", "float[]"])
def test_a_loop_that_never_runs_stacks_the_dims_that_onnxruntime_gives_it(declared):
    model = parse(f"""g (int64 trips, float[n] x, float[3] w) => (int64[?] y, int64[?] z) <bool go = {{1}}> {{
        xs, ws = Loop(trips, go) <body = b (int64 i, bool c) => (bool d, float[?] p, {declared} q) {{
            d = Identity(c)  p = Neg(x)  q = Neg(w) }}>
        y = Shape(xs)  z = Shape(ws) }}""")
    feeds = {"x": np.ones(2, np.float32), "w": np.ones(3, np.float32)}
    check_folding(model, [{"trips": np.array(trips), **feeds} for trips in (0, 2)])


@pytest.mark.parametrize("dims", ["3", "2, 3"])
@pytest.mark.parametrize(
    "node",
    [
        "r = ai.onnx.ml.ArrayFeatureExtractor(x, pick)",
        "r = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0, 3.0], intercepts = [0.0]> (x)",
        "l, r = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 2.0, 3.0], intercepts = [0.0],"
        " classlabels_ints = [0, 1]> (x)",
    ],
)
def test_classical_models_have_the_shapes_that_onnxruntime_gives_them(node, dims):
    model = parse(f"g (float[{dims}] x) => (int64[?] y) <int64[2] pick = {{0, 1}}> {{ {node} y = Shape(r) }}")
    model.opset_imports["ai.onnx.ml"] = 1
    check_folding(model, [{"x": np.ones(model.graph.inputs[0].shape.numpy(), np.float32)}])
