"""Cuts a prepared graph into clusters, nodes outside compilation, and controls whose bodies are cut in turn."""

from collections.abc import Iterator, Mapping
from functools import partial

import onnx_ir as ir

from passes.clustering import ClusteringOptions, marks
from passes.clustering.entering import controls_to_enter
from passes.clustering.growing import NOT_WORTH_COMPILING
from passes.clustering.live import describe, live_nodes
from passes.clustering.marking import mark_region
from passes.clustering.regions import Region, main_region, regions_of
from passes.folding.bodies import make_plain
from passes.folding.editor import Editor
from passes.graph.edges import bodies, nested_nodes
from passes.needs import needs_of
from passes.needs.agreements import may_broadcast_unforeseen
from passes.runner import PassRunner
from workers import backend
from workers.planning.cutting.placed import Entered, Outside
from workers.planning.preparing.constant_folding import fold_constants
from workers.planning.preparing.prepare import VariantGraph

Cut = tuple[ir.Node, ...] | Outside | Entered


def cut(graph: VariantGraph, clustering: ClusteringOptions, runner: PassRunner) -> list[Cut]:
    """In an order in which they can run."""
    while True:
        with runner.running("mark_for_compilation", graph.model):
            entered = _enter(graph, clustering)
            cuts = list(_cut(graph, main_region(graph.model), entered, clustering))
            outside = (each.node for each in cuts if isinstance(each, Outside))
            refused = [node for node in outside if _refusal(graph, node)]
        if not fold_constants(graph, refused, runner):
            return cuts


def _refusal(graph: VariantGraph, node: ir.Node) -> str | None:
    reason = backend.refusal(node, graph.shapes)
    is_in_doubt = reason is None and graph.shapes.has_data_dependent_sizes()
    if is_in_doubt and may_broadcast_unforeseen(node, graph.shapes, graph.dynamic_inputs):
        return "the data decide whether one of its dims broadcasts, so no guard could tell beforehand"
    return reason


def _enter(graph: VariantGraph, options: ClusteringOptions) -> dict[ir.Node, str]:
    guarded = {branch for tie in graph.branch_inputs.ties for branch in tie.branches}

    def further_reason(node: ir.Node) -> str | None:
        if node in graph.to_enter:
            return graph.to_enter[node]
        if not guarded.isdisjoint(bodies(node)):
            return "only a branch reads some inputs"
        needy = next((inner for inner in nested_nodes(node) if needs_of(inner, graph.shapes)), None)
        return None if needy is None else f"it holds {describe(needy)}, which needs a guard"

    entered = controls_to_enter(graph.model, graph.shapes, partial(_refusal, graph), options, further_reason)
    if entered:
        editor, seen = (
            Editor(graph.model),
            {value.name or "" for node in graph.model.graph for value in node.outputs},
        )
        for node in entered:
            make_plain(node, graph.shapes, editor, seen)
        graph.shapes.reset()
    return entered


def _cut(
    graph: VariantGraph, region: Region, entered: Mapping[ir.Node, str], options: ClusteringOptions
) -> Iterator[Cut]:
    for node in region.graph:
        # One that folding left gives an output its name. It is no reason to involve onnxruntime.
        if node.op_type == "Identity":
            node.metadata_props.setdefault(marks.FORCE, "true")
    mark_region(graph.model, region, entered, graph.shapes, partial(_refusal, graph), options)
    for each in marks.clusters_among(live_nodes(region.graph, region.results)):
        node = each.nodes[0]
        if node in entered:
            regions = regions_of(node, graph.shapes)
            yield Entered(node, tuple(regions), entered[node])
            for inner in regions:
                yield from _cut(graph, inner, entered, options)
        elif each.reason is None:
            yield each.nodes
        else:
            yield Outside(node, each.reason, not each.reason.startswith(NOT_WORTH_COMPILING))
