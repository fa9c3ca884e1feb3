import numpy as np
import pytest
from onnx import TensorProto

from tests.harness.building import parse
from workers.check.reference.rounding import Rerounded

TYPES = dict.fromkeys(("x", "y", "s"), TensorProto.FLOAT)


@pytest.mark.parametrize("opset", [13, 21, 23])
def test_each_run_rounds_otherwise_by_a_few_last_bits(opset):
    model = Rerounded(parse("g (float[N] x) => (float[N] y) { y = Exp(x) }", opset), TYPES)
    first, second = (model.run({"x": np.zeros(1000, np.float32)}, 0)[0] for _ in range(2))
    assert np.mean(first != second) > 0.5
    assert 8 < np.abs(first - 1).max() * 2**23 <= 16
    assert abs(first.astype(np.float64).mean() - 1) * 2**23 < 1


def test_two_leans_flip_a_near_tie_both_ways_and_a_steady_value_never():
    graph = parse("g (float[2] x, float s) => (uint8[2] y) { y = QuantizeLinear(x, s) }")
    feeds = {"x": np.float32([40.4995, 40.5005]), "s": np.array(1, np.float32)}
    types = TYPES | {"y": TensorProto.UINT8}
    assert [Rerounded(graph, types).run(feeds, lean)[0].tolist() for lean in (1, -1)] == [[40, 40], [41, 41]]
    assert Rerounded(graph, types, steady={"y"}).run(feeds, 1)[0].tolist() == [40, 41]
