"""Writes the code of each node that IREE is not to lower, and leaves a marker in the node's place."""

import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.shapes import ShapeAnalysis
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.ops import entry_of
from workers.iree_backend.ways.generated import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import NARROW

MARKER = "Generated"
"""The op of a marker. Its attribute `code` counts among the shard's codes."""


def generate(model: ir.Model, shapes: ShapeAnalysis, target: Target) -> tuple[NodeCode, ...]:
    """The last change to a model: its values keep the types that are written on them, but no analysis follows."""
    nodes, codes = list(model.graph.all_nodes()), dict[ir.Node, NodeCode]()
    for node in nodes:
        site = CodeSite(node, shapes, model.opset_imports[""], target, len(codes))
        try:
            if code := entry_of(node).attempt(CodeWay, site):
                codes[node] = code
        except UnfitError as unfit:
            raise NotImplementedError(f"no way to compile {node.op_type} fits: {unfit}") from unfit
    for number, node in enumerate(codes):
        node.domain, node.op_type = "", MARKER
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("code", number))
    for value in (*model.graph.inputs, *(output for node in nodes for output in node.outputs)):
        if value.dtype in NARROW:
            value.type = ir.TensorType(ir.DataType.UINT8)
    return tuple(codes.values())
