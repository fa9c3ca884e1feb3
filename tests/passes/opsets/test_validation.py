import onnx
import onnx_ir as ir
import pytest

from passes.graph.edges import GraphError
from passes.opsets.validation import validate
from tests.harness.building import parse

GRAPH = "g (float[2] x) => (float[2] y) { k = Constant<value_float = 2.0>()  [name] y = Mul(x, k) }"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"value_float", b"value_bloat", "an unnamed Constant node must have one attribute"),
        (b"Mul", b"M\xffl", "not UTF-8"),
        (b"name", b"na\xffe", "not UTF-8"),
        (b"Mul", b"Mal", "opset 18 has no such op"),
        (b"Mul", b"Neg", "cannot have 2 inputs"),
    ],
)
def test_a_damaged_node_is_named(old, new, message):
    damaged = onnx.load_from_string(parse(GRAPH).SerializeToString().replace(old, new))
    with pytest.raises(GraphError, match=message):
        validate(ir.serde.deserialize_model(damaged))
