"""The indices that a graph reads or writes tensors with. Compiled code does not check them."""

from dataclasses import dataclass

import onnx_ir as ir

from passes.edges import operands
from passes.shapes import Expr, ShapeAnalysis, Unknown


def index_limits(node: ir.Node, shapes: ShapeAnalysis) -> tuple[Expr, ...]:
    """The sizes that a node's second operand indexes: one for each place in its last dim, or one for all.

    Empty for other ops, and where the sizes are not known.
    """
    along_axis = node.op_type in ("Gather", "GatherElements", "ScatterElements")
    if node.domain or not (along_axis or node.op_type in ("GatherND", "ScatterND")):
        return ()
    data, indices = (shapes.shape(value) for value in node.inputs[:2] if value is not None)
    if isinstance(data, Unknown) or isinstance(indices, Unknown):
        return ()
    if along_axis:
        return (data[node.attributes.get_int("axis", 0)],)
    first = node.attributes.get_int("batch_dims", 0)
    return data[first : first + (indices[-1].constant or 0)]


@dataclass(frozen=True)
class Index:
    node: ir.Node
    value: ir.Value
    limits: tuple[Expr, ...]


def indices_from_inputs(graph: ir.Graph, shapes: ShapeAnalysis) -> list[Index]:
    """The indices that integer arithmetic alone makes from the graph's inputs.

    These are the ones that a caller can get wrong, and they are cheap to work out before the model runs.
    """
    cheap: set[ir.Value] = {*graph.inputs, *graph.initializers.values()}
    indices = []
    for node in graph:
        read = operands(node)
        reads_cheap = all(value in cheap for value in read)
        if reads_cheap and all(_is_integer(value, shapes) for value in node.outputs if value.name):
            converts = node.op_type in ("Cast", "Shape", "Size")
            if converts or all(_is_integer(value, shapes) for value in read):
                cheap.update(node.outputs)
        limits = index_limits(node, shapes)
        is_computed = bool(limits) and (read[1].is_graph_input() or not read[1].is_initializer())
        if is_computed and read[1] in cheap and not _is_safe(read[1], limits, shapes):
            indices.append(Index(node, read[1], limits))
    return indices


def _is_safe(value: ir.Value, limits: tuple[Expr, ...], shapes: ShapeAnalysis) -> bool:
    known = shapes.value(value)
    sizes = [limit.constant for limit in limits]
    if isinstance(known, Unknown) or None in sizes:
        return False
    size = min(filter(None, sizes), default=0)
    return all(index.constant is not None and -size <= index.constant < size for index in known)


def _is_integer(value: ir.Value, shapes: ShapeAnalysis) -> bool:
    dtype = shapes.dtype(value)
    return not isinstance(dtype, Unknown) and (dtype.is_integer() or dtype == ir.DataType.BOOL)
