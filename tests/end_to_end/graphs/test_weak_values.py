"""Whole builds of graphs that IREE alone gets wrong. tests/sweep covers each kind in breadth."""

import numpy as np
import pytest

import farm
from tests.harness.building import parse


def floats(*numbers):
    return np.array(numbers, np.float32)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def compiled(lab, text):
    built = lab.build(text)
    assert built.fallback_ops == []
    return built


def test_a_convolution_quantised_per_channel_with_a_bias(lab):
    weights = ", ".join(map(str, np.random.default_rng(0).integers(-60, 60, 108)))
    built = compiled(
        lab,
        f"""g (uint8[1,3,6,6] x) => (uint8[1,4,4,4] y)
        <float xs = {{0.02}}, uint8 xz = {{120}}, int8[4,3,3,3] w = {{{weights}}}, float ys = {{0.05}},
         uint8 yz = {{128}}, int32[4] b = {{9000, -7000, 300, -40}}, float[4] ws = {{0.004, 0.006, 0.003, 0.005}},
         int8[4] wz = {{0, 0, 0, 0}}>
        {{ y = QLinearConv<kernel_shape = [3, 3]>(x, xs, xz, w, ws, wz, ys, yz, b) }}""",
    )
    x = counting(1, 3, 6, 6, dtype=np.uint8)
    built.assert_agrees({"x": x})
    assert 0 < built.run(x=x)[0].min() < built.run(x=x)[0].max() < 255


def test_a_padded_pool_of_any_size_in_a_rare_branch(lab):
    built = compiled(
        lab,
        """g (float[1,1,H,W] x, int64 rate) => (float[1,1,A,B] y) <int64 k = {16000}> {
          hit = Equal(rate, k)
          y = If<then_branch = wide () => (float[1,1,A,B] a) {
                   a = MaxPool<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(x) },
                 else_branch = narrow () => (float[1,1,A,B] b) {
                   b = MaxPool<strides = [2, 2], kernel_shape = [1, 1]>(x) }>(hit) }""",
    )
    assert built.run(x=counting(1, 1, 8, 8), rate=np.array(16000))[0].flat[:4].tolist() == [18, 20, 22, 23]
    built.assert_agrees(*({"x": counting(1, 1, 7, 22), "rate": np.array(rate)} for rate in (8000, 16000)))


def test_large_integers_angles_and_remainders(lab):
    built = compiled(
        lab,
        """g (int64[2] a, int32[2] b, float[4] x) => (int64[2] c, int32[2] d, float[4] s, float[4] k, float[4] m)
        <float turn = {6.2831855}>
        { c = Neg(a)  d = Neg(b)  s = Sin(x)  k = Cos(x)  m = Mod<fmod = 1>(x, turn) }""",
    )
    a, b = np.array([1700000000123, 2**53 + 1]), np.array([16777217, -5], np.int32)
    built.assert_agrees({"a": a, "b": b, "x": floats(1e5, 1e7, 1e9, 1.7e9)}, tolerance=1e-6)


def test_a_value_compared_with_itself_shows_its_nan(lab):
    built = compiled(
        lab,
        """g (float[4,4] s, bool[4,4] keep) => (float[4,4] y) <float z = {0}, float ninf = {-inf}>
        { t = Where(keep, s, ninf)  p = Softmax(t)  e = Equal(p, p)  bad = Not(e)  y = Where(bad, z, p) }""",
    )
    feeds = {"s": counting(4, 4), "keep": counting(4, 4) // 4 != 1}
    built.assert_agrees(feeds)
    assert not built.run(**feeds)[0][1].any()


def test_the_mean_of_a_large_image(lab):
    built = compiled(
        lab, "g (float[1,2,1080,1920] x) => (float[1,2,1,1] m) <int64[2] a = {2, 3}> { m = ReduceMean(x, a) }"
    )
    assert built.run(x=np.full((1, 2, 1080, 1920), 114, np.float32))[0].ravel().tolist() == [114, 114]


def test_a_resize_breaks_ties_as_onnxruntime_does(lab):
    built = compiled(
        lab,
        """g (float[1,1,2,W] x, float[1,1,2,T] like) => (float[1,1,2,T] b, float[1,1,2,T] d) {
          s = Shape(like)
          b = Resize<nearest_mode = "round_prefer_ceil">(x, "", "", s)
          d = Resize(x, "", "", s) }""",
    )
    widths = [(old, new) for old in (14, 20, 26) for new in range(1, 30)]
    built.assert_agrees(
        *({"x": counting(1, 1, 2, old), "like": counting(1, 1, 2, new)} for old, new in widths)
    )


def test_a_subnormal_guard_against_division_by_zero(lab):
    built = compiled(
        lab,
        """g (float[2,4] x) => (float[2,4] y, float[2,4] l) <int64[1] ax = {1}, float a = {1e-20}> {
          eps = Mul(a, a)  p = Abs(x)  s = ReduceSum(p, ax)  d = Add(s, eps)
          y = Div(p, d)  e = Add(y, eps)  l = Log(e) }""",
    )
    y, logarithm = built.run(x=np.zeros((2, 4), np.float32))
    assert not y.any()
    np.testing.assert_allclose(logarithm, -92.1034, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("float", np.float32), ("double", float)]
)
def test_a_clip_with_one_bound_ends_at_the_largest_finite_number(lab, name, dtype):
    built = compiled(
        lab,
        f'g ({name}[2] x, {name} a) => ({name}[2] y, {name}[2] z) {{ y = Clip(x, a)  z = Clip(x, "", a) }}',
    )
    y, z = built.run(x=np.array([np.inf, -np.inf], dtype), a=np.array(3, dtype))
    assert (y.tolist(), z.tolist()) == ([np.finfo(dtype).max, 3], [3, np.finfo(dtype).min])


def test_an_integer_division_by_zero_does_not_end_the_process(lab):
    built = compiled(
        lab, "g (int32[3] a, int32[3] b) => (int32[3] q, int32[3] r) { q = Div(a, b)  r = Mod(a, b) }"
    )
    a = np.array([-7, 5, -(2**31)], np.int32)
    with pytest.raises(farm.InputError, match="divide an integer by 0"):
        built.run(a=a, b=np.array([2, 0, -1], np.int32))
    q, r = built.run(a=a, b=np.array([2, 3, -1], np.int32))
    assert (q.tolist(), r.tolist()) == ([-3, 1, -(2**31)], [1, 2, 0])


@pytest.mark.parametrize("op", ["Concat<axis = 0>", "Sum"])
def test_a_node_with_thousands_of_inputs_is_not_tried(lab, op):
    built = lab.build(parse(f"g (float[2] x, float[2] z) => (y) {{ y = {op}({', '.join('xz' * 2500)}) }}"))
    (fallback,) = built.variant.fallbacks
    assert "too slow to compile" in fallback.reason
    built.assert_agrees({"x": floats(1, 2), "z": floats(3, 4)})
