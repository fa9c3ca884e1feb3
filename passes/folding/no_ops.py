"""Recognising nodes that only pass an operand on."""

import onnx_ir as ir

from passes.folding.operands import follows_from_data
from passes.graph.edges import is_read
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis
from passes.symbolic.info import known_condition


def passed_on(node: ir.Node, analysis: ShapeAnalysis, opset: int) -> ir.Value | None:
    """The operand that the node's first output equals, if the node computes nothing else that is used."""
    op = node.op_type
    if node.domain or not node.inputs or (data := node.inputs[0]) is None:
        return None
    if op == "Identity" or (op == "Concat" and len(node.inputs) == 1):
        return data
    if op in ("Cast", "CastLike"):
        dtype = analysis.info(data).dtype
        return data if dtype is not None and dtype == analysis.info(node.outputs[0]).dtype else None
    if op == "Dropout":
        mode = node.inputs[2] if len(node.inputs) > 2 else None
        inference = opset >= 7 and (mode is None or known_condition(analysis.info(mode)) is False)
        mask_used = any(map(is_read, node.outputs[1:]))
        return data if inference and not mask_used else None
    if op == "Pad" and len(node.inputs) > 1 and node.inputs[1] is not None:
        pads = analysis.info(node.inputs[1]).integers()
        return data if pads is not None and all(each.is_constant(0) for each in pads) else None
    if op == "Transpose":
        order = list(node.attributes.get_ints("perm") or ())
        return data if order and order == sorted(order) else None
    if record_of(node).has(Trait.KEEPS_ORDER) or (op == "Slice" and _goes_forward(node, analysis)):
        shape = analysis.info(data).shape
        if any(follows_from_data(each, analysis) for each in node.inputs[1:] if each is not None):
            return None
        return data if shape is not None and shape == analysis.info(node.outputs[0]).shape else None
    return None


def _goes_forward(node: ir.Node, analysis: ShapeAnalysis) -> bool:
    if len(node.inputs) < 5 or node.inputs[4] is None:
        return True
    steps = analysis.info(node.inputs[4]).integers()
    return steps is not None and all((step.constant or 0) > 0 for step in steps)


def drop_empty_operands(concat: ir.Node, analysis: ShapeAnalysis) -> None:
    axis = concat.attributes.get_int("axis") or 0
    operands = [value for value in concat.inputs if value is not None]
    kept = [v for v in operands if not (shape := analysis.info(v).shape) or shape[axis].constant != 0]
    if len(kept) < len(operands):
        kept = kept or operands[:1]
        for index, value in enumerate(kept):
            concat.replace_input_with(index, value)
        concat.resize_inputs(len(kept))
