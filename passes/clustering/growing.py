"""Grows clusters along edges, keeps those that are worth a compile, and packs independent ones together."""

from typing import NamedTuple

from passes.clustering.candidates import Standing
from passes.clustering.contraction import Contraction
from passes.clustering.dataflow import NONE, Dataflow
from passes.graph.edges import bodies
from passes.ops import Trait, record_of

# A merge that one round refuses can become possible once the clusters on the other path have merged.
_ROUNDS = 3
_PROLOGUE, _AFTER_A_BLOCK = 1, 2
NOT_WORTH_COMPILING = ("it computes nothing", "its cluster is below min_cluster_size")
"""How the reason starts for a node that falls back only because its neighbours do."""


class Grown(NamedTuple):
    """Nodes, producers first. They are to be compiled unless there is a `refusal`."""

    nodes: list[int]
    scope: str | None
    refusal: str | None


def is_counted(flow: Dataflow, node: int) -> bool:
    return flow.nodes[node].op_type not in ("Constant", "Identity")


def grow(flow: Dataflow, standings: list[Standing], units: list[list[int]], smallest: int) -> list[Grown]:
    """Clusters the candidates among `units`, which are in a topological order.

    A unit is one node, or a repeated block. A block is closed: it takes in nothing and is not returned.
    """
    is_open = [len(unit) == 1 and standings[unit[0]].refusal is None for unit in units]
    scopes = [standings[unit[0]].scope for unit in units]
    if all(is_open) and len(set(scopes)) == 1:
        nodes = [node for (node,) in units]
        return [Grown(nodes, scopes[0], _refusals(flow, standings, [nodes], smallest)[0])]

    unit_of = {node: i for i, unit in enumerate(units) for node in unit}
    edges = [
        (i, unit_of[reader])
        for i, unit in enumerate(units)
        for node in unit
        for reader in flow.readers[node]
        if unit_of.get(reader, i) != i
    ]
    graph = Contraction(len(units), edges)
    open_edges = [(source, target) for source, target in edges if is_open[source] and is_open[target]]
    _contract(graph, scopes, _eras(graph, units), _by_priority(flow, units, open_edges))

    members: dict[int, list[int]] = {}
    for i in range(len(units)):
        if is_open[i]:
            members.setdefault(graph.find(i), []).append(i)
    grown = [[units[i][0] for i in held] for held in members.values()]
    refusals = dict(zip(members, _refusals(flow, standings, grown, smallest), strict=True))
    # Clusters at one depth have no path between them, and one compile costs less than several.
    packed: dict[tuple[int, str | None, str | None], list[int]] = {}
    depth: dict[int, int] = {}
    for cluster in graph.in_order():
        depth[cluster] = 1 + max((depth[each] for each in graph.predecessors[cluster]), default=0)
        if cluster in members:
            packed.setdefault((depth[cluster], scopes[cluster], refusals[cluster]), []).extend(
                members[cluster]
            )
    return [
        Grown([units[i][0] for i in sorted(held)], scope, refusal)
        for (_, scope, refusal), held in packed.items()
    ]


def _by_priority(
    flow: Dataflow, units: list[list[int]], edges: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Followers with their leaders, then edges into Shape and Size, then the rest; consumers first."""

    def priority(edge: tuple[int, int]) -> tuple[int, int, int]:
        (source,), (target,) = units[edge[0]], units[edge[1]]
        is_measured = record_of(flow.nodes[target]).has(Trait.MEASURES) and flow.leaders[target] == NONE
        return 0 if flow.leaders[source] != NONE else 1 if is_measured else 2, -edge[0], edge[1]

    return sorted(edges, key=priority)


def _eras(graph: Contraction, units: list[list[int]]) -> list[int]:
    """What blocks read and no block feeds belongs to the prologue, even if an edited layer reads it first."""
    eras: list[int] = []
    for i, unit in enumerate(units):
        if len(unit) > 1 or any(eras[each] == _AFTER_A_BLOCK for each in graph.predecessors[i]):
            eras.append(_AFTER_A_BLOCK)
        else:
            eras.append(_PROLOGUE if any(len(units[each]) > 1 for each in graph.successors[i]) else 0)
    return eras


def _contract(
    graph: Contraction, scopes: list[str | None], eras: list[int], edges: list[tuple[int, int]]
) -> None:
    for _ in range(_ROUNDS):
        refused: dict[tuple[int, int], None] = {}
        for edge in edges:
            source, target = graph.find(edge[0]), graph.find(edge[1])
            if source == target or (source, target) in refused:
                continue
            scope = scopes[source] or scopes[target]
            era = eras[source] | eras[target]
            if scopes[target] not in (None, scope) or era == _PROLOGUE | _AFTER_A_BLOCK:
                continue
            if (merged := graph.contract(source, target)) is None:
                refused[source, target] = None
            else:
                scopes[merged], eras[merged] = scope, era
        if len(refused) == len(edges):
            return
        edges = list(refused)


def _refusals(
    flow: Dataflow, standings: list[Standing], clusters: list[list[int]], smallest: int
) -> list[str | None]:
    """For each cluster, why it is not worth compiling, if it is not."""

    def size(nodes: list[int]) -> int:
        return sum(is_counted(flow, node) for node in nodes)

    def around(nodes: list[int]) -> set[int]:
        return {each for node in nodes for each in (*flow.sources[node], *flow.readers[node])} - {NONE}

    def is_in_doubt(nodes: list[int]) -> bool:
        if size(nodes) >= max(smallest, 1) or any(
            standings[n].forced or bodies(flow.nodes[n]) for n in nodes
        ):
            return False
        return size(nodes) == 0 or any(standings[each].falls_back for each in around(nodes))

    in_doubt = {node for nodes in clusters if is_in_doubt(nodes) for node in nodes}

    def refusal(nodes: list[int]) -> str | None:
        if nodes[0] not in in_doubt or not all(
            standings[each].falls_back for each in around(nodes) - in_doubt
        ):
            return None
        idle, small = NOT_WORTH_COMPILING
        if size(nodes) == 0:
            return f"{idle}, and borders no cluster that is kept"
        return f"{small} ({smallest}), and borders none that is kept"

    return list(map(refusal, clusters))
