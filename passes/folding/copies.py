"""Gives each reader its own copy of the nodes that no cut should part from it."""

from collections.abc import Sequence

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import constant_of, is_constant, post_order
from passes.ops import Trait, op_name, record_of

_MOST_NODES = 16
"""In one copy."""


def copy_for_readers(model: ir.Model) -> bool:
    """Returns whether the graph changed. It may leave dead nodes.

    Layers may share the preparation of a weight. Past a cut its result is no constant, so a product could neither pack
    it nor be worked out at load. And a broadcast of indices would be stored in full, and tested in full.
    """
    editor, of_constants, has_changed = Editor(model), set[ir.Node](), False
    for node in list(model.graph):
        record = record_of(node)
        for place, value in enumerate(node.inputs):
            if value is None or (maker := value.producer()) is None:
                continue
            if record.has(Trait.CONTRACTION) and maker in of_constants:
                copies = _copied(post_order([value], of_constants), node, place, editor)
                of_constants.update(copies)
            elif (op_name(maker), op_name(node), place) == ("Expand", "GatherElements", 1):
                copies = _copied([maker], node, place, editor)
            else:
                continue
            has_changed |= bool(copies)
        given = filter(None, node.inputs)
        is_fixed = all(constant_of(each) is not None or each.producer() in of_constants for each in given)
        if is_fixed and not (is_constant(node) or record.has(Trait.RANDOM | Trait.CONTROL)):
            of_constants.add(node)
    return has_changed


def _copied(nodes: Sequence[ir.Node], reader: ir.Node, place: int, editor: Editor) -> list[ir.Node]:
    """None, unless something else reads them too."""
    users = {use.node for node in nodes for value in node.outputs for use in value.uses()}
    others = [user for user in users - {*nodes, reader} if not record_of(user).has(Trait.MEASURES)]
    if len(nodes) > _MOST_NODES or not others:
        return []
    new: dict[ir.Value | None, ir.Value] = {}
    copies = []
    for node in nodes:
        copies.append(copy := editor.copy(reader, node, [new.get(value, value) for value in node.inputs]))
        new.update(zip(node.outputs, copy.outputs, strict=True))
    reader.replace_input_with(place, new[reader.inputs[place]])
    return copies
