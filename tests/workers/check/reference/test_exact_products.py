import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from farm_runtime.engines.reference import Reference
from tests.harness.building import parse
from workers.check.reference.exact_products import make_products_exact

CASES = {
    "MatMulInteger": ("int32", "y = MatMulInteger(a, b)"),
    "with zero points": ("int32", "y = MatMulInteger(a, b, za, zb)"),
    "QLinearMatMul": (None, "y = QLinearMatMul(a, one, za, b, one, zb, wide, za)"),
}


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("case", CASES)
def test_the_largest_products_do_not_saturate(case, left):
    result, node = CASES[case]
    model = parse(f"""
        g ({left}[4,64] a, int8[64,32] b) => ({result or left}[4,32] y)
        <{left} za = {{3}}, int8 zb = {{-2}}, float one = {{1}}, float wide = {{32768}}> {{ {node} }}""")
    random = np.random.default_rng(0)
    feeds = {
        "a": (np.iinfo(left).max - random.integers(0, 9, (4, 64))).astype(left),
        "b": random.integers(100, 128, (64, 32), np.int8),
    }
    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    make_products_exact(model.graph, types)
    np.testing.assert_array_equal(Reference(model.SerializeToString()).run(feeds)[0], expected, strict=True)
