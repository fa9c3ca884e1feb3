"""The ways through a shard that a run may or may not take: branches, bodies, and the operands of a Where."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis

Choice = tuple[str, bool]
"""A node, by the name of its first result, and the value of its condition. A Loop or Scan has only True."""

_SIDES = {
    "If": {True: "the then branch of If", False: "the else branch of If"},
    "Loop": {True: "the body of Loop"},
    "Scan": {True: "the body of Scan"},
    "Where": {True: "the first operand of Where", False: "the second operand of Where"},
}


@dataclass(frozen=True)
class Path:
    op: str
    choice: Choice
    within: tuple[Choice, ...]
    """The branches and bodies around it."""
    place: int
    """In the shard, of the node that it is part of."""
    is_constant: bool = False
    """It is an operand that is a constant or a weight, so there is nothing to compare if no input selects it."""
    is_of_weights: bool = False
    """Its node reads no input, so every trial takes it alike."""

    def __str__(self) -> str:
        return _SIDES[self.op][self.choice[1]] + (", inside a body" if self.within else "")


def find_paths(graph: ir.Graph, shapes: ShapeAnalysis, weights: Collection[ir.Value]) -> list[Path]:
    """A condition that is the same in every call makes no paths: the side that it rules out is not there."""
    if not any(node.op_type in _SIDES for node in graph):
        return []
    fixed = _fixed_values(graph, shapes)
    constants = fixed.union(weights)
    of_weights = set(constants)
    for node in graph:
        of_weights.update(node.outputs if of_weights.issuperset(operands(node)) else ())

    def paths_of(node: ir.Node, within: tuple[Choice, ...], place: int) -> Iterator[Path]:
        op = node.op_type
        for side in _SIDES.get(op, ()):
            choice = (first_result(node), side)
            if op in ("Loop", "Scan") or node.inputs[0] not in fixed:
                is_constant = op == "Where" and _is_constant(node.inputs[1 if side else 2], constants)
                yield Path(op, choice, within, place, is_constant, node.outputs[0] in of_weights)
            for inner in () if op == "Where" else node.attributes[body_name(op, side)].value:
                yield from paths_of(inner, (*within, choice), place)

    return [path for place, node in enumerate(graph) for path in paths_of(node, (), place)]


def first_result(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def body_name(op: str, side: bool) -> str:
    return "body" if op != "If" else "then_branch" if side else "else_branch"


def _fixed_values(graph: ir.Graph, shapes: ShapeAnalysis) -> set[ir.Value]:
    """Those that follow from baked constants and static sizes. Weights differ between uses, and so do not."""
    fixed = {value for each in (graph, *graph.subgraphs()) for value in each.initializers.values()}
    fixed |= {value for value in graph.inputs if shapes.info(value).array() is not None}
    for node in graph.all_nodes():
        is_closed = not record_of(node).has(Trait.RANDOM) and fixed.issuperset(operands(node))
        fixed |= {v for v in node.outputs if v.name and (is_closed or shapes.info(v).array() is not None)}
    return fixed


def _is_constant(value: ir.Value | None, constants: set[ir.Value]) -> bool:
    """Also if it is only spread over a shape."""
    while value is not None and constant_of(value) is None:
        if (producer := value.producer()) is None or not record_of(producer).has(Trait.KEEPS_ORDER):
            return value in constants or (producer is not None and producer.op_type == "ConstantOfShape")
        value = producer.inputs[0]
    return True
