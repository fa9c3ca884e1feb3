"""The nodes that a graph's outputs need, and the check that they form no cycle."""

from collections.abc import Iterable

import onnx_ir as ir

from passes.graph.edges import GraphError, operands

_LONGEST_CYCLE_SHOWN = 12


def describe(node: ir.Node) -> str:
    """A node as an error or a reason names it."""
    name = node.name or next((value.name for value in node.outputs if value.name), None)
    return f'{node.op_type} "{name}"' if name else node.op_type


def live_nodes(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """Each live node with its operands, producers first, in an order blind to names and file order."""
    reads: dict[ir.Node, list[ir.Value]] = {}
    _visit(graph, graph.outputs, reads)
    if len(reads) < len(graph):
        _visit(graph, [value for node in graph if node not in reads for value in node.outputs], dict(reads))
    return reads


def _visit(graph: ir.Graph, roots: Iterable[ir.Value], done: dict[ir.Node, list[ir.Value]]) -> None:
    path: dict[ir.Node, list[ir.Value]] = {}
    stack = [iter(roots)]
    while stack:
        for value in stack[-1]:
            producer = value.producer()
            if producer is None or producer in done or producer.graph is not graph:
                continue
            if producer in path:
                raise _cycle_error(list(path), producer)
            path[producer] = operands(producer)
            stack.append(iter(path[producer]))
            break
        else:
            stack.pop()
            if path:
                node, reads = path.popitem()
                done[node] = reads


def _cycle_error(path: list[ir.Node], closing: ir.Node) -> GraphError:
    cycle = [describe(node) for node in (closing, *reversed(path[path.index(closing) :]))]
    if len(cycle) > _LONGEST_CYCLE_SHOWN:
        cycle[_LONGEST_CYCLE_SHOWN - 2 : -1] = [f"({len(cycle) - _LONGEST_CYCLE_SHOWN + 1} more)"]
    return GraphError(f"the graph has a cycle: {' -> '.join(cycle)}; remove one of these edges")
