"""Keeps the float16 values between ops in float32, as onnxruntime does on a CPU.

Models are tested there, and many rely on it: the squares in a norm overflow float16, and so may a residual.
Weights stay narrow, each with a Cast for each op that computes with it.
"""

import onnx
import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import bodies, constant_of, is_read
from passes.ops import Trait, op_name, record_of
from passes.shapes import ShapeAnalysis

_NARROW, _WIDE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(model: ir.Model, shapes: ShapeAnalysis) -> bool:
    """Returns whether the model changed, in which case `shapes` is out of date."""
    nodes = list(model.graph.all_nodes())
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None)
    narrow = {value for value in values if shapes.dtype(value) == _NARROW}
    if not narrow:
        return False
    widening = _Widening(Editor(model), narrow)
    for node in nodes:
        widening.visit(node)
    widening.drop_unread_casts()
    return widening.has_changed


class _Widening:
    def __init__(self, editor: Editor, narrow: set[ir.Value]) -> None:
        self._editor, self._narrow, self.has_changed = editor, narrow, False
        self._before_rounding: dict[ir.Value, ir.Value] = {}
        self._casts: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        self._of_weights: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        is_constant = all(value is None or self._is_weight(value) for value in node.inputs)
        if self._should_widen(node):
            self.has_changed = True
            for position, value in enumerate(node.inputs):
                if value is not None and value in self._narrow:
                    node.replace_input_with(position, self._widened(value, node))
            for output in node.outputs:
                if output in self._narrow and node.op_type != "Cast":
                    self._round_for_its_readers(node, output)
        if is_constant:
            self._of_weights.update(node.outputs)

    def drop_unread_casts(self) -> None:
        for value in self._narrow:
            cast = value.producer()
            if cast is not None and cast.op_type == "Cast" and not is_read(value):
                assert cast.graph is not None
                cast.graph.remove(cast, safe=True)

    def _is_weight(self, value: ir.Value) -> bool:
        return value in self._of_weights or constant_of(value) is not None

    def _should_widen(self, node: ir.Node) -> bool:
        if self._narrow.isdisjoint(node.inputs) or bodies(node):
            return False
        record, is_fed_wide = record_of(node), not self._before_rounding.keys().isdisjoint(node.inputs)
        if op_name(node) == "Cast":
            return is_fed_wide
        if record.has(Trait.PASSES_FLOAT16):
            # So a cache that is appended to and returned is not converted twice.
            return is_fed_wide and not any(output.is_graph_output() for output in node.outputs)
        if record.has(Trait.CACHES) and len(node.outputs) > 1:  # The same, within one op.
            return False
        if record.has(Trait.READS_TYPE):
            return False
        return record.has(Trait.TAKES_FLOAT32) or _takes_float32(node, self._editor.opset)

    def _widened(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._before_rounding:
            return self._before_rounding[value]
        # Layers that share a weight must not come to share a value that one of them computes.
        if self._is_weight(value) or (value, reader.graph) not in self._casts:
            maker = value.producer()
            # onnxruntime also passes over the rounding of the model's own Cast, for an op that computes.
            source = maker.inputs[0] if maker is not None and op_name(maker) == "Cast" else value
            self._casts[value, reader.graph] = self._editor.add(reader, "Cast", [source], to=int(_WIDE))
        return self._casts[value, reader.graph]

    def _round_for_its_readers(self, node: ir.Node, output: ir.Value) -> None:
        rounded = ir.Value(name=output.name, type=output.type, shape=output.shape)
        output.name, output.type = self._editor.names.take("wide"), None
        output.replace_all_uses_with(rounded, replace_graph_outputs=True)
        name = self._editor.node_names.take(node.name or "rounding")
        node.append(ir.node("Cast", [output], {"to": int(_NARROW)}, outputs=[rounded], name=name))
        self._narrow.add(rounded)
        self._before_rounding[rounded] = output


def _takes_float32(node: ir.Node, opset: int) -> bool:
    """Whether it is a standard op on tensors alone. Wherever those take float16, they take float32 too."""
    if node.domain or not onnx.defs.has(node.op_type, opset, ""):
        return False
    constraints = onnx.defs.get_schema(node.op_type, opset, "").type_constraints
    return all(kind.startswith("tensor") for each in constraints for kind in each.allowed_type_strs)
