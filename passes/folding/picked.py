"""Computes only the positions that are read. A classifier reads one token, so its last layer needs one query."""

from dataclasses import dataclass

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.ops import NodeView, Trait, op_name, record_of
from passes.ops.record.following import Followed, aligned
from passes.shapes import ShapeAnalysis

_MOST_POSITIONS = 4
_LEAST_OPSET = 13
"""Before it, Softmax had another default, and axes were attributes."""


@dataclass(frozen=True)
class _Pick:
    axis: int
    positions: tuple[int, ...]


_Demand = dict[ir.Node | tuple[ir.Node, int], _Pick]
"""What is needed of a node's result, and what a node needs of its operand at a place."""


def compute_only_picked(model: ir.Model, shapes: ShapeAnalysis) -> bool:
    """Moves each Gather of one known position ahead of the products before it. Returns whether the graph changed.

    It may leave dead nodes.
    """
    if model.opset_imports.get("", 0) < _LEAST_OPSET:
        return False
    demand = _demand(model.graph, shapes)
    if not any(_projects(shapes.view(node)) for node in demand if isinstance(node, ir.Node)):
        return False
    editor = Editor(model)
    shortened: dict[ir.Value | None, tuple[ir.Value, _Pick]] = {}

    def at(value: ir.Value | None, position: int) -> tuple[ir.Value | None, int]:
        short, pick = shortened.get(value, (value, None))
        return short, pick.positions.index(position) if pick else position

    def operand(reader: ir.Node, place: int) -> ir.Value | None:
        value, pick = reader.inputs[place], demand.get((reader, place))
        short, held = shortened.get(value, (value, None))
        if pick is None or pick == held:
            return short
        # A Gather of one scalar is a view to the kernels, and needs only a guard of sizes.
        parts = (editor.add(reader, "Gather", at(value, each), axis=pick.axis) for each in pick.positions)
        kept = [editor.add(reader, "Unsqueeze", [part, [pick.axis]]) for part in parts]
        return editor.add(reader, "Concat", kept, axis=pick.axis)

    for node in list(model.graph):
        is_reached = any(value in shortened for value in node.inputs)
        if node in demand and (is_reached or _projects(shapes.view(node))):
            inputs = [operand(node, place) for place in range(len(node.inputs))]
            shortened[node.outputs[0]] = _copy(shapes.view(node), inputs, demand[node], editor), demand[node]
        elif is_reached and (node, 0) in demand:
            short, position = at(node.inputs[0], *demand[node, 0].positions)
            node.replace_input_with(0, short)
            node.replace_input_with(1, editor.constant(node, position))
    return True


def _demand(graph: ir.Graph, shapes: ShapeAnalysis) -> _Demand:
    demand: _Demand = {}
    for node in reversed(graph):
        if op_name(node) == "Gather" and (pick := _picked(shapes.view(node))):
            demand[node, 0] = pick
        elif (pick := _read_of(node, demand)) and (followed := _followed(shapes.view(node), pick)):
            demand[node] = pick
            demand.update(((node, place), _Pick(axis, pick.positions)) for place, axis in followed.items())
    return demand


def _picked(gather: NodeView) -> _Pick | None:
    index, known = gather.input(1), gather.numbers(1)
    if index.shape != () or index.from_weight or not known or not gather[0]:
        return None
    return _Pick(gather.attribute("axis") % len(gather[0]), tuple(known))


def _read_of(node: ir.Node, demand: _Demand) -> _Pick | None:
    """None unless all that read its elements want a few positions along one axis."""
    if len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return None
    uses = [use for use in node.outputs[0].uses() if not record_of(use.node).has(Trait.MEASURES)]
    picks = [demand[use] for use in uses if use in demand]
    positions = sorted({position for pick in picks for position in pick.positions})
    if len(picks) < len(uses) or len({pick.axis for pick in picks}) != 1 or len(positions) > _MOST_POSITIONS:
        return None
    return _Pick(picks[0].axis, tuple(positions))


def _followed(view: NodeView, pick: _Pick) -> Followed:
    record = record_of(view.node)
    rule = aligned if record.has(Trait.ELEMENTWISE) else record.follows
    if rule is None or any(info and info.shape is None for info in view.inputs):
        return None
    length = view.result()[pick.axis].constant
    return rule(view, pick.axis) if length is None or length > len(pick.positions) else None


def _projects(view: NodeView) -> bool:
    """Only such a product starts the shortening, so an attention is shortened whole or not at all."""
    return record_of(view.node).has(Trait.PROJECTS) and len(view[1]) == 2


def _copy(view: NodeView, inputs: list[ir.Value | None], pick: _Pick, editor: Editor) -> ir.Value:
    """It takes the node's name. The node stays for as long as something reads its shape."""
    node = view.node
    copy = editor.copy(node, node, inputs)
    copy.name, node.name = node.name, copy.name
    if node.op_type == "Reshape":
        target = [dim.constant or 0 for dim in view.result()]
        target[pick.axis] = len(pick.positions)
        copy.replace_input_with(1, editor.constant(copy, target))
        copy.attributes.pop("allowzero", None)
    return copy.outputs[0]
