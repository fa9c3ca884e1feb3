"""Which If, Loop and Scan nodes to cut inside. The others stay whole, as one node of a cluster or one fallback."""

from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from passes.clustering import costs
from passes.clustering.candidates import Candidates, Refusal
from passes.clustering.live import describe, live_nodes
from passes.clustering.options import ClusteringOptions
from passes.graph.control import is_control, named_bodies, turns_of
from passes.graph.edges import constant_of, nested_nodes, operands
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis

_WORTH_A_KERNEL = 4096
"""Elements of a product's weight. The farm's own kernels are not used inside a control that is compiled whole."""
_UNBATCHED_SCAN = 9


def controls_to_enter(
    model: ir.Model,
    shapes: ShapeAnalysis,
    refusal: Refusal,
    options: ClusteringOptions,
    further_reason: Callable[[ir.Node], str | None] = lambda _: None,
) -> dict[ir.Node, str]:
    """Each with its reason, the outer ones first. `further_reason` is asked where the graph alone gives none."""
    candidates = Candidates(model, refusal, options)

    @cache
    def reason(node: ir.Node) -> str | None:
        if not is_control(node) or candidates.is_opted_out(node) or not _can_enter(node, model, shapes):
            return None
        held = [inner for inner in nested_nodes(node) if inner.op_type not in ("Constant", "Identity")]
        if refused := candidates.standing(node).refusal:
            leaves = [candidates.standing(inner).refusal for inner in held if not is_control(inner)]
            leaves += ["opted out" for inner in held if is_control(inner) and candidates.is_opted_out(inner)]
            if any(leaves) and leaves.count(None) < options.min_cluster_size:
                return None
            return f"it {refused}" if refused.startswith("holds ") else refused
        if len(held) > options.largest or costs.node_costs(model, [node])[0] >= costs.COMPILE_START:
            return "it is large"
        if product := next(filter(_has_large_weight, held), None):
            return f"it holds {describe(product)}, which has a large weight"
        if _changes_shapes(node, shapes):
            return "the shape of a carried value changes"
        entered = next(filter(reason, held), None)
        return further_reason(node) or (
            f"it holds {describe(entered)}, which is cut inside" if entered else None
        )

    found: dict[ir.Node, str] = {}
    pending = [model.graph]
    for graph in pending:
        for node in live_nodes(graph) if any(map(is_control, graph)) else ():
            if is_control(node) and (why := reason(node)):
                found[node] = why
                pending += named_bodies(node)
    return found


def _can_enter(node: ir.Node, model: ir.Model, shapes: ShapeAnalysis) -> bool:
    """A malformed node is left to onnxruntime, which will say what is wrong."""
    names = ("then_branch", "else_branch") if node.op_type == "If" else ("body",)
    if not all(name in node.attributes for name in names):
        return False
    if node.op_type == "If":
        return all(len(body.outputs) == len(node.outputs) and not body.inputs for body in named_bodies(node))
    turns = turns_of(node)
    if node.op_type == "Scan" and (model.opset_imports.get("", 0) < _UNBATCHED_SCAN or not turns):
        return False
    if turns is None or (node.op_type == "Scan" and not turns.scanned):
        return False
    infos = [(rows.axis, shapes.info(rows.whole)) for rows in (*turns.scanned, *turns.stacked)]
    return all(info.dtype is not None and (info.shape or not axis) for axis, info in infos)


def _has_large_weight(node: ir.Node) -> bool:
    weights = map(constant_of, operands(node)) if record_of(node).has(Trait.CONTRACTION) else ()
    return any(weight is not None and weight.size >= _WORTH_A_KERNEL for weight in weights)


def _changes_shapes(node: ir.Node, shapes: ShapeAnalysis) -> bool:
    turns = turns_of(node)
    carried = turns.carried if turns else ()
    return any(shapes.info(each.first).shape != shapes.info(each.current).shape for each in carried)
