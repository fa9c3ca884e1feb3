"""Which nodes the planner must leave to onnxruntime."""

import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.needs import why_not_compiled
from passes.ops import record_of
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import ShapeAnalysis, Unknown
from workers.iree_backend.ops import entry_of
from workers.iree_backend.ways.narrow import NARROW
from workers.iree_backend.ways.objections import in_old_opset
from workers.iree_backend.ways.rewrites import Rewrite
from workers.iree_backend.ways.site import Site

TYPES = frozenset(
    ir.DataType[name]
    for name in (
        *("BOOL", "BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
)
HELD_TYPES = TYPES | NARROW
_MOST_OPERANDS = 256
"""IREE's time grows with the square of a node's inputs and outputs."""


def refusal(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` cannot be compiled, or None if it is worth a try."""
    entry = entry_of(node)
    if not record_of(node).is_compiled:
        return why_not_compiled(node, shapes)
    if len(node.inputs) + len(node.outputs) > _MOST_OPERANDS:
        return f"IREE is too slow to compile a node with more than {_MOST_OPERANDS} inputs and outputs"
    opset = node.graph.opset_imports.get("", OLDEST_OPSET) if node.graph else OLDEST_OPSET
    site = Site(node, shapes, opset)
    if entry.way(Rewrite) and not entry.takes_old_opsets and (reason := in_old_opset(site)):
        return reason
    for value in (*operands(node), *(output for output in node.outputs if output.name)):
        dtype = shapes.dtype(value)
        if isinstance(dtype, Unknown):
            return "IREE takes only tensors of a known type, not sequences, maps or optionals"
        # A narrow constant is packed, and an op on it is computed when the model is built.
        is_held_in_bytes = dtype in NARROW and entry.takes_narrow_types and constant_of(value) is None
        if dtype not in TYPES and not is_held_in_bytes:
            return f"IREE cannot compute with {dtype.name.lower()} tensors"
        shape = shapes.shape(value)
        if isinstance(shape, Unknown):
            return f"IREE needs each tensor's rank, and one is not known: {shape.reason}"
    return entry.refusal(site) or why_not_compiled(node, shapes)
