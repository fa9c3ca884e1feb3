"""Faults that show only at a shard's own constants, past a size, or in wide integers."""

import dataclasses

import pytest
from onnx import TensorProto

from tests.workers.check.impostors import Compiler, becomes, outcome, shard_of
from workers.check.drawing.trials import Trials
from workers.check.drawing.values import Style
from workers.inference import open_shard


def through_float(element_type):
    def fault(node, nodes):
        node.input[0] = nodes.op(
            "Cast", nodes.op("Cast", node.input[0], to=TensorProto.FLOAT), to=element_type
        )

    return fault


def ignored(node, nodes):
    return nodes.op("Identity", node.input[0], into=node.output[0])


def never(node, nodes):
    return nodes.op("Less", node.input[0], node.input[0], into=node.output[0])


FAULTS = {
    "a float's threshold taken inclusively": (
        "(float[64] x) => (bool[64] y) <float k = {0.37}> { y = Greater(x, k) }",
        ("Greater", becomes("GreaterOrEqual")),
    ),
    "a scalar's threshold": (
        "(int32 x) => (bool y) <int32 k = {-4000}> { a = Neg(x)  y = Less(a, k) }",
        ("Less", becomes("LessOrEqual")),
    ),
    "a threshold that is a weight": (
        "(float[64,2] x) => (bool[64,2] y) <float[2] k = {3, 4}> { y = Greater(x, k) }",
        ("Greater", becomes("GreaterOrEqual")),
    ),
    "a token that is also an index": (
        """(int64[8] ids, float[60000] table) => (bool[8] y, float[8] z) <int64 end = {50256}> {
            y = Equal(ids, end)  z = Gather(table, ids) }""",
        ("Equal", never),
    ),
    "a threshold behind a scale": (
        "(float[64] x) => (bool[64] y) <float s = {0.001}, float k = {7}> { m = Mul(x, s)  y = Greater(m, k) }",
        ("Greater", never),
    ),
    "a distant bound": (
        "(float[64] x) => (float[64] y) <float k = {5e4}> { y = Min(x, k) }",
        ("Min", ignored),
    ),
    "the end of a slice": (
        """(float[N] x) => (float[?] y) <int64[1] start = {0}, int64[1] end = {512}> { y = Slice(x, start, end) }""",
        ("Slice", ignored),
    ),
    "a size as a float": (
        """(float[N] x) => (float[N] y) <float k = {200}> {
            n = Size(x)  f = Cast<to = 1>(n)  m = Min(f, k)  y = Mul(x, m) }""",
        ("Min", ignored),
    ),
    "int64 through a float": ("(int64[4] x) => (int64[4] y) { y = Neg(x) }", ("Neg", through_float(7))),
    "int32 through a float": ("(int32 x) => (int32 y) { y = Abs(x) }", ("Abs", through_float(6))),
    "wide weights": (
        f"(int64[4] i) => (int64[4] y) <int64[80] t = {{{','.join('1' * 80)}}}> {{ y = Gather(t, i) }}",
        ("Gather", through_float(7)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_code_fails_and_right_code_passes(fault):
    model, planted = FAULTS[fault]
    assert outcome(Compiler(*planted).verdict(f"g {model}")) == "mismatch"
    assert outcome(Compiler().verdict(f"g {model}")) == "passed"


def test_an_integer_that_may_become_a_size_stays_small():
    shard = shard_of("""g (int64 n, int64 stamp) => (int64[?] y, bool huge, int64 earlier)
        <int64 zero = {0}, int64 one = {1}, int64 k = {4000000000}> {
        m = Add(n, one)  y = Range(zero, m, one)  huge = Greater(n, k)  earlier = Sub(stamp, one) }""")
    source = Trials(shard, *open_shard(shard), 1)
    weights = source.weights(Style.ORDINARY)
    trials = [*source.valid(weights), *source.at_boundaries(weights)]
    small, wide = sorted(max(abs(int(trial.inputs[place])) for trial in trials) for place in (0, 1))
    assert small < 2000 and wide > 2**53


def shapes_tried(shard):
    source = Trials(shard, *open_shard(shard), 1)
    return [[array.shape for array in trial.inputs] for trial in source.valid(source.weights(Style.ORDINARY))]


def test_a_dynamic_dim_that_a_product_needs_to_be_one_number_gets_it():
    tried = shapes_tried(shard_of("g (float[N,K] x, float[77,3] w) => (float[N,3] y) { y = MatMul(x, w) }"))
    assert {shapes[0] for shapes in tried} >= {(3, 77), (8, 77), (1, 77)}


def test_a_dim_that_is_a_small_share_of_another_shards_input_is_not_left_empty():
    shard = shard_of(
        "g (float[N,8] x) => (float[8] y) <int64[1] first = {0}> { y = ReduceMax<keepdims = 0>(x, first) }"
    )
    frames = dataclasses.replace(shard.inputs[0], shape=("s0//320 - 1", "8"))
    assert {shapes[0][0] for shapes in shapes_tried(dataclasses.replace(shard, inputs=(frames,)))} == {
        1,
        2,
        3,
        4,
        8,
    }


def test_a_window_gets_the_least_length_and_room_for_several_steps():
    model = "g (float[B,1,T] x, float[1,1,400] w) => (float[B,1,?] y) { y = Conv<strides = [320]>(x, w) }"
    tried = shapes_tried(shard_of(model))
    lengths = [shapes[0][2] for shapes in tried]
    assert min(lengths) == 400 and 720 <= max(lengths) < 1040
