"""What holds of all the records together."""

from collections import Counter

import onnx
import onnx_ir as ir

from benchmarks import operator_list
from farm_runtime.engines.reference import onnxruntime
from passes.ops import FAMILIES, RECORDS, Trait, ops_with, record_of
from passes.ops.record.traits import IMPLIED


def test_no_op_has_two_records():
    records = (record for family in FAMILIES for record in family.RECORDS)
    counts = Counter((record.domain, name) for record in records for name in record.names.split())
    assert [op for op, count in counts.items() if count > 1] == []


def test_an_op_is_found_by_its_domain_too():
    assert record_of(ir.node("Add", [])).has(Trait.BROADCASTS)
    assert record_of(onnx.NodeProto(op_type="Add", domain="ai.onnx")).has(Trait.BROADCASTS)
    foreign = record_of(ir.node("Add", [], domain="custom"))
    assert not foreign.is_compiled and not foreign.traits


def test_an_op_has_all_that_its_traits_imply():
    for trait, implied in IMPLIED.items():
        assert [op for op in ops_with(trait) if implied not in RECORDS[op].traits] == []


def test_each_attribute_in_a_record_is_one_that_onnxruntime_has():
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    known = {f"{each.domain}::{each.name}".removeprefix("::"): set(each.attributes) for each in schemas}
    listed = {op: set(record.attributes) for op, record in RECORDS.items() if record.attributes is not None}
    assert {op for op, record in RECORDS.items() if record.domain and record.is_compiled} <= listed.keys()
    assert {op: names - known[op] for op, names in listed.items() if names - known[op]} == {}


def test_the_page_of_operators_is_current():
    assert operator_list.PAGE.read_text() == operator_list.page(), "run `python -m benchmarks.operator_list`"
