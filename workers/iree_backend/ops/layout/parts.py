"""Ops that take a tensor apart, or put one together."""

import itertools
from collections.abc import Sequence
from functools import partial

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.families.joining import Joining
from workers.iree_backend.kernels.families.kernel import STACK_BYTES
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View, inverse, static
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float, is_laid_out
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import FunctionBody

_MOST_PARTS = 25
"""In one kernel, which leaves it a few buffers for the nodes that follow."""


def part_of(term: Term, axis: int, start: Expr, size: Expr, step: int = 1) -> Term:
    return term.mapped(partial(View.sliced, axis=axis, start=start, size=size, step=step))


def _split_views(site: KernelSite) -> list[Term]:
    axis = site.attribute("axis", 0) % len(site.result_shape)
    sizes = [site.knowledge.shape(value)[axis] for value in site.node.outputs]
    starts = itertools.accumulate(sizes, initial=ZERO)
    return [part_of(site.term(0), axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _concat_kernel(site: KernelSite) -> View:
    """Only along the axis that a kernel's result has innermost."""
    positions, shape = range(len(site.node.inputs)), site.result_shape
    axis, parts = (
        site.attribute("axis") % len(shape),
        [as_float(site.term(position)) for position in positions],
    )
    site.require_kernel_before(*parts)
    made = [view for part in parts for view in part.views() if is_laid_out(view)]
    if any(view.stride(axis) not in (ZERO, ONE) for view in made) or 4 * static(shape[axis])[0] > STACK_BYTES:
        raise UnfitError("IREE copies it as well")
    order = [*(each for each in made[0].order() or range(len(shape)) if each != axis), axis]
    # The guards see to it that the parts have as many rows, which their sizes need not show.
    owns = [[site.shape_of(at)[each] for each in order] for at in positions]
    flat = [
        (part.transposed(order).reshaped((product(own[:-1]), own[-1])), static(own[-1])[0])
        for part, own in zip(parts, owns, strict=True)
    ]
    rows = product(shape[each] for each in order[:-1])
    joined = _joined(site.planner, rows, flat).reshaped([shape[each] for each in order])
    return site.computed(load(joined.transposed(inverse(order))))


def _joined(planner: KernelPlanner, rows: Expr, parts: Sequence[tuple[Term, int]]) -> View:
    if len(parts) > _MOST_PARTS:
        first = _joined(planner, rows, parts[: 1 - _MOST_PARTS])
        parts = [(load(first), static(first.shape[1])[0]), *parts[1 - _MOST_PARTS :]]
    columns = Expr.of(sum(width for _, width in parts))
    kernel = Joining(
        cpu=planner.cpu, rows=rows, columns=columns, parts=tuple(parts), total=Term("total", FLOAT)
    )
    return planner.add(kernel, kernel.total, (rows, columns))


def strided_copy(w: NodeWriter, x: Array, y: Array, origin: Value, strides: Sequence[Value]) -> Array:
    return w.filled(
        y, lambda *index: x[sum((at * by for at, by in zip(index, strides, strict=True)), origin)]
    )


def _split(w: NodeWriter) -> list[Array]:
    x, sizes = w[0], w.integers(1)
    axis = w.site.attribute("axis", 0) % len(x.shape)
    parts = [w.result([*x.shape[:axis], size, *x.shape[axis + 1 :]], at) for at, size in enumerate(sizes)]
    w.require(sum(sizes, w.number(0)).equals(x.shape[axis]), "the sizes do not add up to the dim")
    strides = [w.product(x.shape[at + 1 :]) for at in range(len(x.shape))]
    return [
        strided_copy(w, x, part, sum(sizes[:at], w.number(0)) * strides[axis], strides)
        for at, part in enumerate(parts)
    ]


ENTRIES = {
    "CenterCropPad": Entry(FunctionBody(), Iree()),
    "Concat": Entry(ByKernel(_concat_kernel), Iree()),
    "Split": Entry(ByKernel(_split_views), Iree(unless=by_data(1)), Procedure(_split)),
}
