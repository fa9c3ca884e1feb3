"""What IREE is known not to take, so that no compile is spent on finding out."""

import onnx_ir as ir

from passes.edges import operands
from passes.shapes import ShapeAnalysis, Unknown

TYPES = frozenset(
    ir.DataType[name]
    for name in (
        *("BOOL", "BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
)


def refusal(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` cannot be compiled, or None if it is worth a try."""
    if node.domain not in ("", "ai.onnx"):
        return f"IREE has no op {node.domain}.{node.op_type}"
    for value in (*operands(node), *(output for output in node.outputs if output.name)):
        dtype = shapes.dtype(value)
        if isinstance(dtype, Unknown):
            return "IREE takes only tensors of a known type, not sequences, maps or optionals"
        if dtype not in TYPES:
            return f"IREE cannot compute with {dtype.name.lower()} tensors"
        shape = shapes.shape(value)
        if isinstance(shape, Unknown):
            return f"IREE needs each tensor's rank, and one is not known: {shape.reason}"
    return None
