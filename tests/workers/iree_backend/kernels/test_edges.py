"""The sizes and values at which a kernel's algorithm parts from the plain one. IREE's own code gets them too."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.workers.iree_backend.kernels.cases import FAMILIES, Cases
from tests.workers.iree_backend.kernels.compiled import expected_of, lowered
from workers.check.compare import difference

LOWEST = np.finfo(np.float32).min
WEIGHED_BY_ZERO = ("resize", "sliding")
"""onnxruntime also multiplies neighbours by 0, on which these results do not depend."""
both_ways = pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "iree"])


def answers(code, cases, feeds):
    expected = expected_of(cases.model(), feeds)
    return code.call(feeds, {name: array.dtype for name, array in expected.items()}), expected


def assert_agree(cases, *other_feeds, **how):
    code = lowered(cases.model(), **how)
    for feeds in (cases.feeds, *other_feeds):
        actual, expected = answers(code, cases, feeds)
        for name, label in zip(cases.outputs, cases.labels, strict=True):
            found = difference(actual[name], expected[name])
            assert found is None, f"{label}, at {[array.shape for array in feeds.values()]}: {found}"
    return code


WINDOWS = {
    "plain": {"kernel_shape": [4]},
    "padded": {"kernel_shape": [6], "pads": [1, 1]},
    "ceil": {"kernel_shape": [4], "ceil_mode": 1},
    "dilated": {"kernel_shape": [3], "dilations": [3], "pads": [1, 2]},
}
"""In strides of 3, each gives one result for an input of 2 or 3, and none for an input of 1."""


def pools(c, x, window):
    x, settings = c.op("Conv", x, c.array((5, 3, 1))), {"strides": [3], **WINDOWS[window]}
    c.output(c.op("MaxPool", x, **settings))
    if window != "dilated":
        c.output(*(c.op("AveragePool", x, count_include_pad=n, **settings) for n in (0, 1)))
        c.output(c.op("LpPool", x, **settings))


@both_ways
@pytest.mark.parametrize("opset", [pytest.param(18, marks=pytest.mark.slow), 21])
@pytest.mark.parametrize("window", WINDOWS)
def test_a_dynamic_input_that_is_shorter_than_the_window(window, opset, kernels):
    c = Cases(0, opset)
    pools(c, x := c.input((2, 3, 9), dynamic={2: "length"}), window)
    assert_agree(c, *({x: c.array((2, 3, length))} for length in (1, 2, 3, 4, 5)), kernels=kernels)


@both_ways
@pytest.mark.parametrize("opset", [18, 21])
def test_a_static_input_that_is_shorter_than_the_window(opset, kernels):
    c = Cases(0, opset)
    for window in WINDOWS:
        pools(c, c.input((2, 3, 2)), window)
    assert_agree(c, kernels=kernels)


@both_ways
def test_a_quantised_average_counts_its_whole_window(kernels):
    c = Cases(0)
    x, scale = c.input((1, 3, 9), np.uint8, {2: "length"}), (c.weight(1, np.float32), c.weight(0, np.uint8))
    y = c.op("QLinearConv", x, *scale, c.weight(np.eye(3)[..., None], np.uint8), *scale, *scale)
    settings = {"domain": "com.microsoft", "kernel_shape": [5], "strides": [3], "count_include_pad": 1}
    c.output(*(c.op("QLinearAveragePool", y, *scale, *scale, ceil_mode=n, **settings) for n in (0, 1)))
    assert_agree(c, {x: c.array((1, 3, 3), np.uint8)}, kernels=kernels)


@both_ways
def test_a_window_far_larger_than_a_static_image_takes_no_memory_of_its_own(kernels):
    c, settings = Cases(0), {"kernel_shape": [10**6] * 2, "strides": [10**6] * 2, "ceil_mode": 1}
    x = c.op("Conv", c.input((2, 3, 7, 7)), c.array((5, 3, 1, 1)))
    c.output(c.op("MaxPool", x, **settings), c.op("AveragePool", x, count_include_pad=1, **settings))
    actual = lowered(c.model(), kernels=kernels).call(c.feeds, dict.fromkeys(c.outputs, np.dtype("f4")))
    largest, mean = map(actual.get, c.outputs)
    c.outputs = [x]
    (image,) = expected_of(c.model(), c.feeds).values()
    np.testing.assert_allclose(largest, image.max((2, 3), keepdims=True), atol=1e-5)
    np.testing.assert_allclose(mean, image.mean((2, 3), keepdims=True), atol=1e-5)


@both_ways
def test_convolutions_whose_pads_make_room_for_their_windows(kernels):
    c = Cases(0)
    x = c.input((1, 32, 7, 7), dynamic={2: "height", 3: "width"})
    c.output(c.op("Conv", x, c.array((32, 32, 3, 3)) / 9, pads=[1] * 4))
    c.output(c.op("Conv", x, c.array((32, 1, 7, 7)), group=32, pads=[3] * 4, strides=[2, 2]))
    c.output(c.op("Conv", x, c.array((3, 32, 3, 3)) / 9, pads=[4] * 4, dilations=[4, 4]))
    c.output(c.op("ConvTranspose", x, c.array((32, 3, 3, 3)) / 9, pads=[1] * 4, strides=[2, 2]))
    assert_agree(c, *({x: c.array((1, 32, *sizes))} for sizes in ((1, 1), (1, 3), (2, 1))), kernels=kernels)


@both_ways
@pytest.mark.parametrize("width", [37, 768])
def test_a_constant_row_has_a_norm_of_zero(kernels, width):
    c, levels = Cases(0), np.float32([114.1, -0.3, 7e-5, 12345.678, 3e20, LOWEST])
    x = c.input((6, 1, width), values=np.repeat(levels, width).reshape(6, 1, width))
    for row in (x, c.op("Mul", c.op("MatMul", x, np.eye(width, dtype=np.float32)), 0.7)):
        c.output(c.op("LayerNormalization", row, np.ones(width, np.float32), epsilon=1e-12))
        c.output(c.op("InstanceNormalization", row, np.ones(1, np.float32), np.zeros(1, np.float32)))
        c.output(c.op("Sub", row, c.op("ReduceMean", row, [-1])))
    # Each pass of the norm multiplies again, and must round the product alike.
    row = c.op("DequantizeLinear", c.input((2, width), np.uint8, values=np.full((2, width), 201)), 1.1)
    c.output(c.op("LayerNormalization", row, np.ones(width, np.float32), epsilon=1e-12))
    actual = lowered(c.model(), kernels=kernels).call(c.feeds, dict.fromkeys(c.outputs, np.dtype("f4")))
    for name, label in zip(c.outputs, c.labels, strict=True):
        np.testing.assert_array_equal(actual[name], 0, label)


@both_ways
def test_a_softmax_of_scaled_scores_near_the_lowest_float(kernels):
    c = Cases(0)
    x = c.input((2, 1), values=[[LOWEST], [-1e12]])
    c.output(c.op("Softmax", c.op("Mul", c.op("MatMul", x, np.ones((1, 21), np.float32)), 0.3)))
    assert_agree(c, kernels=kernels)


@both_ways
def test_a_max_pool_gives_nan_for_each_window_that_holds_one(kernels):
    c = Cases(0)
    x = c.array((9, 1, 3, 3))
    x.reshape(9, 9)[range(9), range(9)] = np.nan
    image = c.op("Conv", c.input(x.shape, values=x), c.array((19, 1, 1, 1)))
    c.output(c.op("MaxPool", image, kernel_shape=[2, 2], pads=[1] * 4))
    (actual,) = answers(lowered(c.model(), kernels=kernels), c, c.feeds)[0].values()
    holds = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.isnan(x), [(0, 0)] * 2 + [(1, 1)] * 2), (2, 2), (2, 3)
    )
    np.testing.assert_array_equal(np.isnan(actual), np.broadcast_to(holds.any((-1, -2)), actual.shape))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("dynamic_quantisation", "transposed") else pytest.mark.slow)
        for name in FAMILIES
        if name != "integers"
    ],
)
def test_a_nan_in_an_input_shows_wherever_it_does_in_onnxruntime(family):
    c = Cases(8)
    for _ in range(3):
        FAMILIES[family](c)
    code = lowered(c.model())
    for share in (0.002, 1):
        feeds = {name: array.copy() for name, array in c.feeds.items()}
        for array in (array for array in feeds.values() if array.dtype.kind == "f"):
            array.flat[c.random.permutation(array.size)[: int(array.size * share) + 1]] = np.nan
        actual, expected = answers(code, c, feeds)
        if family in WEIGHED_BY_ZERO:
            filled = ({name: np.nan_to_num(each, nan=n) for name, each in feeds.items()} for n in (-3, 3))
            low, high = (expected_of(c.model(), each) for each in filled)
        for name, label in zip(c.outputs, c.labels, strict=True):
            is_reached = np.isnan(expected[name])
            if family in WEIGHED_BY_ZERO:
                is_reached &= low[name] != high[name]
            assert np.isnan(actual[name])[is_reached].all(), label


@both_ways
def test_a_transposed_convolution_keeps_an_infinity_within_its_reach(kernels):
    c = Cases(0)
    x = c.array((1, 2, 6, 6))
    x[0, 0, 1, 1], x[0, 1, 4, 4] = np.inf, np.nan
    x = c.input(x.shape, values=x)
    for filters, strides in (((3, 3), [2, 2]), ((1, 5), [2, 3])):
        c.output(c.op("ConvTranspose", x, c.array((2, 3, *filters)), strides=strides))
    assert_agree(c, kernels=kernels)


@pytest.mark.parametrize("scheme", ["winograd-4x4", "winograd-6x6"])
def test_winograd_has_the_range_of_a_plain_convolution(scheme):
    c = Cases(0)
    x = c.input((2, 33, 9, 11))
    weights = np.abs(c.array((35, 33, 3, 3))) * np.sign(c.array((35, 1, 1, 1))) / 400  # No sum cancels.
    c.output(c.op("Conv", x, weights, pads=[1] * 4))
    masked, infinite = c.feeds[x].copy(), c.feeds[x].copy()
    masked[1, :, :, 6:] = LOWEST
    infinite[0, 3, 4, 5], infinite[1, 0, 0, 0], infinite[1, 9, 8, 7] = np.inf, -np.inf, np.nan
    choices = dict.fromkeys(lowered(c.model()).lowered.kernels.tunable, scheme)
    assert "winograd" in assert_agree(c, {x: masked}, {x: infinite}, choices=choices).families


@both_ways
def test_float16_values_between_ops_may_pass_its_range(kernels):
    c = Cases(0)

    def half(*shape, scale=1):
        return c.weight(c.array(shape) * scale, np.float16)

    x = c.input((2, 300, 16), np.float16)
    a = c.op("MatMul", x, half(16, 16, scale=200))
    c.output(c.op("Div", a, c.op("Sqrt", c.op("ReduceMean", c.op("Mul", a, a), [-1]))))
    mask = c.op("Cast", c.input((2, 300, 1), np.bool_), to=TensorProto.FLOAT16)
    total = c.op("ReduceSum", c.op("Mul", c.op("Abs", a), mask), [1])
    c.output(c.op("Div", total, c.op("ReduceSum", mask, [1])))
    residual = c.op("Add", c.op("MatMul", a, half(16, 16, scale=200)), a)
    c.output(c.op("MatMul", c.op("LayerNormalization", residual, half(16)), half(16, 3)))
    tiny = c.op("Mul", c.op("MatMul", x, half(16, 16, scale=1e-3)), half(16, scale=1e-4))
    c.output(c.op("MatMul", tiny, half(16, 16, scale=1e4)))
    assert all(np.isfinite(each).all() for each in expected_of(c.model(), c.feeds).values())
    assert_agree(c, kernels=kernels)


@both_ways
def test_float16_inputs_and_results_at_its_ends(kernels):
    c, sizes = Cases(0), np.float16([0, 6e-8, 6.1e-5, 2049, 32752, 32768, 65504, np.inf])
    x = c.input((17, 1), np.float16, values=np.array([*sizes, *-sizes, np.nan])[:, None])
    y = c.op("MatMul", x, c.weight([[1, 2, 0.5, 1.001, -1]], np.float16))
    c.output(y, c.op("Clip", y), c.op("IsInf", y))
    actual, expected = answers(lowered(c.model(), kernels=kernels), c, c.feeds)
    for name in c.outputs:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)
