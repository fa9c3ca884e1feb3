"""Each row pins the expression that a rule gives, and checks it against onnxruntime."""

import numpy as np
import pytest

from tests.passes.shapes.oracle import check_claims, observe, parse, random_feeds, shape_of

CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] nine = {9},
    int64[1] far = {9223372036854775807}, float half = {0.5}, uint8 point = {3}, int32 five = {5}"""
MS = "com.microsoft"

CASES = [
    ("float[n] a, float[1, 1] b", "y = Add (a, b)", "1, n"),
    ("float[n] a, float[n] b", "t = Slice (b, zero, nine) y = Add (t, a)", "n"),
    ("float[n] a", "p = Slice (a, one, far) q = Slice (a, zero, minus) y = Sub (p, q)", "max(n, 1) - 1"),
    ("float[n, 1] a, float[m] b", "s = Shape (b) y = Expand (a, s)", "n, m"),
    ("float[n, m] a", "y = Flatten <axis = 0> (a)", "1, m*n"),
    ("float[n, m] a, float[m, 3] b", 'y = Einsum <equation = "...j,jk"> (a, b)', "n, 3"),
    (
        "float[1, 2, n] a, float[4, 2, 3] w",
        "y = Conv <strides = [2], pads = [1, 1]> (a, w)",
        "1, 4, (n + 1)//2",
    ),
    (
        "float[1, 2, n] a, float[2, 4, 4] w",
        "y = ConvTranspose <strides = [2], pads = [1, 1]> (a, w)",
        "1, 4, 2*n",
    ),
    (
        "float[1, 1, n] a",
        "t = MaxPool <kernel_shape = [2], strides = [2]> (a)"
        " y = MaxPool <kernel_shape = [2], strides = [2]> (t)",
        "1, 1, max(n//4, 1)",
    ),
    ("float[n] a", "s = Constant <value_floats = [0.5]> () y = Resize (a, , s)", "n//2"),
    ("float[n] a", "s = Constant <value_floats = [1.5]> () y = Resize (a, , s)", "u0"),
    (
        "float[n] a",
        "s = Shape (a) f = Cast <to = 1> (s) h = Mul (f, half) c = Ceil (h) i = Cast <to = 7> (c)"
        " y = Resize (a, , , i)",
        "(n + 1)//2",
    ),
    ("float[n, 8] a, float[8] g", f"y, , , z = {MS}.SkipLayerNormalization (a, a, g)", "n, 8"),
    ("float[n, 8] a, float[8] g", "y = SimplifiedLayerNormalization (a, g)", "n, 8"),
    ("float[n, 8] a, float[8] b", f"y = {MS}.BiasGelu (a, b)", "n, 8"),
    ("float[m, n] a, float[m, 3] b", f"y = {MS}.FusedMatMul <transA = 1> (a, b)", "n, 3"),
    (
        "float[n, m, 8] a, float[8, 24] w, float[24] b",
        f"y = {MS}.Attention <num_heads = 2> (a, w, b)",
        "n, m, 8",
    ),
    (
        "float[1, n, 8] q, float[1, m, 8] k, float[1, 2, n, 4] past",
        f"z, y, v = {MS}.MultiHeadAttention <num_heads = 2> (q, k, k, , , , past, past)",
        "1, 2, m + n, 4",
    ),
    (
        "float[1, 5, 32] q, float[1, 5, 16] k",
        "last = Constant <value = int32[1] {4}> ()"
        f" y, p, v = {MS}.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (q, k, k, , , last, five)",
        "1, 5, 32",
    ),
    (
        "float[n, 32] a, uint8[4, 1, 16] w, float[4] s",
        f"y = {MS}.MatMulNBits <K = 32, N = 4, bits = 4, block_size = 32> (a, w, s)",
        "n, 4",
    ),
    ("float[n, 4] a, uint8[4, 3] w", f"y = {MS}.DynamicQuantizeMatMul (a, w, half)", "n, 3"),
    ("uint8[n, 4] a, uint8[4, 3] w", f"y = {MS}.MatMulIntegerToFloat (a, w, half, half)", "n, 3"),
    ("uint8[n, 4] a, uint8[3, 4] w", f"y = {MS}.QGemm <transB = 1> (a, half, point, w, half, point)", "n, 3"),
    (
        "uint8[n, 1] a, uint8[m] b",
        f"y = {MS}.QLinearAdd (a, half, point, b, half, point, half, point)",
        "n, m",
    ),
    (
        "uint8[n] a, uint8[m] b",
        f"y = {MS}.QLinearConcat <axis = 0> (half, point, a, half, point, b, half, point)",
        "m + n",
    ),
    (
        "uint8[n, m, m, 3] a",
        f"y = {MS}.QLinearGlobalAveragePool <channels_last = 1> (a, half, point, half, point)",
        "n, 1, 1, 3",
    ),
    (
        "int32[n, m] ids, float[9, 8] table, float[8] g",
        f"y, lengths = {MS}.EmbedLayerNormalization (ids, , table, table, , g, g)",
        "n, m, 8",
    ),
    (
        "uint8[4, 16] table, int64[n] ids, float[4, 1] s",
        f"y = {MS}.GatherBlockQuantized <block_size = 32> (table, ids, s)",
        "n, 32",
    ),
    ("float[n, 3, 3] a", "y = Det (a)", "n"),  # left to ONNX's inference
]


def model_of(inputs, nodes):
    return parse(f"g ({inputs}) => (float[] y) <{CONSTANTS}> {{ {nodes} }}")


@pytest.mark.parametrize(("inputs", "nodes", "expected"), CASES)
def test_rule(inputs, nodes, expected):
    model = model_of(inputs, nodes)
    assert shape_of(model, "y") == expected
    runs = [random_feeds(model, {"n": n, "m": m}) for n, m in ((1, 1), (1, 4), (5, 1), (8, 3))]
    for observed in observe(model, runs):
        check_claims(model, observed)


def test_broadcasting_never_guesses():
    model = model_of(
        "float[n] a, float[m] b, float[4] c", "y = Add (a, b) again = Mul (b, y) four = Add (a, c)"
    )
    assert shape_of(model, "y") == shape_of(model, "again") == "max(m, n)*min(m, n, 1)"
    assert (shape_of(model, "four"), shape_of(model, "a")) == ("4", "n")
    model = model_of("float[n] a, float[m] b", "y = Add (a, b)")
    runs = [random_feeds(model, {"n": n, "m": m}) for n, m in ((1, 4), (4, 1), (0, 1), (3, 3))]
    for observed in observe(model, runs):
        check_claims(model, observed)


def test_a_squeeze_with_no_axes_has_no_rank_while_a_dim_may_be_one():
    assert "n may be 1" in shape_of(model_of("float[n, 1] a", "y = Squeeze (a)"), "y").reason


def test_a_computed_reshape_entry_may_be_zero_and_copy_a_dim():
    model = model_of(
        "float[n, 6] a, float[m] b",
        "s = Shape (b) less = Sub (s, one) t = Concat <axis = 0> (less, minus) y = Reshape (a, t)",
    )
    [observed] = observe(model, [random_feeds(model, {"n": 2, "m": 1})])
    assert np.shape(observed["y"]) == (2, 6)
    check_claims(model, observed)
