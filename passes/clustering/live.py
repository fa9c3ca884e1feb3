"""The nodes that a graph's outputs need, and the check that they form no cycle."""

from collections.abc import Sequence
from typing import NoReturn

import onnx_ir as ir

from passes.graph.edges import GraphError, walk

_LONGEST_CYCLE_SHOWN = 12


def describe(node: ir.Node) -> str:
    """A node as an error or a reason names it."""
    name = node.name or next((value.name for value in node.outputs if value.name), None)
    return f'{node.op_type} "{name}"' if name else node.op_type


def live_nodes(graph: ir.Graph, results: Sequence[ir.Value] | None = None) -> dict[ir.Node, list[ir.Value]]:
    """Each live node with its operands, producers first, in an order blind to names and file order.

    `results` are the values that are needed, if those are not the graph's outputs.
    """
    nodes = set(graph)
    reads = walk(graph.outputs if results is None else results, nodes, _refuse)
    if dead := nodes.difference(reads):
        walk([value for node in graph if node in dead for value in node.outputs], dead, _refuse)
    return reads


def _refuse(nodes: list[ir.Node]) -> NoReturn:
    cycle = list(map(describe, nodes))
    if len(cycle) > _LONGEST_CYCLE_SHOWN:
        cycle[_LONGEST_CYCLE_SHOWN - 2 : -1] = [f"({len(cycle) - _LONGEST_CYCLE_SHOWN + 1} more)"]
    raise GraphError(f"the graph has a cycle: {' -> '.join(cycle)}; remove one of these edges")
