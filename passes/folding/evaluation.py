"""Finds the nodes that compute only from constants, and replaces their results with those constants."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from passes.graph.edges import nested_nodes, operands, post_order
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis
from passes.shapes.sizes import byte_size

MAX_FOLDED_BYTES = 64 << 20


def foldable(graph: ir.Graph, shapes: ShapeAnalysis, candidates: Collection[ir.Node]) -> list[ir.Node]:
    """Those candidates that read only constants, with all that they depend on, producers first."""
    constant = {value for value in graph.initializers.values() if not value.is_graph_input()}
    folded = set()
    for node in graph:
        is_random = any(record_of(inner).has(Trait.RANDOM) for inner in (node, *nested_nodes(node)))
        if not is_random and all(value in constant for value in operands(node)):
            constant.update(node.outputs)
            folded.add(node)
    roots = [
        value
        for node in candidates
        if node in folded
        and node.op_type != "Identity"
        and all((byte_size(value, shapes) or MAX_FOLDED_BYTES) < MAX_FOLDED_BYTES for value in node.outputs)
        for value in node.outputs
    ]
    return post_order(roots, folded)


def replace_with_constants(graph: ir.Graph, results: Mapping[ir.Value, ir.TensorProtocol]) -> None:
    """The nodes that made them are left dead."""
    for value, tensor in results.items():
        name = value.name
        value.name = f"{name}.unfolded"
        constant = ir.Value(name=f"{name}.folded", const_value=tensor, type=ir.TensorType(tensor.dtype))
        constant.shape = ir.Shape(tensor.shape.numpy())
        graph.register_initializer(constant)
        copy = ir.node("Identity", [constant], outputs=[ir.Value(name=name)])
        graph.insert_before(graph[0], copy)
        value.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
