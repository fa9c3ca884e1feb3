"""What becomes a kernel, and what is fused. Nothing here is compiled."""

import numpy as np
import pytest

from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import lowered
from tests.workers.iree_backend.kernels.image_cases import standardised_weights


def selected(cases):
    return lowered(cases.model(), "x86-64-v3")


def linear(c, x, depth, columns):
    return c.op("Add", c.op("MatMul", x, c.array((depth, columns))), c.array(columns))


def layer(c, x, mask, scales_both):
    """As torch's exporters write it: the older scales the scores, and the newer both operands."""

    def heads(order):
        return c.op("Transpose", c.op("Reshape", linear(c, x, 32, 32), [0, 0, 4, 8]), perm=order)

    q, k, v = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    if scales_both:
        weights = c.op("Softmax", c.op("Add", c.op("MatMul", c.op("Mul", q, 0.6), c.op("Mul", k, 0.6)), mask))
        weights = c.op("Where", c.op("IsNaN", weights), 0.0, weights)
    else:
        weights = c.op("Softmax", c.op("Add", c.op("Div", c.op("MatMul", q, k), 2.8), mask))
    y = c.op("Reshape", c.op("Transpose", c.op("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, 32])
    y = c.op("LayerNormalization", c.op("Add", linear(c, y, 32, 32), x), c.array(32), c.array(32))
    return c.op("Add", linear(c, c.op("Gelu", linear(c, y, 32, 64)), 64, 32), y)


@pytest.mark.parametrize("scales_both", [False, True])
@pytest.mark.parametrize("dynamic", [{}, {0: "batch", 1: "tokens"}])
def test_a_transformer_layer_is_eight_kernels(scales_both, dynamic):
    c = Cases(0)
    mask = c.input((2, 1, 1, 9), dynamic={axis * 3: name for axis, name in dynamic.items()})
    c.output(layer(c, c.input((2, 9, 32), dynamic=dynamic), mask, scales_both))
    code = selected(c)
    assert code.families == [*["product"] * 3, "attention", "product", "rows", "product", "product"]
    assert code.left_to_iree <= {"Identity"}


def test_a_chain_of_convolutions_changes_its_layout_only_at_its_ends():
    c = Cases(0)
    x = c.op("Relu", c.op("Conv", c.input((1, 8, 9, 9)), c.array((16, 8, 1, 1))))
    y = c.op("Conv", x, c.array((16, 1, 3, 3)), group=16, pads=[1] * 4)
    y = c.op("Relu", c.op("Add", c.op("Conv", y, c.array((16, 16, 1, 1))), x))
    c.output(c.op("MaxPool", y, kernel_shape=[2, 2]))
    code = selected(c)
    assert code.families == ["product", "window", "window"]
    assert code.left_to_iree <= {"Identity", "Transpose"}


@pytest.mark.parametrize("is_output", [False, True])
def test_a_window_takes_in_the_product_that_only_it_reads(is_output):
    c = Cases(0)
    x = c.op("Relu", c.op("Conv", c.input((1, 3, 20, 20)), c.array((16, 3, 3, 3)), pads=[1] * 4))
    c.output(c.op("Conv", x, c.array((16, 4, 3, 3)), group=4), *[x] * is_output)
    assert selected(c).families == ["border", *["product"] * is_output, "window"]


def test_weights_are_standardised_at_load():
    c = Cases(0)
    for _ in range(4):
        standardised_weights(c)
    code = selected(c)
    assert set(code.families) <= {"product", "border"} and code.left_to_iree <= {"Identity", "Transpose"}


def test_weights_are_packed_alike_for_any_length():
    def packing(length):
        c = Cases(0)
        c.output(linear(c, c.input((1, length, 40)), 40, 72))
        return selected(c).mlir.partition("util.initializer")[2].partition("util.return")[0]

    assert "@pack_" in packing(1)
    assert packing(1) == packing(500)


def test_a_quantised_chain_stays_in_integers():
    c = Cases(0)

    def restored(stored):
        return c.op("DequantizeLinear", stored, 0.1, c.weight(3, np.int8))

    y = c.input((1, 8, 5, 5), np.int8)
    for _ in range(2):
        y = c.op("Conv", restored(y), restored(c.weight(c.array((8, 8, 1, 1), np.int8))))
        y = c.op("QuantizeLinear", y, 0.2, c.weight(1, np.int8))
    c.output(y)
    code = selected(c)
    assert code.families == ["rows", "product", "product"]
    assert "pmadd.wd" in code.mlir and "math.fma" not in code.mlir


def test_attention_whose_weights_are_an_output_is_left_in_parts():
    c = Cases(0)
    q, k, v = (c.input((2, 8, 8)) for _ in range(3))
    weights = c.op("Softmax", c.op("MatMul", q, k))
    c.output(c.op("MatMul", weights, v), weights)
    assert "attention" not in selected(c).families


def test_a_dim_that_may_broadcast_is_not_fused():
    c = Cases(0)
    y = linear(c, c.input((3, 8), dynamic={0: "a"}), 8, 8)
    c.output(c.op("Add", y, c.input((3, 8), dynamic={0: "b"})))
    code = selected(c)
    assert code.families == ["product"] and "Add" in code.left_to_iree
