"""What IREE is known not to take, or to get wrong where no rewrite mends it."""

import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import ShapeAnalysis, Unknown
from passes.shards.positions import op_name
from workers.iree_backend.rewrites import REWRITES
from workers.iree_backend.weak_forms import weak_form

TYPES = frozenset(
    ir.DataType[name]
    for name in (
        *("BOOL", "BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
)

_SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
_NOT_LOWERED = frozenset(
    {
        *("AffineGrid", "BitCast", "Col2Im", "CumProd", "DeformConv", "MaxRoiPool", "MaxUnpool"),
        *("MelWeightMatrix", "RoiAlign", "TensorScatter", "TfIdfVectorizer"),
    }
)
_MOST_OPERANDS = 256
"""IREE's time grows with the square of a node's inputs and outputs."""
_SOUND_IN_OLD_OPSETS = frozenset(
    {"Gemm", "MatMul", "Reshape", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}
)

# Operands with special values (0 or -1 as a size, a negative pad or step) or with few valid ones. Where the
# data supply them, IREE assumes the plain case, and generated inputs could not show that it is right.
_NEEDED_BEFOREHAND: dict[str, tuple[int, ...]] = {
    "CenterCropPad": (1,),
    "CumSum": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}


def refusal(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` cannot be compiled, or None if it is worth a try."""
    op = op_name(node)
    if (node.domain and op not in REWRITES) or op in _NOT_LOWERED:
        return f"IREE has no op {op.replace('::', '.')}"
    if op in _SIZED_BY_DATA:
        return f"IREE cannot size the result of {op}, which depends on the data"
    if len(node.inputs) + len(node.outputs) > _MOST_OPERANDS:
        return f"IREE is too slow to compile a node with more than {_MOST_OPERANDS} inputs and outputs"
    opset = node.graph.opset_imports.get("", OLDEST_OPSET) if node.graph else OLDEST_OPSET
    if opset < OLDEST_OPSET and op in REWRITES and op not in _SOUND_IN_OLD_OPSETS:
        return f"{op} must be rewritten for IREE, and the model could not be upgraded from opset {opset}"
    if op in ("DFT", "STFT"):
        return f"rounding decides the phase of a real bin of {op}, so other code would give other phases"
    for value in (*operands(node), *(output for output in node.outputs if output.name)):
        dtype = shapes.dtype(value)
        if isinstance(dtype, Unknown):
            return "IREE takes only tensors of a known type, not sequences, maps or optionals"
        if dtype not in TYPES:
            return f"IREE cannot compute with {dtype.name.lower()} tensors"
        shape = shapes.shape(value)
        if isinstance(shape, Unknown):
            return f"IREE needs each tensor's rank, and one is not known: {shape.reason}"
    for position in _NEEDED_BEFOREHAND.get(op, ()):
        operand = node.inputs[position] if position < len(node.inputs) else None
        if operand is not None and _depends_on_data(operand, shapes):
            return f"IREE needs input {position} of {op} to follow from constants and sizes, not from data"
    return weak_form(node, shapes)


def _depends_on_data(value: ir.Value, shapes: ShapeAnalysis) -> bool:
    if constant_of(value) is not None:
        return False
    elements = shapes.info(value).elements
    return elements is None or any(element is None for element in elements)
