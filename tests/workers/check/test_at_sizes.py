"""Dynamic code is checked at exactly the sizes that a job asks for."""

import os

import onnx
import pytest

from tests.workers.check.impostors import Impostor, outcome, shard_of
from workers.check.checker import Checker
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits

NEGATE = "g (float[n,b] x) => (float[n,b] y) { y = Neg(x) }"


def outcomes(graph, sizes, fault=lambda y: y):
    shard = shard_of(graph)

    class Faulty(Impostor):
        def run(self, inputs, types):
            return list(map(fault, super().run(inputs, types)))

    checker = Checker(shard, *open_shard(shard), lambda w: Faulty(onnx.load_from_string(shard.graph), w), 1)
    return list(map(outcome, checker.verdicts_at(sizes, Sandbox(Limits()))))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda y: y + (len(y) == 77), "mismatch"),
        (lambda y: os.abort() if len(y) == 77 else y, "run_failed"),
    ],
)
def test_a_fault_at_one_size_is_laid_at_that_size(fault, expected):
    sizes = [{"s0": 76}, {"s0": 77}, {"s0": 78, "s1": 2}]
    assert outcomes(NEGATE, sizes, fault) == ["passed", expected, "passed"]


def test_a_size_beyond_the_usual_trials_is_tried():
    assert outcomes(NEGATE, [{"s0": 1 << 12, "s1": 1 << 11}], lambda y: y + (y.size == 1 << 23)) == [
        "mismatch"
    ]


def test_a_size_that_onnxruntime_refuses_does_not_pass():
    graph = "g (float[n] x) => (float[m,4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }"
    assert outcomes(graph, [{"s0": 6}, {"s0": 12}]) == ["unchecked", "passed"]
