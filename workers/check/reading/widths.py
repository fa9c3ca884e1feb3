"""Finds the integers that may be drawn from their whole range."""

import onnx_ir as ir

from passes.graph.edges import bodies
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis, Unknown


def narrow_values(graph: ir.Graph, shapes: ShapeAnalysis) -> set[ir.Value]:
    """Those that must stay small: they may become a size or an index, or reach an op that is not exact for all."""
    narrow: set[ir.Value] = set()
    _visit(graph, shapes, narrow)
    return narrow


def _visit(graph: ir.Graph, shapes: ShapeAnalysis, narrow: set[ir.Value]) -> None:
    for node in reversed(graph):
        must_be_small = not narrow.isdisjoint(node.outputs)
        for body in bodies(node):
            narrow.update(body.outputs if must_be_small or node.op_type != "If" else ())
            _visit(body, shapes, narrow)
        if record_of(node).has(Trait.SMALL_RESULT) or (
            node.op_type == "Cast" and _type(node.outputs[0], shapes) == ir.DataType.BOOL
        ):
            continue
        free = 0 if must_be_small else _free_operands(node, shapes)
        narrow.update(value for value in node.inputs[free:] if value is not None)


def _free_operands(node: ir.Node, shapes: ShapeAnalysis) -> int:
    """How many of its first operands may be wide."""
    if node.op_type == "Cast":
        source, target = _type(node.inputs[0], shapes), _type(node.outputs[0], shapes)
        holds_any = target in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        return int(holds_any or (source.is_integer() and target.is_integer()))
    if node.op_type == "Mod" and node.attributes.get_int("fmod"):
        return 0  # onnxruntime computes it in floating point.
    if not (record := record_of(node)).has(Trait.WIDE_INTEGERS):
        return 0
    return len(node.inputs) if record.has(Trait.ELEMENTWISE) or node.op_type == "Concat" else 1


def _type(value: ir.Value | None, shapes: ShapeAnalysis) -> ir.DataType:
    dtype = Unknown("no value") if value is None else shapes.dtype(value)
    return ir.DataType.UNDEFINED if isinstance(dtype, Unknown) else dtype
