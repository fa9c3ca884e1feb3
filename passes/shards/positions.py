"""What each operand position means for the generated code. Ops are named as `op_name` does."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from passes.graph.ops import REDUCTIONS
from passes.shards.encoding import tensor_data


def op_name(node: ir.Node) -> str:
    """`Add` for a standard op, `com.microsoft::Attention` for any other."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


# Operands that set a shape, an axis, a mode or an exponent. An op's older opsets take the same
# things as attributes, or at positions that are listed too.
DECIDING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS, (1,)),
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "NonMaxSuppression": (2, 3, 4),
    "OneHot": (1, 2),
    "Pad": (1, 2, 3),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Squeeze": (1,),
    "Tile": (1, 2),
    "TopK": (1,),
    "Trilu": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
    "com.microsoft::ExpandDims": (1,),
    "com.microsoft::GroupQueryAttention": (5, 6),
    "com.microsoft::Pad": (1, 2),
    "com.microsoft::Range": (0, 1, 2),
    "com.microsoft::Trilu": (1,),
}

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
    return value in [inputs[i] for i in DECIDING.get(op_name(node), ()) if i < len(inputs)]


# Ops that read only their operand's shape.
MEASURING = frozenset({"Shape", "Size"})

# Ops that turn a shape into a tensor of that size.
FILLING = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})

_QUANTISED_OPS = frozenset(
    {
        *("ConvInteger", "DequantizeLinear", "MatMulInteger", "QuantizeLinear", "QAttention", "QGemm"),
        *("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulIntegerToFloat"),
        *("MatMulNBits", "MulInteger", "QEmbedLayerNormalization", "QMoE"),
    }
)


def is_quantised(op: str) -> bool:
    """Whether an op's scalar operands are scales and zero points."""
    op_type = op.rpartition("::")[2]
    return op_type in _QUANTISED_OPS or op_type.startswith(("QLinear", "QOrdered"))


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
