"""Cuts a prepared graph into clusters, and nodes outside compilation."""

from collections.abc import Sequence
from dataclasses import fields

import onnx_ir as ir

from farm.manifest.options import Options
from farm.planning.constant_folding import fold_constants
from farm.planning.placed import Outside
from farm.planning.prepare import VariantGraph
from passes.assumptions.agreements import may_broadcast_unforeseen
from passes.clustering import ClusteringOptions, clusters_of, mark_for_compilation, marks
from passes.clustering.growing import NOT_WORTH_COMPILING
from passes.runner import PassRunner
from workers import backend


def cut(graph: VariantGraph, options: Options, runner: PassRunner) -> list[Sequence[ir.Node] | Outside]:
    """In an order in which they can run."""
    clustering = ClusteringOptions(**{f.name: getattr(options, f.name) for f in fields(ClusteringOptions)})

    def refusal(node: ir.Node) -> str | None:
        reason = backend.refusal(node, graph.shapes)
        is_in_doubt = reason is None and graph.shapes.has_data_dependent_sizes()
        if is_in_doubt and may_broadcast_unforeseen(node, graph.shapes, graph.dynamic_inputs):
            return "the data decide whether one of its dims broadcasts, so no guard could tell beforehand"
        return reason

    while True:
        with runner.running("mark_for_compilation", graph.model):
            for node in graph.model.graph:
                # One that folding left gives an output its name. It is no reason to involve onnxruntime.
                if node.op_type == "Identity":
                    node.metadata_props.setdefault(marks.FORCE, "true")
            mark_for_compilation(graph.model, graph.shapes, refusal, clustering)
            clusters = clusters_of(graph.model)
            refused = [each.nodes[0] for each in clusters if each.reason and refusal(each.nodes[0])]
        if not fold_constants(graph, refused, runner):
            return [
                each.nodes
                if each.reason is None
                else Outside(each.nodes[0], each.reason, not each.reason.startswith(NOT_WORTH_COMPILING))
                for each in clusters
            ]
