"""Shards whose check would be far larger than their code needs, or that onnxruntime has no kernels for."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import farm
from tests.harness.building import parse


def peak_of_passing(built):
    assert ([shard.check for shard in built.variant.shards], built.fallback_ops) == (["passed"], [])
    return max(record.peak_memory_bytes for record in built.report.core_usage.records)


def test_a_bfloat16_model_is_checked_and_verified(lab):
    model = parse("g (bfloat16[n,16] x) => (bfloat16[n,16] y) { p = MatMul(x, w)  y = Softmax(p) }")
    weight = np.random.default_rng(0).standard_normal((16, 16)).astype(ml_dtypes.bfloat16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    built = lab.build(model)
    assert [shard.check for shard in built.variant.shards] == ["passed"]
    assert farm.verify(built.bundle).ok


def test_frames_are_checked_and_a_batch_that_broadcasts_is_right(lab):
    built = lab.build("""g (float[b,n] x, float[kb,4,160] k) => (float[?,?,?] y) <int64[3] s = {0, -1, 160}> {
        r = Reshape(x, s)  y = Einsum<equation = "bid,bjd->bij">(r, k) }""")
    assert {shard.check for shard in built.variant.shards} == {"passed"} and not built.fallback_ops
    random = np.random.default_rng(0)
    x, k = (random.standard_normal(shape, np.float32) for shape in ((2, 480), (2, 4, 160)))
    built.assert_agrees({"x": x, "k": k}, {"x": x, "k": k[:1]})


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm = [0, 1, 3, 2]>(k)  a = MatMul(q, t)  p = Softmax(a)  y = MatMul(p, v)",
        "y = Attention<is_causal = 1>(q, k, v)",
    ],
    ids=["spelt out", "one op"],
)
def test_attention_on_32768_tokens(lab, nodes):
    each = "float[1,1,32768,64]"
    model = parse(f"g ({each} q, {each} k, {each} v) => ({each} y) {{ {nodes} }}", 23)
    assert peak_of_passing(lab.build(model)) < 512 << 20


@pytest.mark.slow
def test_a_weight_of_over_two_gigabytes(lab):
    rows, columns = 17_000, 32_400
    model = parse(f"g (float[1,{rows}] x) => (float[1,{columns}] y) {{ y = MatMul(x, w) }}")
    weight = model.graph.initializer.add(
        name="w", data_type=1, dims=[rows, columns], data_location="EXTERNAL"
    )
    weight.external_data.add(key="location", value="w.bin")
    with (lab.folder / "w.bin").open("wb") as file:
        file.truncate(size := 4 * rows * columns)
    peak_of_passing(lab.build(model, shard_memory_limit=int(1.2 * size)))


def test_a_side_that_a_later_where_hides_is_probed_although_no_kernel_is_left_in_the_probe(lab):
    """Swin masks its windows in this way."""
    built = lab.build(
        """g (float[n, 2] x) => (float[n, 2] y)
            <float[2, 2] w = {1, 2, 3, 4}, float[2] zones = {0, 1}, float zero = {0}, float low = {-100}> {
            gaps = Floor(zones)  same = Equal(gaps, zero)  other = Not(same)  hidden = Where(other, low, gaps)
            mask = Where(same, zero, hidden)  scores = MatMul(x, w)  y = Add(scores, mask)
        }"""
    )
    assert [(each.recipe, each.check) for each in built.variant.shards] == [("kernels", "passed")]
