"""Brings a control whose bodies are to be cut into a plain form. The graph still computes the same."""

import numpy as np
import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.control import Turns, is_idle, is_invariant, named_bodies, turns_of
from passes.graph.edges import constant_of, is_constant
from passes.shapes import ShapeAnalysis


def make_plain(node: ir.Node, shapes: ShapeAnalysis, editor: Editor, seen: set[str]) -> None:
    """Afterwards its constants are the main graph's, a node makes each that it passes on, and rows lie along axis 0.

    Its values get other names than those `seen` in other bodies. `shapes` must know the node already,
    and must be reset afterwards.
    """
    turns = turns_of(node)
    if turns is not None:
        _read_invariants_outside(node, turns, shapes, editor)
        _scan_along_first_axis(node, turns, shapes, editor)
    turns = turns_of(node)
    idle = {each.current for each in turns.carried if is_idle(each)} if turns else set()
    for place, value in enumerate(node.inputs):
        if value is None or constant_of(value) is None or (turns and turns.body.inputs[place] in idle):
            continue
        if not (node.op_type == "Loop" and place < 2 and shapes.info(value).integers()):
            node.replace_input_with(place, editor.add(node, "Identity", [value]))
    for body in named_bodies(node):
        body.opset_imports.update(editor.main.opset_imports)
        _lift_constants(body, editor)
        for value in (*body.inputs, *(output for inner in body for output in inner.outputs)):
            if value.name in seen:
                value.name = editor.names.take(value.name)
            seen.update([value.name] if value.name else ())


def _read_invariants_outside(node: ir.Node, turns: Turns, shapes: ShapeAnalysis, editor: Editor) -> None:
    """Some exporters carry every weight through the loop. And in a turn that runs, the condition is true."""
    for each in turns.carried:
        if is_invariant(each) and shapes.info(each.first).shape is not None:
            _redirect(each.current, each.first, but=each.following.producer())
            _redirect(each.last, each.first)
    if node.op_type == "Loop" and (going := turns.body.inputs[1]).uses():
        true = np.ones([1] * len(shapes.info(going).shape or ()), np.bool_)
        _redirect(going, editor.initializer(editor.names.take("true"), ir.tensor(true)))


def _redirect(old: ir.Value, new: ir.Value, but: ir.Node | None = None) -> None:
    for user, place in old.uses():
        if user is not but:
            user.replace_input_with(place, new)


def _scan_along_first_axis(node: ir.Node, turns: Turns, shapes: ShapeAnalysis, editor: Editor) -> None:
    assert node.graph is not None
    for place, rows in enumerate(turns.scanned, len(turns.carried)):
        if order := _axis_first(rows.axis, rows.whole, shapes):
            node.replace_input_with(place, editor.add(node, "Transpose", [rows.whole], perm=order))
    for rows in turns.stacked:
        if order := _axis_first(rows.axis, rows.whole, shapes):
            whole = rows.whole
            moved = ir.Value(name=whole.name, type=whole.type, shape=whole.shape)
            whole.name, whole.shape = editor.names.take(f"{whole.name}_stacked"), None
            back = {"perm": np.argsort(order).tolist()}
            name = editor.node_names.take("folded_Transpose")
            node.append(transpose := ir.node("Transpose", [None], back, outputs=[moved], name=name))
            whole.replace_all_uses_with(moved, replace_graph_outputs=True)
            transpose.replace_input_with(0, whole)
    for name in ("scan_input_axes", "scan_output_axes"):
        node.attributes.pop(name, None)


def _axis_first(axis: int, value: ir.Value, shapes: ShapeAnalysis) -> list[int] | None:
    """The order of axes that puts this one first, or None if it is."""
    rank = len(shapes.info(value).shape or ())
    if not axis or not axis % rank:
        return None
    return [axis % rank, *(each for each in range(rank) if each != axis % rank)]


def _lift_constants(body: ir.Graph, editor: Editor) -> None:
    for place, result in enumerate(body.outputs):
        if constant_of(result) is not None:
            copy = ir.Value(name=editor.names.take("folded_Identity"), type=result.type, shape=result.shape)
            name = editor.node_names.take("folded_Identity")
            body.append(ir.node("Identity", [result], outputs=[copy], name=name))
            body.outputs[place] = copy
    made = [node.outputs[0] for node in body if is_constant(node)]
    for value in (*body.initializers.values(), *made):
        if (tensor := constant_of(value)) is not None:
            _redirect(value, editor.initializer(editor.names.take(value.name or "constant"), tensor))
            if (node := value.producer()) is None:
                del body.initializers[value.name or ""]
            else:
                body.remove(node)
