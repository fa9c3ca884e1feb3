"""Code with bfloat16 products may stray as far as that rounding explains, and no further."""

import pytest
from onnx import TensorProto

from tests.workers.check.impostors import Compiler, outcome, shard_of
from workers.check.checker import Checker
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits
from workers.messages.results import Narrowing

LAYER = """g (float[16,64] x, float[64,64] w, float[64,32] v) => (float[16,32] y, float[16,64] apart) {
    h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v)  apart = Tanh(x) }"""
ONE_RESULT = "g (float[1,64] x, float[64,1] w) => (float[1,1] y) { y = MatMul(x, w) }"


def narrowed(factor=1.0):
    def fault(node, nodes):
        for place, name in enumerate(node.input):
            node.input[place] = nodes.op(
                "Cast", nodes.op("Cast", name, to=TensorProto.BFLOAT16), to=TensorProto.FLOAT
            )
        node.input[0] = nodes.op("Mul", node.input[0], nodes.scalar(TensorProto.FLOAT, factor))

    return fault


def verdict(compiler, model=LAYER, precision="bf16"):
    shard = shard_of(model)
    return Checker(
        shard, *open_shard(shard), compiler.build(shard), 1, narrowing=Narrowing(precision=precision)
    ).verdict(Sandbox(Limits()))


@pytest.mark.parametrize(
    ("model", "only"), [(LAYER, None), (LAYER, 0), (ONE_RESULT, None)], ids=["all", "one", "tiny"]
)
def test_narrowed_products_pass_only_if_they_were_asked_for(model, only):
    compiler = Compiler("MatMul", narrowed(), only=only)
    passed = verdict(compiler, model)
    assert outcome(passed) == "passed"
    assert 1e-4 < passed.narrowing_error < 3e-2
    assert outcome(verdict(compiler, model, precision="exact")) == "mismatch"


def test_a_product_that_is_one_percent_off_fails():
    assert outcome(verdict(Compiler("MatMul", narrowed(1.01), only=0))) == "mismatch"


def test_a_result_that_no_product_leads_to_gets_no_allowance():
    assert outcome(verdict(Compiler("Tanh", narrowed()))) == "mismatch"
