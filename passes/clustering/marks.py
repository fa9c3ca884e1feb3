"""The marks, which are node metadata, and the clusters that they describe."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from passes.clustering.live import describe, live_nodes
from passes.graph.edges import GraphError

# A user may set these three before marking.
FORCE = "farm.force"
OPT_OUT = "farm.opt_out"
SCOPE = "farm.scope"
# Marking leaves either the first two or the last.
CLUSTER = "farm.cluster"
WHY = "farm.why"
OUTSIDE = "farm.outside"


@dataclass(frozen=True, eq=False)
class Cluster:
    """Nodes to compile together, producers first; or, with a `reason`, one node outside compilation."""

    nodes: tuple[ir.Node, ...]
    reason: str | None


def clusters_of(model: ir.Model) -> list[Cluster]:
    """The live nodes of a marked model, by cluster, in an order in which the clusters can run."""
    return clusters_among(live_nodes(model.graph))


def clusters_among(reads: Mapping[ir.Node, list[ir.Value]]) -> list[Cluster]:
    homes: dict[ir.Node, Hashable] = {}
    for node in reads:
        marks = node.metadata_props
        if OUTSIDE not in marks and CLUSTER not in marks:
            raise GraphError(f"{describe(node)} has no mark; run mark_for_compilation after the last rewrite")
        homes[node] = node if OUTSIDE in marks else marks[CLUSTER]
    return [
        Cluster(tuple(nodes), nodes[0].metadata_props.get(OUTSIDE)) for nodes in in_run_order(homes, reads)
    ]


def explanation(node: ir.Node) -> str:
    """Why marking put a node of the main graph where it is."""
    marks = node.metadata_props
    if OUTSIDE in marks:
        return f"outside compilation: {marks[OUTSIDE]}"
    if CLUSTER in marks:
        return f"in cluster {marks[CLUSTER]}: {marks.get(WHY, 'marked so in the model')}"
    return "in no cluster: no output depends on it"


def in_run_order(
    homes: Mapping[ir.Node, Hashable], reads: Mapping[ir.Node, list[ir.Value]]
) -> list[list[ir.Node]]:
    """Groups nodes by home. A node that is its own home is outside compilation.

    Compiled clusters are kept in a row for as long as any is ready, and so are outside nodes: every
    change from one kind to the other costs a hand-over between runtimes.
    """
    by_home: dict[Hashable, list[ir.Node]] = {}
    for node, home in homes.items():
        by_home.setdefault(home, []).append(node)
    groups = list(by_home.values())
    group_of: dict[ir.Node | None, int] = {node: i for i, nodes in enumerate(groups) for node in nodes}
    is_outside = [homes[nodes[0]] is nodes[0] for nodes in groups]
    sources = {
        i: {group_of.get(value.producer(), i) for node in nodes for value in reads[node]} - {i}
        for i, nodes in enumerate(groups)
    }
    if len(set(is_outside)) < 2 and all(source < i for i, each in sources.items() for source in each):
        return groups  # As for most models, which are spared the import.
    import networkx

    graph = networkx.DiGraph(sources).reverse(copy=False)
    turn: dict[int, int] = {}  # Even turns are onnxruntime's, and odd ones the compiled code's.
    try:
        for i in networkx.topological_sort(graph):
            earliest = max((turn[source] for source in sources[i]), default=0)
            turn[i] = earliest + (earliest % 2 == is_outside[i])
    except networkx.NetworkXUnfeasible:
        stuck = next(nodes[0] for i, nodes in enumerate(groups) if i not in turn)
        raise GraphError(
            f"the marks form a cycle of clusters at or before {describe(stuck)}; mark it again"
        ) from None
    return [groups[i] for i in networkx.lexicographical_topological_sort(graph, key=lambda i: (turn[i], i))]
