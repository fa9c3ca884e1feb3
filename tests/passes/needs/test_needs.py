"""What the records say of single nodes."""

import onnx_ir as ir
import pytest

from passes.needs import needs_of, why_not_compiled
from passes.ops import Indices, SizeAgreement
from passes.shapes import ShapeAnalysis
from tests.harness.building import parse


def last_node(text):
    model = ir.serde.deserialize_model(parse(text, 21, com_microsoft=1))
    return model.graph[-1], ShapeAnalysis(model)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n, 4] a, float[n, 1] b) => (y) { y = Add(a, b) }",
        "g (float[5, n] a) => (y) <int64 last = {-1}> { y = Gather(a, last) }",
        "g (int64[n] a) => (y) <int64 two = {2}> { y = Div(a, two) }",
    ],
)
def test_what_the_shapes_prove_is_no_need(text):
    assert needs_of(*last_node(text)) == ()


def test_indices_need_a_range_and_a_table_that_is_not_empty():
    indices, sizes = needs_of(*last_node("g (float[n, 4] t, int64[m] at) => (y) { y = Gather(t, at) }"))
    assert isinstance(indices, Indices) and [tuple(map(str, ends)) for ends in indices.ranges] == [
        ("-n", "n")
    ]
    assert isinstance(sizes, SizeAgreement)
    holds = [(sizes.left - sizes.right).evaluate({"n": n, "m": m}) == 0 for n, m in ((1, 9), (0, 0), (0, 1))]
    assert holds == [True, True, False]


def test_the_last_part_of_a_split_may_be_empty():
    needs = needs_of(*last_node("g (float[n] x) => (a, b, c, d) { a, b, c, d = Split<num_outputs = 4>(x) }"))
    refused = [n for n in range(9) if any((need.left - need.right).evaluate({"n": n}) for need in needs)]
    assert refused == [1, 2, 5]


@pytest.mark.parametrize(
    ("op", "gates", "taken"),
    [("RNN", 1, [True, True, True]), ("LSTM", 4, [True, True, False]), ("GRU", 3, [True, False, False])],
)
def test_a_recurrence_refuses_the_empty_inputs_that_crash_onnxruntime(op, gates, taken):
    inputs = f"float[steps, batch, 5] x, float[1, {3 * gates}, 5] w, float[1, {3 * gates}, 3] r"
    needs = needs_of(*last_node(f"g ({inputs}) => (y) {{ y = {op}<hidden_size = 3>(x, w, r) }}"))
    calls = [{"steps": steps, "batch": batch} for steps, batch in ((2, 2), (0, 2), (2, 0))]
    assert [all((need.left - need.right).evaluate(call) == 0 for need in needs) for call in calls] == taken


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[3, 3] x) => (y) { y = Det(x) }", "does not compile the op Det"),
        ("g (float[3] x) => (y) { y = Unique(x) }", "does not compile the op Unique"),
        ("g (float[3] x) => (y, z) <int64[1] k = {5}> { y, z = TopK(x, k) }", "k must not pass"),
        ("g (float[3] x) => (y) { y = com.microsoft.Gelu<flavour = 1>(x) }", "not compiled with flavour=1"),
        (
            "g (float[2, 3, 3] x) => (y) { y = com.microsoft.FusedMatMul<transBatchA = 1>(x, x) }",
            "transBatchA=1",
        ),
    ],
)
def test_what_no_record_covers_is_not_compiled(text, reason):
    assert reason in why_not_compiled(*last_node(text))
