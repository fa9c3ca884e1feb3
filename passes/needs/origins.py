"""Where the elements of an index come from."""

import onnx_ir as ir

from passes.needs import needs_of
from passes.ops import Indices, Trait, record_of
from passes.shapes import ShapeAnalysis

_WIDENING = (ir.DataType.INT32, ir.DataType.INT64)


def origin(value: ir.Value, shapes: ShapeAnalysis) -> ir.Value:
    """The earliest value with the same elements."""
    while (node := value.producer()) and node.inputs and (source := node.inputs[0]):
        widens = node.op_type == "Cast" and (shapes.dtype(source), shapes.dtype(value)) == _WIDENING
        if not record_of(node).has(Trait.LAYOUT) and not widens:
            break
        value = source
    return value


def table_lengths(graph: ir.Graph, shapes: ShapeAnalysis) -> dict[ir.Value, int]:
    """For each input that indexes tables of fixed lengths, the shortest."""
    found: dict[ir.Value, int] = {}
    for node in graph.all_nodes():
        for need in needs_of(node, shapes):
            if isinstance(need, Indices) and (indices := node.inputs[need.place]):
                lengths = [limit.constant for _, limit in need.ranges if limit.constant is not None]
                if lengths and (value := origin(indices, shapes)).is_graph_input():
                    found[value] = min(*lengths, found.get(value, lengths[0]))
    return found
