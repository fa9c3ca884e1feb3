"""Upgrades an old opset, keeping the meaning that onnxruntime gives each op.

onnx's own converter changes what Hardmax, Upsample and Resize compute, and no check of a shard could see
that, since shards are cut from the upgraded graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import constant_of, is_read
from passes.shapes import ShapeAnalysis, ShapeError, Unknown

OLDEST_OPSET = 17
"""IREE's importer refuses many ops of older ones."""
_OLDEST_RUNNABLE = 7
_AT_ANY_OPSET = ("LayerNormalization", "SimplifiedLayerNormalization")


def upgrade_opset(model: ir.Model) -> ir.Model:
    """In place; functions must be inlined first. A model with an op that has no newer form stays as it is."""
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    if not all(_has_newer_form(node, opset) for node in nodes):
        return model
    shapes = ShapeAnalysis(model)
    outdated = [node for node in nodes if opset < _CHANGES.get(node.op_type, (0,))[0]]
    # Asked before anything changes, while the graph is still valid.
    settled = {node for node in outdated if _is_along_last_axis(node, shapes)}
    editor = Editor(model)
    for node in outdated:
        if node in settled:
            node.attributes.add(ir.AttrInt64("axis", -1))
        else:
            _CHANGES[node.op_type][1](_Edit(node, editor))
    model.opset_imports[""] = OLDEST_OPSET
    return model


def _has_newer_form(node: ir.Node, opset: int) -> bool:
    op, attributes = node.op_type, node.attributes
    if not onnx.defs.has(op, opset, ""):
        return op in _AT_ANY_OPSET
    if opset < _OLDEST_RUNNABLE:
        since = (onnx.defs.get_schema(op, each, "").since_version for each in (opset, _OLDEST_RUNNABLE))
        if len(set(since)) > 1:
            return False
    if op == "BatchNormalization":
        return attributes.get_int("spatial", 1) == 1 and (opset >= 14 or len(node.outputs) == 1)
    if op == "Dropout":  # Its mask had the type of the data, and onnxruntime fills it otherwise.
        return opset >= 12 or not any(map(is_read, node.outputs[1:]))
    if op == "Resize":
        return attributes.get_string("coordinate_transformation_mode") != "tf_half_pixel_for_nn"
    return op != "Scan" or opset >= 9


def _is_along_last_axis(node: ir.Node, shapes: ShapeAnalysis) -> bool:
    if _CHANGES[node.op_type][1] is not _flattened or node.inputs[0] is None:
        return False
    if (axis := node.attributes.get_int("axis", 1)) == -1:
        return True
    try:
        shape = shapes.shape(node.inputs[0])
    except ShapeError:
        return False  # Folding reports it, with the bound dims.
    return not isinstance(shape, Unknown) and axis == len(shape) - 1


@dataclass(frozen=True)
class _Edit:
    node: ir.Node
    editor: Editor

    @property
    def data(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def set_input(self, position: int, value: ir.Value | None) -> None:
        self.node.resize_inputs(max(position + 1, len(self.node.inputs)))
        self.node.replace_input_with(position, value)

    def floats(self, numbers: object) -> ir.Value:
        return self.editor.constant(self.node, np.array(numbers, np.float32))


def _now_inputs(*names: str) -> Callable[[_Edit], None]:
    """Integer attributes that became inputs, in the order of these."""

    def move(edit: _Edit) -> None:
        for position, name in enumerate(names, 1):
            if (attribute := edit.node.attributes.pop(name, None)) is not None:
                edit.set_input(position, edit.editor.constant(edit.node, np.ravel(attribute.value).tolist()))

    return move


def _move_scalar(edit: _Edit, position: int, name: str, default: float) -> None:
    """A float attribute that became an input of the data's type."""
    attribute = edit.node.attributes.pop(name, None)
    scalar = edit.floats(attribute.value if attribute else default)
    edit.set_input(position, edit.editor.add(edit.node, "CastLike", [scalar, edit.data]))


def _clip(edit: _Edit) -> None:
    largest = float(np.finfo(np.float32).max)
    _move_scalar(edit, 1, "min", -largest)
    _move_scalar(edit, 2, "max", largest)


def _pad(edit: _Edit) -> None:
    _now_inputs("pads")(edit)
    _move_scalar(edit, 2, "value", 0)


def _dropping(name: str) -> Callable[[_Edit], None]:
    def drop(edit: _Edit) -> None:
        edit.node.attributes.pop(name, None)

    return drop


def _flattened(edit: _Edit) -> None:
    """`axis` used to stand for itself and all later axes together."""
    node, add = edit.node, edit.editor.add
    flat = add(node, "Flatten", [edit.data], axis=node.attributes.get_int("axis", 1))
    shape = add(node, "Shape", [edit.data])
    edit.set_input(0, add(node, node.op_type, [flat], axis=-1))
    edit.set_input(1, shape)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("allowzero", 1))


def _resize(edit: _Edit) -> None:
    """Coordinates were asymmetric. The nearest one was rounded down when enlarging, and up when shrinking."""
    node, add = edit.node, edit.editor.add
    stated = node.attributes.pop("scales", None)
    scales = edit.floats(stated.value) if stated else node.inputs[1]
    assert scales is not None
    known = constant_of(scales)
    enlarges = node.op_type == "Upsample" or (known is not None and known.numpy().min() >= 1)
    if not enlarges and node.attributes.get_string("mode", "nearest") == "nearest":
        if known is None:
            shrink, scales = (add(node, op, [scales, edit.floats(1)]) for op in ("Min", "Max"))
        else:
            shrink, scales = (edit.floats(part(known.numpy(), 1)) for part in (np.minimum, np.maximum))
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
        edit.set_input(0, add(node, "Resize", [edit.data, None, shrink], **settings))
    node.op_type = "Resize"
    edit.set_input(1, None)
    edit.set_input(2, scales)
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "floor"))


def _roi_align(edit: _Edit) -> None:
    edit.node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _scatter(edit: _Edit) -> None:
    edit.node.op_type = "ScatterElements"


# For each op whose form or meaning changed: the opset of the change, and how to make up for it.
_CHANGES: dict[str, tuple[int, Callable[[_Edit], None]]] = {
    "BatchNormalization": (9, _dropping("spatial")),
    "Clip": (11, _clip),
    "Dropout": (12, _dropping("ratio")),
    "Hardmax": (13, _flattened),
    "LogSoftmax": (13, _flattened),
    "Pad": (11, _pad),
    "ReduceSum": (13, _now_inputs("axes")),
    "Resize": (11, _resize),
    "RoiAlign": (16, _roi_align),
    "Scatter": (OLDEST_OPSET, _scatter),
    "Slice": (10, _now_inputs("starts", "ends", "axes")),
    "Softmax": (13, _flattened),
    "Split": (13, _now_inputs("split")),
    "Squeeze": (13, _now_inputs("axes")),
    "TopK": (10, _now_inputs("k")),
    "Unsqueeze": (13, _now_inputs("axes")),
    "Upsample": (OLDEST_OPSET, _resize),
}
