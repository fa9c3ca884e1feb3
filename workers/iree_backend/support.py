"""What IREE is known not to take, or to get wrong where no rewrite mends it."""

import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.needs import why_not_compiled
from passes.ops import OPS
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import ShapeAnalysis, Unknown
from passes.shards.positions import op_name
from workers.iree_backend.contrib_forms import unwritten_form
from workers.iree_backend.formulas.narrow import NARROW
from workers.iree_backend.rewrites import REWRITES
from workers.iree_backend.weak_forms import weak_form

TYPES = frozenset(
    ir.DataType[name]
    for name in (
        *("BOOL", "BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
)
HELD_TYPES = TYPES | NARROW

_ON_NARROW_TYPES = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_MOST_OPERANDS = 256
"""IREE's time grows with the square of a node's inputs and outputs."""
_SOUND_IN_OLD_OPSETS = frozenset(
    {"Gemm", "MatMul", "Reshape", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}
)


def refusal(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` cannot be compiled, or None if it is worth a try."""
    op = op_name(node)
    if (node.domain, node.op_type) not in OPS:
        return why_not_compiled(node, shapes)
    if len(node.inputs) + len(node.outputs) > _MOST_OPERANDS:
        return f"IREE is too slow to compile a node with more than {_MOST_OPERANDS} inputs and outputs"
    opset = node.graph.opset_imports.get("", OLDEST_OPSET) if node.graph else OLDEST_OPSET
    if opset < OLDEST_OPSET and op in (*REWRITES, "Upsample") and op not in _SOUND_IN_OLD_OPSETS:
        return f"{op} must be rewritten for IREE, and the model could not be upgraded from opset {opset}"
    for value in (*operands(node), *(output for output in node.outputs if output.name)):
        dtype = shapes.dtype(value)
        if isinstance(dtype, Unknown):
            return "IREE takes only tensors of a known type, not sequences, maps or optionals"
        # A narrow constant is packed, and an op on it is computed when the model is built.
        is_held_in_bytes = dtype in NARROW and op in _ON_NARROW_TYPES and constant_of(value) is None
        if dtype not in TYPES and not is_held_in_bytes:
            return f"IREE cannot compute with {dtype.name.lower()} tensors"
        shape = shapes.shape(value)
        if isinstance(shape, Unknown):
            return f"IREE needs each tensor's rank, and one is not known: {shape.reason}"
    return weak_form(node, shapes) or unwritten_form(node, shapes) or why_not_compiled(node, shapes)
