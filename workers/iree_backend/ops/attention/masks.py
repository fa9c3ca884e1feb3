"""A mask of attention as a term over what it is made of, so that no tensor has an element for each query and key."""

import contextlib
from dataclasses import replace

import onnx_ir as ir

from workers.iree_backend.kernels.writing.terms import Term, apply, number, walk
from workers.iree_backend.kernels.writing.views import Shape, UnfitError
from workers.iree_backend.mlir.elements import BOOL, INT64
from workers.iree_backend.ways.kernels import AsTerm, AsView, KernelSite, Knowledge, follows_kernel

_MOST_TERMS = 48


def spelt_out(known: Knowledge, value: ir.Value, square: Shape, depth: int = 12) -> Term:
    """`square` has the numbers of queries and of keys. What is smaller than that is loaded."""
    node, loaded = value.producer(), known.term(value)
    if (
        node is None
        or node.domain
        or not depth
        or known.shape(value)[-2:] != square
        or follows_kernel(loaded)
    ):
        return loaded
    with contextlib.suppress(UnfitError):
        operands = {each: spelt_out(known, each, square, depth - 1) for each in node.inputs if each}
        term = _term(KernelSite(node, replace(known, terms=known.terms | operands)))
        if sum(1 for _ in walk([term])) <= _MOST_TERMS:
            return term
    return loaded


def _term(site: KernelSite) -> Term:
    op = site.node.op_type
    if op == "ConstantOfShape":
        filler = site.attribute("value")
        return number(0 if filler is None else filler.numpy().item(), site.result_type)
    if op == "Pad" and not any(site.numbers(1)):
        return site.term(0)
    if view := site.entry.way(AsView):
        return view.rule(site)
    way = site.entry.way(AsTerm)
    if way and way.on_positions and site.term(0).dtype == INT64:
        operands = (site.term(position).broadcast(site.result_shape) for position in (0, 1))
        return apply(way.on_positions, *operands, result=BOOL if site.result_type == BOOL else None)
    if not (way and way.in_masks):
        raise UnfitError("it costs more than a load")
    return way.term(site).narrowed(site.result_type)
