"""The check knows what a trial costs, and needs about the memory that its shard does."""

import numpy as np
import onnx
import psutil
import pytest

from farm_runtime.engines.reference import Reference
from tests.harness.building import parse
from tests.workers.check.drawing.test_valid_inputs import tried
from tests.workers.check.impostors import Compiler, Impostor, becomes, outcome, shard_of
from workers.check.checker import Checker
from workers.check.drawing.repeating import repeated
from workers.check.reading.cost import Costs
from workers.check.reference import blocks
from workers.check.reference.oracle import element_types
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits

MIB = 1 << 20
QKV = "float[2,2,s,4] q, float[2,2,s,4] k, float[2,2,s,4] v"
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k)  a = MatMul(q, t)"
ATTENTIONS = {
    "plain": ("", f"{SCORES}  p = Softmax(a)  y = MatMul(p, v)"),
    "masked": (
        ", bool[s,s] m, float[2,1,1,s] b",
        f"{SCORES}  c = Where(m, a, low)  d = Add(c, b)  p = Softmax(d)  y = MatMul(p, v)",
    ),
    "spelt-out softmax": (
        "",
        f"""{SCORES}  top = ReduceMax(a, last)  d = Sub(a, top)  e = Exp(d)  sum = ReduceSum(e, last)
        p = Div(e, sum)  y = MatMul(p, v)""",
    ),
    "one op": ("", "y = Attention(q, k, v)"),
    "one causal op": ("", "y = Attention<is_causal = 1>(q, k, v)"),
    "with a bias": (", float[s,s] m", "y = Attention<is_causal = 1>(q, k, v, m)"),
    "with a mask": (", bool[s,s] m", "y = Attention<is_causal = 1>(q, k, v, m)"),
}


def own_memory():
    return psutil.Process().memory_info().rss


def attention(form):
    more, nodes = ATTENTIONS[form]
    text = (
        f"g ({QKV}{more}) => (float[2,2,s,4] y) <float low = {{-1e9}}, int64[1] last = {{-1}}> {{ {nodes} }}"
    )
    return parse(text, 23)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in (("_LARGE_BYTES", 1000), ("_BLOCK_BYTES", 8000), ("_TIMES_AN_END", 2)):
        monkeypatch.setattr(blocks, name, size)


def test_the_cost_counts_the_tensors_that_live_at_once_and_the_products():
    model, shapes = open_shard(shard_of(attention("plain")))
    cost = Costs(model.graph, shapes, 3).at({"s0": 1000})
    assert cost.memory == 2 * 4 * 4 * 1000**2 + 3 * 4 * 4 * 1000 * 4
    assert cost.work > 2 * 4 * 1000**2 * 4


def test_no_size_is_chosen_at_which_an_inner_tensor_would_be_huge():
    text = """g (float[n] x) => (float[1,1,1,1,1,1,1] y) <int64[1] zero = {0}, int64[1] far = {4000}> {
        s = Slice(x, zero, far)  n = Shape(x)  all = Concat<axis = 0>(n, n, n, n, n, n, n)
        e = Expand(x, all)  top = ReduceMax(e)  low = ReduceMin(s)  y = Add(top, low) }"""
    assert 4 < max(len(trial.inputs[0]) for trial in tried(text)) < 14


def test_inputs_that_ask_for_a_huge_tensor_are_left_out_before_it_is_made():
    text = """g (float[6] x) => (float[1] y) <int64 zero = {0}, int64 one = {1}, float most = {1e12}> {
        e = Exp(x)  c = Min(e, most)  lengths = Cast<to = 7>(c)  n = ReduceSum<keepdims = 0>(lengths)
        all = Range(zero, n, one)  f = Cast<to = 1>(all)  y = ReduceMax(f) }"""
    largest = [trial.inputs[0].max() for trial in tried(text)]
    assert len(largest) > 4 and max(largest) < 20


def test_a_size_that_only_a_run_can_tell_is_measured_before_it_is_squared():
    text = """g (float[300,300] x, float[1] far) => (float[1,1] y) {
        kept = Greater(x, far)  at = NonZero(kept)  f = Cast<to = 1>(at)  t = Transpose(f)
        pairs = MatMul(t, f)  y = ReduceMax(pairs) }"""
    counts = [np.sum(trial.inputs[0] > trial.inputs[1]) for trial in tried(text)]
    assert counts and max(counts) < 11_000


@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_in_blocks_gives_the_same_results(form, small_blocks):
    shard = shard_of(attention(form))
    model, shapes = open_shard(shard)
    blocked = blocks.in_blocks(
        shard.graph, model, shapes, len(shard.inputs), {"s0": 67}, element_types(model, shapes)
    )
    ops = {node.op_type for node in onnx.load_from_string(blocked).graph.node}
    assert "Loop" in ops and ops.isdisjoint({"Attention", "MatMul"})
    random = np.random.default_rng(0)
    for length in (67, 3):
        feeds = {}
        for value, facts in zip(model.graph.inputs, shard.inputs, strict=True):
            drawn = random.standard_normal([int(dim.replace("s0", str(length))) for dim in facts.shape])
            feeds[value.name] = (
                drawn > -1 if facts.dtype == onnx.TensorProto.BOOL else drawn.astype(np.float32)
            )
        np.testing.assert_allclose(
            *(Reference(each).run(feeds)[0] for each in (blocked, shard.graph)), atol=1e-5
        )


def test_a_check_in_blocks_sees_every_path_and_a_fault(small_blocks):
    model = attention("masked")
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.dim_value = dim.dim_value or 67
    right = Compiler()
    assert (outcome(right.verdict(model)), right.probes) == ("passed", 0)
    assert outcome(Compiler("Add", becomes("Sub")).verdict(model)) == "mismatch"


def scaled_a_little(node, nodes):
    node.input[0] = nodes.op("Mul", node.input[0], nodes.scalar(onnx.TensorProto.FLOAT, 1 + 2**-22))


@pytest.mark.parametrize("form", ["one causal op", "plain"])
def test_a_check_in_blocks_allows_for_the_rounding_that_a_sharp_softmax_amplifies(form, small_blocks):
    each = "float[1,1,600,64]"
    model = parse(f"g ({each} q, {each} k, {each} v) => ({each} y) {{ {ATTENTIONS[form][1]} }}", 23)
    op = model.graph.node[-1].op_type
    assert outcome(Compiler(op, scaled_a_little, only=0).verdict(model)) == "passed"


def test_a_long_sequence_is_checked_without_its_scores():
    shard = shard_of(attention("plain"))
    model, shapes = open_shard(shard)
    code = onnx.load_from_string(
        blocks.in_blocks(shard.graph, model, shapes, 3, {"s0": 4096}, element_types(model, shapes))
    )
    checker = Checker(shard, model, shapes, lambda weights: Impostor(code, weights), 1)
    room = Limits(memory_bytes=own_memory() + 128 * MIB)  # The scores would take 256 MiB, twice.
    assert list(map(outcome, checker.verdicts_at([{"s0": 4096}], Sandbox(room)))) == ["passed"]


def test_a_large_weight_takes_no_memory():
    def read_all():
        weight = repeated(np.arange(7, dtype=np.float32), (1 << 14, 1 << 14))
        return str((weight.shape, list(map(int, weight[0, :9])), int(weight[::7].max()))).encode()

    ended = Sandbox(Limits(memory_bytes=own_memory() + 64 * MIB)).call(read_all)
    assert ended.value.decode() == "((16384, 16384), [0, 1, 2, 3, 4, 5, 6, 0, 1], 6)"
