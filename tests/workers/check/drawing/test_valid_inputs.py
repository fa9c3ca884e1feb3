"""The check finds inputs that a shard takes, also where few are valid."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.workers.check.impostors import Compiler, becomes, outcome, shard_of
from workers.check.drawing.trials import Trials
from workers.check.drawing.values import Style
from workers.inference import open_shard

POSITIONS = (
    "n = Size(x)  all = Range(zero, n, one)  across = Unsqueeze(all, first)  down = Unsqueeze(all, last)"
)
NUMBERS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {1}"
BUCKETS = f"""g (float[n] x, float[32] table) => (float[n,n] y)
    <{NUMBERS}, int64 near = {{8}}, int64 most = {{31}}, float steps = {{4.0}}> {{
    {POSITIONS}  apart = Sub(across, down)  far = Abs(apart)  is_near = Less(far, near)
    f = Cast<to = 1>(far)  l = Log(f)  scaled = Mul(l, steps)  whole = Cast<to = 7>(scaled)  bucket = Min(whole, most)
    at = Where(is_near, far, bucket)  bias = Gather(table, at)  y = Neg(bias) }}"""

NARROW = {
    "frames of 160": """g (float[b,n] x) => (float[?,?,?] y) <int64[3] s = {0, -1, 160}> {
        r = Reshape(x, s)  y = Neg(r) }""",
    "patches of 14 in two dims": """g (float[1,1,h,w] x) => (float[1,196,?,?] y) {
        p = SpaceToDepth<blocksize = 14>(x)  y = Neg(p) }""",
    "sides that must both change": """g (float[h,w] x, float[h,w] t) => (float[?] y)
        <int64[1] flat = {-1}, int64[4] pads = {0, 0, 40, 40}, int64[2] twice = {2, 2}> {
        p = Pad(x, pads)  d = Tile(t, twice)  a = Reshape(p, flat)  b = Reshape(d, flat)
        s = Add(a, b)  y = Neg(s) }""",
    "a length that is three times another, plus 5": """g (float[a] p, float[b] q, float[5] r) => (float[?] y) {
        c = Concat<axis = 0>(p, p, p, r)  s = Add(c, q)  y = Neg(s) }""",
    "the top 700": "g (float[n] x) => (float[700] y) <int64[1] k = {700}> { t, at = TopK(x, k)  y = Neg(t) }",
    "an id with an offset": """g (float[4] x, int64[2] id) => (float[2] y) <int64 k = {1000}> {
        at = Sub(id, k)  r = Gather(x, at)  y = Neg(r) }""",
    "distances from given positions": f"""g (float[n] x, int64[n] p, float[127] table) => (float[n,n] y)
        <{NUMBERS}, int64 k = {{5000}}> {{
        {POSITIONS}  apart = Sub(p, down)  at = Add(apart, k)  r = Gather(table, at)  y = Neg(r) }}""",
    "an index that needs a long axis": f"""g (float[n] x) => (float[?] y) <{NUMBERS}, int64 k = {{9000}}> {{
        at = Range(zero, k, one)  r = Gather(x, at)  y = Neg(r) }}""",
    "buckets of a logarithm": BUCKETS,
    "a given shape": "g (float[7,11,13] x, int64[2] s) => (float[?,?] y) { r = Reshape(x, s)  y = Neg(r) }",
    "given parts": "g (float[99] x, int64[2] s) => (float[?] y, float[?] z) { r, z = Split(x, s)  y = Neg(r) }",
    "given scales": """g (float[1,2,5,6] x, float[4] s) => (float[?,?,?,?] y) {
        r = Resize<mode = "cubic">(x, , s)  y = Neg(r) }""",
    "given reflections": """g (float[1,1,2,9] x, int64[8] p) => (float[?,?,?,?] y) {
        r = Pad<mode = "reflect">(x, p)  y = Neg(r) }""",
    "bfloat16": """g (bfloat16[n,16] x, bfloat16[16,16] w, bool[n,16] c) => (bfloat16[n,16] y) {
        p = MatMul(x, w)  s = Softmax(p)  m = Where(c, s, x)  y = Neg(m) }""",
}


def tried(text):
    shard = shard_of(text)
    source = Trials(shard, *open_shard(shard), 1)
    weights = source.weights(Style.ORDINARY)
    return [*source.valid(weights), *source.at_boundaries(weights)]


@pytest.mark.parametrize("case", NARROW)
def test_right_code_passes_and_wrong_code_fails(case):
    assert outcome(Compiler().verdict(NARROW[case])) == "passed"
    assert outcome(Compiler("Neg", becomes("Identity")).verdict(NARROW[case])) == "mismatch"


def test_a_length_in_frames_is_tried_with_one_frame_and_with_many():
    assert {trial.inputs[0].shape[1] / 160 for trial in tried(NARROW["frames of 160"])} == {1, 3, 5, 9, 20}


def test_dims_that_must_agree_are_never_left_to_broadcast():
    trials = tried("g (float[n,k] a, float[m,k] b) => (float[?,k] y) { y = Add(a, b) }")
    assert len(trials) > 4 and all(trial.inputs[0].shape == trial.inputs[1].shape for trial in trials)


def test_a_size_that_the_data_decide_is_not_left_to_broadcast_either():
    trials = tried("""g (bool[n] m, int64[1,n] k) => (int64[1,?] y) { at = NonZero(m)  y = Add(at, k) }""")
    assert trials and all(trial.inputs[0].all() for trial in trials)


def test_buckets_are_tried_far_beyond_the_usual_lengths():
    assert max(len(trial.expected[0]) for trial in tried(BUCKETS)) >= 300


def saturating(node, nodes):
    """As Arm does. x86 gives the least integer for all that is out of range."""
    if node.attribute[0].i == TensorProto.INT64:
        node.input[0] = nodes.op("Max", node.input[0], nodes.scalar(TensorProto.FLOAT, -5.0))


def test_code_may_make_anything_of_an_open_value_that_is_discarded():
    assert outcome(Compiler("Cast", saturating).verdict(BUCKETS)) == "passed"


@pytest.mark.parametrize("use", ["Identity(i)", "Less(i, k)", "Greater(i, k)"])
def test_a_trial_whose_result_rests_on_an_open_value_does_not_count(use):
    text = f"""g (float[4] x) => (float[4] y) <int64 k = {{100}}> {{
        z = Sub(x, x)  l = Log(z)  i = Cast<to = 7>(l)  u = {use}  y = Cast<to = 1>(u) }}"""
    assert "cannot hold it" in Compiler().verdict(text).unchecked


def test_the_node_that_onnxruntime_refused_is_named_for_the_split():
    text = """g (float[4] x, int64[2] id) => (float[2] y) <int64 k = {1000}> {
        far = Max(id, k)  r = Gather(x, far)  y = Neg(r) }"""
    objection = Compiler().verdict(text).objection
    assert (objection.kind, objection.culprit, objection.is_verdict) == ("unchecked", 1, False)


def test_bfloat16_results_are_rounded_after_each_op():
    (trial, *_) = tried(
        "g (bfloat16[64] a, bfloat16[64] b) => (bfloat16[64] y) { p = Mul(a, b)  y = Add(p, a) }"
    )
    a, b = trial.inputs
    np.testing.assert_array_equal(trial.expected[0], a * b + a, strict=True)
