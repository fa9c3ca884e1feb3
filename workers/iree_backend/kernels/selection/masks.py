"""A mask of attention as a term over what it is made of, so that no tensor has an element for each query and key."""

import contextlib
from dataclasses import replace

import onnx_ir as ir

from workers.iree_backend.kernels.selection import layout
from workers.iree_backend.kernels.selection.elementwise import FORMULAS
from workers.iree_backend.kernels.selection.reading import Knowledge, Reading, follows_kernel
from workers.iree_backend.kernels.writing.terms import BOOL, Term, apply, number, walk
from workers.iree_backend.kernels.writing.views import Shape, UnfitError

_MOST_TERMS = 48
_CHEAP = ("Add", "And", "Cast", "Mul", "Not", "Or", "Sub", "Where")
_ON_POSITIONS = {
    **{"Add": "add", "Sub": "sub", "Equal": "eq"},
    **{"Less": "slt", "LessOrEqual": "sle", "Greater": "sgt", "GreaterOrEqual": "sge"},
}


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
        term = _term(Reading(node, replace(known, terms=known.terms | operands)))
        if sum(1 for _ in walk([term])) <= _MOST_TERMS:
            return term
    return loaded


def _term(node: Reading) -> Term:
    op = node.node.op_type
    if op == "ConstantOfShape":
        filler = node.attribute("value")
        return number(0 if filler is None else filler.numpy().item(), node.dtype)
    if op == "Pad" and not any(node.numbers(1)):
        return node.term(0)
    if op in layout.REARRANGING:
        return layout.REARRANGING[op](node)
    if op in _ON_POSITIONS and node.term(0).dtype == ir.DataType.INT64:
        operands = (node.term(position).broadcast(node.shape) for position in (0, 1))
        return apply(_ON_POSITIONS[op], *operands, result=BOOL if node.dtype == BOOL else None)
    if op not in _CHEAP:
        raise UnfitError("it costs more than a load")
    return FORMULAS[op](node).narrowed(node.dtype)
