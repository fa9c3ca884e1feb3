"""What must hold of every op's entry."""

import importlib

import pytest

from passes.ops import RECORDS
from workers.iree_backend import ops
from workers.iree_backend.ops import ENTRIES
from workers.iree_backend.ways.entry import never
from workers.iree_backend.ways.generated import CodeWay
from workers.iree_backend.ways.kernels import KernelWay
from workers.iree_backend.ways.rewrites import Composite, FunctionBody, Rewrite

STAGES = (FunctionBody, Composite, KernelWay, Rewrite, CodeWay)


def test_the_ops_with_an_entry_are_those_whose_record_says_that_they_are_compiled():
    assert ENTRIES.keys() == {op for op, record in RECORDS.items() if record.is_compiled}


def test_no_op_has_two_entries():
    assert sum(len(family.ENTRIES) for family in ops.FAMILIES) == len(ENTRIES)


@pytest.mark.parametrize("family", ops.FAMILIES, ids=lambda family: family.__name__.rpartition(".")[2])
def test_an_entry_is_in_the_family_of_its_record(family):
    records = importlib.import_module(family.__name__.replace(ops.__name__, "passes.ops")).RECORDS
    strays = {op for op in family.ENTRIES if not any(RECORDS[op] is record for record in records)}
    # Its record is with the random ops, which are compiled only once they are no longer random.
    assert strays <= {"Dropout"}


def test_ways_are_listed_in_the_order_in_which_they_are_tried():
    def stages(entry):
        return [[isinstance(way, kind) for kind in STAGES].index(True) for way in entry.ways]

    assert [op for op, entry in ENTRIES.items() if stages(entry) != sorted(stages(entry))] == []


def test_the_last_way_is_for_every_target_and_has_no_condition():
    last = {op: entry.ways[-1] for op, entry in ENTRIES.items()}
    assert [op for op, way in last.items() if isinstance(way, KernelWay) or way.unless is not never] == []
