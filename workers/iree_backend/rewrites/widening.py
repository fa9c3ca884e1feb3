"""Keeps float16 intermediates in float32, as onnxruntime does on a CPU.

Models are tested there, and many rely on it: the squares in a norm overflow float16. Weights stay narrow,
and so do their products, which IREE sums in float32 anyway.
"""

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import bodies
from passes.shapes import ShapeAnalysis

_NARROW, _WIDE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_MOVING = frozenset(
    {
        *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
        *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
_TYPED = frozenset(
    {"CastLike", "DequantizeLinear", "EyeLike", "QLinearMatMul", "QuantizeLinear", "Shape", "Size"}
)


def widen_float16(model: ir.Model, shapes: ShapeAnalysis, editor: Editor) -> None:
    nodes = list(model.graph.all_nodes())
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None)
    narrow = {value for value in values if shapes.dtype(value) == _NARROW}
    # A shard names its parameters p0, p1...
    weights = {value for value in model.graph.inputs if (value.name or "").startswith("p")}
    before_rounding: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if node.op_type in _MOVING and node.inputs[0] in weights:
            weights.update(node.outputs)
        if narrow.isdisjoint(node.inputs) or node.op_type in _TYPED or node.domain or bodies(node):
            continue
        if node.op_type in _PRODUCTS and not weights.isdisjoint(node.inputs[:2]):
            continue
        if node.op_type in (*_MOVING, "Cast") and before_rounding.keys().isdisjoint(node.inputs):
            continue
        for position, value in enumerate(node.inputs):
            if value in narrow:
                wide = before_rounding.get(value) or editor.add(node, "Cast", [value], to=int(_WIDE))
                node.replace_input_with(position, wide)
        for output in node.outputs:
            if output in narrow and node.op_type != "Cast":
                rounded = _rounded_for_its_readers(node, output, editor)
                narrow.add(rounded)
                before_rounding[rounded] = output


def _rounded_for_its_readers(node: ir.Node, output: ir.Value, editor: Editor) -> ir.Value:
    rounded = ir.Value(name=output.name)
    output.name, output.type = editor.names.take("wide"), None
    output.replace_all_uses_with(rounded, replace_graph_outputs=True)
    node.append(ir.node("Cast", [output], {"to": int(_NARROW)}, outputs=[rounded], name=node.name))
    return rounded
