"""What each operand position means for the generated code. Ops are named as `op_name` does."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from passes.ops import Trait, record_named, record_of
from passes.shards.encoding import tensor_data

# More elements than this make a table or a weight, not a shape, a list of pads or an exponent.
LONGEST_SHAPE = 16


def may_decide(dtype: int, dims: Sequence[int]) -> bool:
    """False for a large array of floats, such as learnt exponents: that is a weight wherever it stands."""
    return math.prod(dims) <= LONGEST_SHAPE or not ir.DataType(dtype).is_floating_point()


def deciding_data(node: ir.Node, value: ir.Value, tensor: ir.TensorProtocol) -> bytes | tuple[bytes, ...]:
    """The elements of a node's constant operand if its position decides the code, else nothing."""
    if decides(node, value) and may_decide(tensor.dtype, tensor.shape.numpy()):
        return tensor_data(tensor)
    return b""


def decides(node: ir.Node, value: ir.Value) -> bool:
    inputs = node.inputs
    return value in [inputs[i] for i in record_of(node).deciding if i < len(inputs)]


def is_quantised(op: str) -> bool:
    """Whether an op's scalar operands are scales and zero points."""
    # Those of onnxruntime's quantised ops that have no record must keep their scales out of the cache too.
    return record_named(op).has(Trait.QUANTISED) or op.rpartition("::")[2].startswith(("QLinear", "QOrdered"))


def awaits_scale(value: ir.Value) -> bool:
    """Whether what multiplies this value is a scale: it is an activation's scale, or an integer product."""
    producer = value.producer()
    if producer is not None and producer.op_type == "Cast" and producer.inputs[0] is not None:
        value = producer.inputs[0]
        producer = value.producer()
    if producer is None:
        return False
    if producer.op_type == "DynamicQuantizeLinear":
        return value.index() == 1
    return producer.op_type in ("MatMulInteger", "ConvInteger")
