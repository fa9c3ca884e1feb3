"""A seeded sample of the bad calls, and proof that they can fail. `python -m tests.bad_calls` makes them all."""

import random
from dataclasses import replace

import numpy as np
import pytest

from passes.ops import RECORDS
from passes.ops.record.op import NOT_COMPILED, nothing
from tests.bad_calls.examples import Example, examples
from tests.bad_calls.trial import try_example
from tests.harness.building import parse

SAMPLE = 8


@pytest.fixture(scope="module")
def sample():
    records = (each for each in RECORDS.values() if each.needs not in (nothing, NOT_COMPILED))
    needy = sorted({op for each in records for op in each.names.split()})
    return list(examples(1, 0, {"Gather", *random.Random(0).sample(needy, SAMPLE)}))


def test_each_call_of_a_sample_is_answered_rightly_or_refused(sample, lab):
    found = [try_example(example, lab) for example in sample]
    assert [fault for each in found for fault in each.faults] == []
    assert sum(each.is_compiled and each.refused > 2 for each in found) >= SAMPLE


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (
            "g (float[2, 1, 5, 7] x, float[3, 7, 4] w, bool[3] mask) => (y)"
            " { kept = Compress<axis = 0>(w, mask) y = MatMul(x, kept) }",
            {"x": (2, 1, 5, 7), "w": (3, 7, 4), "mask": (3,)},
        ),
        (
            "g (float[1, 16, 1] x, float[n] window) => (y) <int64 step = {4}> { y = STFT(x, step, window) }",
            {"x": (1, 16, 1), "window": (8,)},
        ),
    ],
    ids=["a batch of 1 beside an empty one", "an empty window"],
)
def test_sizes_of_zero_that_a_sample_would_miss(text, shapes, lab):
    feeds = {name: np.ones(shape, bool if name == "mask" else np.float32) for name, shape in shapes.items()}
    model = parse(text, 21)
    found = try_example(Example(model.graph.node[-1].op_type, model, feeds), lab)
    assert found.is_compiled and found.faults == []


def test_it_finds_an_op_whose_record_forgets_a_need(sample, lab, monkeypatch):
    monkeypatch.setitem(RECORDS, "Gather", replace(RECORDS["Gather"], needs=nothing))
    lab.prelude = (
        "import dataclasses; from passes.ops import RECORDS; from passes.ops.record.op import nothing;"
        " RECORDS['Gather'] = dataclasses.replace(RECORDS['Gather'], needs=nothing)"
    )
    example = next(each for each in sample if each.op == "Gather")
    assert try_example(example, lab).faults
