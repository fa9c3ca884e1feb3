"""The generated inputs show each kind of fault. onnxruntime on a slightly wrong graph plays the code."""

import io
import os

import numpy as np
import onnx_ir as ir
import pytest

from passes.folding import fold_shapes
from passes.shards import encapsulate
from tests.harness.building import parse
from tests.workers.check.impostors import Impostor
from workers.check.checker import Checker
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits


def verdict(signature, right, code):
    """The signature lists the inputs in the order in which `right` reads them."""
    model = ir.serde.deserialize_model(parse(f"g {signature} {{ {right} }}"))
    shapes = fold_shapes(model)
    shard = encapsulate(model, shapes, [list(model.graph)])[0].shard
    impostor = parse(f"g {signature} {{ {code} }}")
    checker = Checker(shard, *open_shard(shard), lambda weights: Impostor(impostor, weights), threads=1)
    return checker.verdict(Sandbox(Limits()))


FAULTS = {
    "an exponential that overflows": (
        "(float[4,50] x) => (float[4,50] y) <int64[1] last = {1}>",
        "y = Softmax(x)",
        "e = Exp(x)  s = ReduceSum(e, last)  y = Div(e, s)",
    ),
    "float16 squares that overflow": (
        "(float16[4,8] x) => (float16[1,1] y)",
        "y = ReduceL2(x)",
        """f = Cast<to = 1>(x)  q = Mul(f, f)  top = Constant<value_float = 65504.0>()  c = Min(q, top)
           s = ReduceSum(c)  r = Sqrt(s)  y = Cast<to = 10>(r)""",
    ),
    "halves rounded upwards": (
        "(float[32] x) => (float[32] y) <float half = {0.5}>",
        "y = Round(x)",
        "s = Add(x, half)  y = Floor(s)",
    ),
    "the last of equal elements": (
        "(float[8,16] x) => (int64[1,16] y)",
        "y = ArgMax(x)",
        "y = ArgMax<select_last_index = 1>(x)",
    ),
    "a negative index": (
        "(float[9] x, int64[4] i) => (float[4] y)",
        "y = Gather(x, i)",
        "a = Abs(i)  y = Gather(x, a)",
    ),
    "one value of a condition": (
        "(bool c, float[2] a, float[2] b) => (float[2] y)",
        "y = Where(c, a, b)",
        "y = Identity(a)",
    ),
    "unsigned taken for signed": (
        "(uint32[16] a, uint32[16] b) => (bool[16] y)",
        "y = Less(a, b)",
        "s = Cast<to = 6>(a)  t = Cast<to = 6>(b)  y = Less(s, t)",
    ),
    "a NaN that is lost": (
        "(float[16] x) => (float[16] y) <float low = {-1}, float high = {1}>",
        "y = Asin(x)",
        "c = Clip(x, low, high)  y = Asin(c)",
    ),
    "a norm of 0": (
        "(float[4,64] x) => (float[4,64] y) <int64[1] last = {1}>",
        "y = LpNormalization(x)",
        "n = ReduceL2(x, last)  y = Div(x, n)",
    ),
    "doubles computed as floats": (
        "(double[64] a, double[64] b) => (double[64] y)",
        "y = Mul(a, b)",
        "s = Cast<to = 1>(a)  t = Cast<to = 1>(b)  p = Mul(s, t)  y = Cast<to = 11>(p)",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_code_fails_and_right_code_passes(fault):
    signature, right, wrong = FAULTS[fault]
    assert verdict(signature, right, wrong).failure.kind == "mismatch"
    passed = verdict(signature, right, right)
    assert (passed.failure, passed.unchecked) == (None, None)


def test_indices_are_valid_through_a_transpose():
    nodes = "t = Transpose(at)  y = GatherND(x, t)"
    model = ir.serde.deserialize_model(
        parse(f"g (int64[2,K] at, float[1,50] x) => (float[K] y) {{ {nodes} }}")
    )
    shard = encapsulate(model, fold_shapes(model), [list(model.graph)])[0].shard
    code = ir.serde.serialize_model(open_shard(shard)[0])
    checker = Checker(shard, *open_shard(shard), lambda weights: Impostor(code, weights), threads=1)
    assert checker.verdict(Sandbox(Limits())).unchecked is None


def test_a_dim_that_is_the_sum_of_two_others():
    signature = "(float[P,2] past, float[S,2] new, float[T,2] mask) => (float[?,4] y)"
    right = "all = Concat<axis = 0>(past, new)  y = Concat<axis = 1>(all, mask)"
    assert verdict(signature, right, right).unchecked is None


def test_a_crash_keeps_the_inputs_that_caused_it():
    class Fragile(Impostor):
        def run(self, inputs, types):
            return os.abort() if inputs[0].max() > 50 else super().run(inputs, types)

    model = ir.serde.deserialize_model(parse("g (float[8] x) => (float[8] y) { y = Neg(x) }"))
    shard = encapsulate(model, fold_shapes(model), [list(model.graph)])[0].shard
    code = ir.serde.serialize_model(open_shard(shard)[0])
    checker = Checker(shard, *open_shard(shard), lambda weights: Fragile(code, weights), threads=1)
    failure = checker.verdict(Sandbox(Limits())).failure
    assert failure.kind == "run_failed" and "large inputs" in failure.message
    assert np.load(io.BytesIO(failure.reproducer["input0.npy"])).max() > 50


def test_code_is_not_held_to_a_cast_that_onnx_leaves_undefined():
    signature = "(float[64] x) => (int32[64] y) <float top = {1e9}>"
    passed = verdict(
        signature, "e = Exp(x)  y = Cast<to = 6>(e)", "e = Exp(x)  m = Min(e, top)  y = Cast<to = 6>(m)"
    )
    assert (passed.failure, passed.unchecked) == (None, None)
