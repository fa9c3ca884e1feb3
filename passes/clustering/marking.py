"""The pass: candidates, repeats, growing, splitting, marks."""

from collections.abc import Container, Hashable, Iterator

import onnx_ir as ir

from passes.clustering import marks
from passes.clustering.candidates import Candidates, Refusal, Standing
from passes.clustering.dataflow import NONE, Dataflow, dataflow_of
from passes.clustering.growing import grow, is_counted
from passes.clustering.live import describe, live_nodes
from passes.clustering.options import ClusteringOptions
from passes.clustering.regions import Region, main_region
from passes.clustering.repeats import Repeats
from passes.clustering.splitting import at_routers, halve, split
from passes.graph.collector import collector_paused
from passes.shapes import ShapeAnalysis

_ENTERED = Standing("its bodies are cut", is_entered=True)


def mark_for_compilation(
    model: ir.Model, shapes: ShapeAnalysis, refusal: Refusal, options: ClusteringOptions
) -> None:
    """Marks each live node of the main graph with its cluster, or with why it is outside compilation.

    `refusal` gives the back end's reason not to take one node. It is asked about the nodes inside bodies
    and functions too, and not about a call itself. Earlier results are replaced, and the graph is left as
    it is. Raises `GraphError` for a cycle or a recursive function.
    """
    mark_region(model, main_region(model), (), shapes, refusal, options)


@collector_paused()
def mark_region(
    model: ir.Model,
    region: Region,
    entered: Container[ir.Node],
    shapes: ShapeAnalysis,
    refusal: Refusal,
    options: ClusteringOptions,
) -> None:
    """The same for any region. The controls that are `entered` stand alone, marked as outside compilation."""
    live = live_nodes(region.graph, region.results)
    candidates = Candidates(model, refusal, options)
    flow = dataflow_of(model, live, region.results)
    standings = [_ENTERED if node in entered else candidates.standing(node) for node in flow.nodes]
    standings = _fuelled(flow, standings, options.fuel)
    repeats = Repeats(flow)
    if options.find_repeats:
        repeats.find(standings, shapes, options.largest)

    outside = {node: each.refusal for node, each in zip(flow.nodes, standings, strict=True) if each.refusal}
    homes: dict[ir.Node, Hashable] = {}
    reasons: dict[ir.Node, str] = {}
    glued_to = dict(sorted(flow.glue))
    for units, part in _parts(repeats):
        for nodes, scope, reason in grow(flow, standings, units, options.min_cluster_size):
            if reason is not None:
                outside.update((flow.nodes[node], reason) for node in nodes)
                continue
            routed = at_routers(flow, nodes)
            pieces = [piece for each in routed for piece in split(flow, glued_to, each, options.largest)]
            if options.max_cluster_size is None:
                pieces = [half for piece in pieces for half in halve(flow, glued_to, piece)]
            for number, piece in enumerate(pieces, 1):
                why = part + (f'; scope "{scope}"' if scope else "")
                cause = "max_cluster_size" if len(pieces) > len(routed) else "cut at a router"
                why += f"; piece {number} of {len(pieces)} ({cause})" if len(pieces) > 1 else ""
                for node in piece:
                    homes[flow.nodes[node]] = piece[0]
                    reasons[flow.nodes[node]] = why + _own_reason(flow, standings, node)
    homes.update((node, node) for node in outside)

    _erase(region.graph)
    ordered = marks.in_run_order({node: homes[node] for node in live if node in homes}, live)
    _write(ordered, outside, reasons)
    if len(homes) < len(live):
        _place_constants(ordered, live, candidates)


def _fuelled(flow: Dataflow, standings: list[Standing], fuel: int | None) -> list[Standing]:
    """Refuses every candidate after the first `fuel`."""
    if fuel is None:
        return standings
    spent = 0
    for node, standing in enumerate(standings):
        if standing.refusal is None:
            if spent >= fuel:
                standings[node] = standing._replace(refusal=f"out of fuel after {fuel} nodes")
            spent += is_counted(flow, node)
    return standings


def _parts(repeats: Repeats) -> Iterator[tuple[list[list[int]], str]]:
    """The parts to cluster apart: each block by itself, so that all come out alike, then the whole graph."""
    for family, blocks in enumerate(repeats.families, 1):
        for number, block in enumerate(blocks, 1):
            yield [[node] for node in block], f"block {number} of {len(blocks)} of repeat {family}"
    units: dict[int, list[int]] = {}
    for node, turn in enumerate(repeats.turn):
        units.setdefault(turn, []).append(node)
    yield [units[turn] for turn in sorted(units)], "in no repeat, and joined to all that it can run with"


def _own_reason(flow: Dataflow, standings: list[Standing], node: int) -> str:
    forced = "; forced" if standings[node].forced else ""
    leader = flow.leaders[node]
    return forced if leader == NONE else f"{forced}; prepares an operand of {describe(flow.nodes[leader])}"


def _erase(graph: ir.Graph) -> None:
    for node in graph:
        if metadata := node.metadata_props:
            for key in (marks.CLUSTER, marks.WHY, marks.OUTSIDE):
                metadata.pop(key, None)


def _write(ordered: list[list[ir.Node]], outside: dict[ir.Node, str], reasons: dict[ir.Node, str]) -> None:
    for node, reason in outside.items():
        node.metadata_props[marks.OUTSIDE] = reason
    for number, nodes in enumerate(nodes for nodes in ordered if nodes[0] not in outside):
        for node in nodes:
            node.metadata_props.update({marks.CLUSTER: str(number), marks.WHY: reasons[node]})


def _place_constants(
    ordered: list[list[ir.Node]], live: dict[ir.Node, list[ir.Value]], candidates: Candidates
) -> None:
    """Puts each Constant node with the first of its readers to run."""
    placed: set[ir.Node | None] = {None, *(node for nodes in ordered for node in nodes)}
    for reader in (node for nodes in ordered for node in nodes):
        for constant in (value.producer() for value in live[reader]):
            if constant is None or constant in placed or constant not in live:
                continue
            placed.add(constant)
            refusal = candidates.standing(constant).refusal
            if refusal is None and marks.CLUSTER in reader.metadata_props:
                constant.metadata_props[marks.CLUSTER] = reader.metadata_props[marks.CLUSTER]
                constant.metadata_props[marks.WHY] = f"an operand of {describe(reader)}"
            else:
                constant.metadata_props[marks.OUTSIDE] = refusal or f"an operand of {describe(reader)}"
