"""Widening changes no answer of onnxruntime's, and leaves narrow what onnxruntime rounds."""

import numpy as np
import onnx_ir as ir
import pytest

from farm_runtime.engines.reference import Reference
from passes.folding import fold_shapes
from passes.opsets.widening import widen_float16
from tests.harness.building import parse

FEEDS = {"x": np.float16([[1000, 0.1], [-3, 7]])}


def widened(nodes):
    proto = parse(f"g (float16[2,2] x) => (y) {{ {nodes} }}", 21, com_microsoft=1)
    (expected,) = Reference(proto.SerializeToString()).run(FEEDS)
    model = ir.serde.deserialize_model(proto)
    has_changed = widen_float16(model, fold_shapes(model))
    shapes = fold_shapes(model)
    (actual,) = Reference(ir.serde.serialize_model(model).SerializeToString()).run(FEEDS)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert not widen_float16(model, shapes)
    nodes = (node for node in model.graph.all_nodes() if node.op_type != "Cast")
    return has_changed, {node.op_type for node in nodes if shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT}


@pytest.mark.parametrize(
    ("nodes", "wide"),
    [
        ("a = Mul(x, x)  b = Transpose(a)  y = Sqrt(b)", "Mul Sqrt Transpose"),
        (
            "a = Mul(x, x)  b = com.microsoft.FusedMatMul<alpha = 1e-6>(a, x)  y = Neg(b)",
            "FusedMatMul Mul Neg",
        ),
        ("a = Cast<to = 1>(x)  b = Mul(a, a)  c = Cast<to = 10>(b)  y = Sqrt(c)", "Mul Sqrt"),
        ("a = Neg(x)  y = Concat<axis = 0>(x, a)", "Neg"),
        ("a = Mul(x, x)  y = IsInf(a)", "Mul"),
        ("a = Neg(x)  s = SequenceConstruct(a, x)  y = ConcatFromSequence<axis = 0>(s)", "Neg"),
    ],
)
def test_ops_that_compute_take_float32(nodes, wide):
    assert widened(nodes) == (True, set(wide.split()))


@pytest.mark.parametrize("nodes", ["y = Transpose(x)", "a = Cast<to = 1>(x)  y = Neg(a)"])
def test_it_does_nothing_where_nothing_rounds(nodes):
    assert not widened(nodes)[0]
