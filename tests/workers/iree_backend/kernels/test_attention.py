"""ONNX's `Attention` op gets the attention kernel, with no tensor that grows with the square of the length."""

import re

import numpy as np
import pytest

from tests.workers.iree_backend.kernels.cases import Cases, standard_attention
from tests.workers.iree_backend.kernels.compiled import lowered
from tests.workers.iree_backend.kernels.test_edges import answers, assert_agree


@pytest.mark.parametrize(
    ("opset", "count"), [(23, 3), *(pytest.param(opset, 12, marks=pytest.mark.slow) for opset in (24, 25))]
)
def test_it_agrees_with_onnxruntime(opset, count):
    c = Cases(opset, opset)
    for _ in range(count):
        standard_attention(c)
    assert assert_agree(c).families.count("attention") == count


def test_with_a_cache_or_with_lengths():
    c = Cases(0, 24)
    new, past = (lambda: c.input((2, 2, 5, 16))), (lambda: c.input((2, 2, 9, 16), dynamic={2: "past"}))
    c.output(*c.op("Attention", new(), new(), new(), "", past(), past(), results=3, is_causal=1))
    lengths = c.input([2], np.int64, values=[9, 3])
    c.output(c.op("Attention", new(), past(), past(), "", "", "", lengths, is_causal=1))
    assert assert_agree(c).families.count("attention") == 2


def test_the_zeros_of_a_masked_row_hide_no_nan():
    c = Cases(0, 23)
    q, k, v = (c.input((1, 1, 4, 16)) for _ in range(3))
    c.output(c.op("Attention", q, k, v, c.input((4, 4), np.bool_, values=np.tri(4, k=-1))))
    c.feeds[q][0, 0, 2, 0] = np.nan
    (y,) = answers(lowered(c.model()), c, c.feeds)[0].values()
    assert not y[0, 0, 0].any()
    assert np.isnan(y[0, 0]).all(-1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("Attention", {}),
        ("Attention", {"is_causal": 1, "left_window_size": 100}),
        ("MultiHeadAttention", {"domain": "com.microsoft", "num_heads": 2, "unidirectional": 1}),
    ],
)
def test_no_tensor_has_an_element_for_each_query_and_key(op, settings):
    c = Cases(0, 25)
    heads = {"q_num_heads": 2, "kv_num_heads": 2} if op == "Attention" else {}
    c.output(c.op(op, *(c.input((1, 8192, 32)) for _ in range(3)), **heads, **settings))
    code = lowered(c.model(), "x86-64-v3")
    assert code.families == ["attention"]
    assert not re.search(r"8192[,x]8192|67108864", code.mlir)
