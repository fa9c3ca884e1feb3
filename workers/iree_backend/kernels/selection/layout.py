"""Ops that only rearrange elements. Most move no data, because a kernel reads their operand through another view."""

import itertools
from collections.abc import Callable
from functools import partial

from passes.graph.edges import constant_of
from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, extremum, product
from workers.iree_backend.kernels.families.joining import Joining
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View, inverse, static

_MOST_PARTS = 6
_REPEATING = (
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
)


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


def _upsample(node: Reading) -> Term:
    """To the nearest, by powers of two, where no rounding of a coordinate can choose another element."""
    rounding = (
        node.attribute("coordinate_transformation_mode", "half_pixel"),
        node.attribute("nearest_mode", "round_prefer_floor"),
    )
    if node.attribute("mode", "nearest") != "nearest" or rounding not in _REPEATING or node.attribute("axes"):
        raise UnfitError("it does not just repeat elements")
    before, scales = node.shape_of(0), constant_of(node.value(2)) if node.has(2) else None
    factors = [after // size for size, after in zip(before, node.shape, strict=True)]
    stated = scales.numpy().tolist() if scales is not None and scales.size else None
    if not all(each.constant in (1, 2, 4, 8) for each in factors) or stated not in (
        None,
        [f.constant for f in factors],
    ):
        raise UnfitError("its factors are not small powers of two")
    if (stated is None and not node.has(3)) or node.attribute(
        "keep_aspect_ratio_policy", "stretch"
    ) != "stretch":
        raise UnfitError("its factors are not known")
    pairs = [size for pair in zip(before, factors, strict=True) for size in pair]
    apart = [ONE if place % 2 else size for place, size in enumerate(pairs)]
    return node.term(0).reshaped(apart).broadcast(pairs).reshaped(node.shape)


def _concat(node: Reading) -> View:
    """Only along the axis that a kernel's result has innermost."""
    positions, shape, axis = (
        range(len(node.node.inputs)),
        node.shape,
        node.attribute("axis") % len(node.shape),
    )
    parts = [as_float(node.term(position)) for position in positions]
    made = [view for part in parts for view in part.views() if view.buffer.source is None]
    if len(parts) > _MOST_PARTS or not made or any(view.stride(axis) not in (ZERO, ONE) for view in made):
        raise UnfitError("IREE copies it as well")
    node.require_kernel_before(*parts)
    order = [*(each for each in made[0].order() or range(len(shape)) if each != axis), axis]
    rows, widths = product(shape[each] for each in order[:-1]), [node.shape_of(at)[axis] for at in positions]
    kernel = Joining(
        cpu=node.planner.cpu,
        rows=rows,
        columns=shape[axis],
        parts=tuple(
            (part.transposed(order).reshaped((rows, width)), static(width)[0])
            for part, width in zip(parts, widths, strict=True)
        ),
        total=Term("total", FLOAT),
    )
    joined = node.planner.add(kernel, kernel.total, [shape[each] for each in order])
    return node.computed(load(joined.transposed(inverse(order))))


def _part(term: Term, axis: int, start: Expr, size: Expr, step: int = 1) -> Term:
    return term.mapped(partial(View.sliced, axis=axis, start=start, size=size, step=step))


REARRANGING: dict[str, Callable[[Reading], Term]] = {
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
        lambda node: node.term(0).reshaped(node.shape),
    ),
    "Resize": _upsample,
    "Expand": lambda node: node.term(0).broadcast(node.shape),
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": _transpose,
}
RULES: dict[str, Rule] = {**REARRANGING, "Concat": _concat, "Split": _split}
