"""Replaces nodes with other ONNX nodes."""

import contextlib

import onnx_ir as ir

from passes.folding import fold_shapes
from passes.folding.editor import Editor, discard
from passes.ops import op_name
from passes.opsets.expansion import expand_functions
from passes.opsets.upgrade import OLDEST_OPSET
from passes.opsets.widening import widen_float16
from passes.shapes import ShapeAnalysis
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.ops import entry_of
from workers.iree_backend.ways.rewrites import FunctionBody, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site


def rewrite(
    model: ir.Model, shapes: ShapeAnalysis, kind: type[Rewrite] = Rewrite, *, has_doubles: bool = False
) -> None:
    """Inlines function bodies, and applies each rewrite of this `kind`."""
    _inline_bodies(model, shapes)
    _apply(kind, model, shapes, has_doubles=has_doubles)
    # The planner has widened the model's own ops. This is for those that a rewrite has made.
    if widen_float16(model, shapes):
        shapes.reset()


def _inline_bodies(model: ir.Model, shapes: ShapeAnalysis) -> None:
    """A body may hold further ops that have one."""
    while True:
        calls = []
        for node in model.graph.all_nodes():
            with contextlib.suppress(UnfitError):
                calls.append(
                    entry_of(node).attempt(FunctionBody, Site(node, shapes, model.opset_imports[""]))
                )
        if not calls or not expand_functions(model, shapes, calls):
            return
        fold_shapes(model)
        shapes.reset()


def _apply(kind: type[Rewrite], model: ir.Model, shapes: ShapeAnalysis, *, has_doubles: bool) -> None:
    """What a rewrite makes is rewritten in its turn, unless it is of the op that it replaces."""
    editor, waiting = Editor(model), list(model.graph.all_nodes())[::-1]
    while waiting:
        node = waiting.pop()
        site = RewriteSite(node, shapes, editor, has_doubles=has_doubles)
        try:
            if site.opset < OLDEST_OPSET:
                raise UnfitError("rewrites are written in the forms of recent opsets")
            results = entry_of(node).attempt(kind, site)
        except UnfitError:
            _name_skipped_outputs(node, editor)
            continue
        for old, new in zip(
            node.outputs, [results] if isinstance(results, ir.Value) else results, strict=False
        ):
            if new is not None:
                _replace(old, new, site)
        discard(node)
        waiting += [made for made in reversed(site.made) if op_name(made) != op_name(node)]


def _replace(old: ir.Value, new: ir.Value, site: RewriteSite) -> None:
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
