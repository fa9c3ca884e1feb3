"""Ops that move no data, once a kernel reads their operand through another view."""

import itertools
from functools import partial

from passes.shapes import Expr
from passes.shapes.expr import ZERO, extremum
from workers.iree_backend.kernels.selection.reading import Reading, Rule
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View


def _transpose(node: Reading) -> Term:
    return node.term(0).transposed(node.attribute("perm") or range(len(node.shape))[::-1])


def _slice(node: Reading) -> Term:
    term, before, starts = node.term(0), node.shape_of(0), node.integers(1)
    axes = node.numbers(3) if node.has(3) else range(len(starts))
    steps = node.numbers(4) if node.has(4) else [1] * len(starts)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        if step < 1 or not (start.is_known_nonnegative() or (-start - 1).is_known_nonnegative()):
            raise UnfitError("it runs backwards, or its start may count from either end")
        first = start if start.is_known_nonnegative() else extremum("max", [start + before[axis], 0])
        term = _part(term, axis % len(before), first, node.shape[axis], step)
    return term


def _split(node: Reading) -> list[Term]:
    axis = node.attribute("axis", 0) % len(node.shape)
    sizes = [node.known.shape(value)[axis] for value in node.node.outputs]
    starts = itertools.accumulate(sizes, initial=ZERO)
    return [_part(node.term(0), axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _gather(node: Reading) -> Term:
    """Of one known index."""
    axis = node.attribute("axis", 0) % len(node.shape_of(0))
    size, indices = node.shape_of(0)[axis], node.numbers(1)
    if len(indices) != 1 or (size.constant and not -size.constant <= indices[0] < size.constant):
        raise UnfitError("it is no slice")
    return _part(node.term(0), axis, size * (indices[0] < 0) + indices[0], Expr.of(1)).reshaped(node.shape)


def _part(term: Term, axis: int, start: Expr, size: Expr, step: int = 1) -> Term:
    return term.mapped(partial(View.sliced, axis=axis, start=start, size=size, step=step))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
        lambda node: node.term(0).reshaped(node.shape),
    ),
    "Expand": lambda node: node.term(0).broadcast(node.shape),
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
