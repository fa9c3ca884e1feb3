"""A seeded sample of the sweep, and proof that it can fail. `python -m tests.sweep` runs all of it."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from passes.ops import RECORDS
from tests.sweep.case import Case
from tests.sweep.cases import all_cases
from tests.sweep.judging import expected_of, judge
from tests.sweep.limits import LIMITS
from tests.sweep.sweeping import sweep
from tests.sweep.values import F32, I64, every_magnitude
from workers.iree_backend.ops import ENTRIES
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree

SAMPLE = 48


@pytest.fixture(scope="module")
def cases():
    return all_cases()


def test_a_sample_is_right(cases, tmp_path):
    outcomes = list(sweep(random.Random(0).sample([c for c in cases if c.opset == 21], SAMPLE), tmp_path))
    assert [f"{each.case}: {each.detail}" for each in outcomes if each.status == "wrong"] == []
    assert sum(each.status == "right" for each in outcomes) >= SAMPLE // 3


def test_it_finds_what_iree_gets_wrong_on_its_own(monkeypatch, tmp_path):
    for op in ("Neg", "Sin"):
        monkeypatch.setitem(ENTRIES, op, Entry(Iree()))
    weak = [Case("y = Neg(x)", {"x": every_magnitude(I64)}), Case("y = Sin(x)", {"x": every_magnitude(F32)})]
    assert [outcome.status for outcome in sweep(weak, tmp_path)] == ["wrong", "wrong"]


def test_float64_decides_between_two_answers():
    case = Case("y = ReduceSum<keepdims = 0>(x)", {"x": np.array([1e8, 1, -1e8], F32)})
    expected = expected_of(case)
    assert not judge(case, [[np.array(1, F32)]], expected).wrong
    assert judge(case, [[np.array(3, F32)]], expected).wrong


def test_every_op_is_swept_or_never_compiled(cases):
    """Up to the newest opset that onnxruntime implements in full."""
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {s.name for s in schemas if not s.domain and s.since_version <= 25}
    compiled = (name.rpartition("::") for name, record in RECORDS.items() if record.is_compiled)
    recorded = {op for domain, _, op in compiled if domain or op in standard} - {"Constant"}
    assert recorded - {case.op for case in cases} == set()


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/reference/accuracy.md").read_text()
    assert [limit.name for limit in LIMITS if f"| {limit.name} |" not in page] == []
