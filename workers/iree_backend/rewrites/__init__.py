"""Exact rewrites of ops that IREE refuses or gets wrong into ops that it handles."""

import onnx_ir as ir

from passes.folding import fold_shapes
from passes.folding.editor import Editor, detach
from passes.opsets.expansion import expand_functions
from passes.opsets.upgrade import OLDEST_OPSET
from passes.opsets.widening import widen_float16
from passes.shapes import ShapeAnalysis
from passes.shards.positions import op_name
from workers.iree_backend.rewrites import (
    arithmetic,
    contrib,
    contrib_quantised,
    fused_attention,
    grouped_attention,
    layout,
    norms,
    ordering,
    packed,
    pools,
    products,
    quantised,
    recurrent,
    reductions,
    scatters,
    spatial,
    spectra,
)
from workers.iree_backend.rewrites.deciding import is_decided_by_data
from workers.iree_backend.rewrites.site import Rewrite, Site

_FUSED = (
    contrib.REWRITES
    | contrib_quantised.REWRITES
    | fused_attention.REWRITES
    | recurrent.REWRITES
    | spectra.REWRITES
)
REWRITES: dict[str, Rewrite] = _FUSED | {
    op: rewrite
    for family in (
        arithmetic,
        grouped_attention,
        layout,
        norms,
        ordering,
        packed,
        pools,
        products,
        quantised,
        reductions,
        scatters,
        spatial,
    )
    for op, rewrite in family.REWRITES.items()
}

# IREE refuses most forms of these. Waiting for that would cost a bisection, and the fusion with neighbours.
_EXPANDED = frozenset(
    {
        *("Attention", "CausalConvWithState", "FlexAttention", "LinearAttention", "RotaryEmbedding", "Swish"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "CenterCropPad"),
    }
)


def standardise(model: ir.Model, shapes: ShapeAnalysis) -> None:
    """Only spells out the ops that stand for several plain ones, so that patterns have fewer forms to match."""
    _expand(model, shapes)
    _apply(_FUSED, model, shapes, Editor(model), has_doubles=False)
    _widen(model, shapes)


def rewrite_for_iree(model: ir.Model, shapes: ShapeAnalysis, *, has_doubles: bool = False) -> None:
    _expand(model, shapes)
    _apply(REWRITES, model, shapes, Editor(model), has_doubles=has_doubles)
    _widen(model, shapes)


def _widen(model: ir.Model, shapes: ShapeAnalysis) -> None:
    """The planner has widened the model's own ops. This is for those that a rewrite has made."""
    if widen_float16(model, shapes):
        shapes.reset()


def _expand(model: ir.Model, shapes: ShapeAnalysis) -> None:
    while nodes := [node for node in model.graph.all_nodes() if op_name(node) in _EXPANDED]:
        if not expand_functions(model, shapes, nodes):
            break
        fold_shapes(model)
        shapes.reset()


def _apply(
    table: dict[str, Rewrite], model: ir.Model, shapes: ShapeAnalysis, editor: Editor, *, has_doubles: bool
) -> None:
    """What a rewrite makes is rewritten in its turn, unless it is of the op that it replaces."""
    # The rewrites are written in the forms of recent opsets.
    table = table if editor.opset >= OLDEST_OPSET else {}
    waiting = list(model.graph.all_nodes())[::-1]
    while waiting:
        node = waiting.pop()
        site = Site(node, shapes, editor, has_doubles)
        rewrite = table.get(op_name(node))
        if rewrite is None or is_decided_by_data(site) or (results := rewrite(site)) is None:
            _name_skipped_outputs(node, editor)
            continue
        for old, new in zip(
            node.outputs, [results] if isinstance(results, ir.Value) else results, strict=False
        ):
            if new is not None:
                _replace(old, new, site)
        assert node.graph is not None
        detach(node)
        node.graph.remove(node)
        waiting += [made for made in reversed(site.made) if op_name(made) != op_name(node)]


def _replace(old: ir.Value, new: ir.Value, site: Site) -> None:
    if old.is_graph_output():
        (new,) = site.op_with_outputs(1, "Identity", new)
        new.name = old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _name_skipped_outputs(node: ir.Node, editor: Editor) -> None:
    """The importer takes an empty name for a value."""
    while len(node.outputs) > 1 and not node.outputs[-1].name:
        node.resize_outputs(len(node.outputs) - 1)
    for output in node.outputs:
        output.name = output.name or editor.names.take("skipped")
