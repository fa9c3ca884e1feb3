"""Inlining each If whose condition is known."""

import onnx_ir as ir

from passes.folding.editor import Editor, detach, discard
from passes.graph.control import is_control
from passes.graph.edges import bodies, canonical_order, nested_nodes
from passes.shapes import ShapeAnalysis
from passes.symbolic.info import known_condition


def inline_known_branches(order: list[ir.Node], analysis: ShapeAnalysis, editor: Editor) -> bool:
    """Works through `order` and the bodies in it. Returns whether the graph changed."""
    changed = False
    taken: list[tuple[ir.Node, ir.Graph]] = []
    for node in filter(is_control, order):
        condition = node.inputs[0] if node.op_type == "If" else None
        known = None if condition is None else known_condition(analysis.info(condition))
        if known is None:
            for body in bodies(node):
                changed |= inline_known_branches(canonical_order(body), analysis, editor)
        else:
            taken.append((node, node.attributes["then_branch" if known else "else_branch"].as_graph()))
    for node, branch in taken:
        _inline(node, branch, editor)
    return changed or bool(taken)


def _inline(node: ir.Node, branch: ir.Graph, editor: Editor) -> None:
    graph = node.graph
    assert graph is not None
    results, moved, constants = list(branch.outputs), list(branch), list(branch.initializers.values())
    branch.outputs.clear()
    branch.remove(moved)
    for inner in nested_nodes(node):
        detach(inner)
    # Sibling bodies may use the same names, which would now clash.
    for value in constants:
        del branch.initializers[value.name or ""]
        value.name = editor.names.take(value.name or "inlined")
        graph.initializers.add(value)
    for inner in moved:
        inner.name = editor.node_names.take(inner.name or inner.op_type)
        for value in inner.outputs:
            if value.name:
                value.name = editor.names.take(value.name)
    graph.insert_before(node, moved)
    for output, result in zip(node.outputs, results, strict=True):
        copy = editor.add(node, "Identity", [result])
        copy.name, copy.type, copy.shape = output.name, output.type, output.shape
        output.replace_all_uses_with(copy, replace_graph_outputs=True)
    discard(node)
