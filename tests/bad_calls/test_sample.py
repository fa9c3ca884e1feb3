"""A seeded sample of the bad calls, and proof that they can fail. `python -m tests.bad_calls` makes them all."""

import random
from dataclasses import replace

import pytest

from passes.ops import RECORDS
from passes.ops.record.op import NOT_COMPILED, nothing
from tests.bad_calls.examples import examples
from tests.bad_calls.trial import try_example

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


def test_it_finds_an_op_whose_record_forgets_a_need(sample, lab, monkeypatch):
    monkeypatch.setitem(RECORDS, "Gather", replace(RECORDS["Gather"], needs=nothing))
    lab.prelude = (
        "import dataclasses; from passes.ops import RECORDS; from passes.ops.record.op import nothing;"
        " RECORDS['Gather'] = dataclasses.replace(RECORDS['Gather'], needs=nothing)"
    )
    example = next(each for each in sample if each.op == "Gather")
    assert try_example(example, lab).faults
