"""Bounds the integers that a graph derives from sizes and constants, such as positions and their distances."""

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.ops import Trait, ops_with
from passes.shapes import Expr, ShapeAnalysis
from passes.symbolic.expr import extremum

Span = tuple[Expr, Expr]
"""The least and the greatest that an element may be."""

SAME_ELEMENTS = ops_with(Trait.PICKS) | {"Cast"}
_DEEPEST = 12


def span_of(value: ir.Value | None, shapes: ShapeAnalysis, depth: int = _DEEPEST) -> Span | None:
    """None for a value that data or weights decide."""
    if value is None or not depth or (dtype := shapes.info(value).dtype) is None or not dtype.is_integer():
        return None
    if known := shapes.info(value).integers():
        return extremum("min", known), extremum("max", known)
    if (tensor := constant_of(value)) is not None and tensor.size:
        return Expr.of(int(tensor.numpy().min())), Expr.of(int(tensor.numpy().max()))
    if (node := value.producer()) is None or node.domain:
        return None
    op = node.op_type
    if op in SAME_ELEMENTS and op != "Concat":
        return span_of(node.inputs[0], shapes, depth - 1)
    if op not in ("Add", "Mul", "Neg", "Range", "Sub"):
        return None
    spans = [span for each in node.inputs if (span := span_of(each, shapes, depth - 1))]
    if len(spans) < len(node.inputs):
        return None
    (low, high), (other_low, other_high) = spans[0], spans[min(len(spans) - 1, 1)]
    if op == "Range":
        return (low, other_high - 1) if (spans[2][0].constant or 0) > 0 else None
    if op == "Mul":
        corners = [one * other for one in spans[0] for other in spans[1]]
        return extremum("min", corners), extremum("max", corners)
    if op == "Neg":
        return -high, -low
    return (low + other_low, high + other_high) if op == "Add" else (low - other_high, high - other_low)
