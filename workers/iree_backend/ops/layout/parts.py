"""Ops that take a tensor apart, or put one together."""

import itertools
from collections.abc import Sequence
from functools import partial

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.families.joining import Joining
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View, inverse, static
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import FunctionBody

_MOST_PARTS = 6


def part_of(term: Term, axis: int, start: Expr, size: Expr, step: int = 1) -> Term:
    return term.mapped(partial(View.sliced, axis=axis, start=start, size=size, step=step))


def _split_views(site: KernelSite) -> list[Term]:
    axis = site.attribute("axis", 0) % len(site.result_shape)
    sizes = [site.knowledge.shape(value)[axis] for value in site.node.outputs]
    starts = itertools.accumulate(sizes, initial=ZERO)
    return [part_of(site.term(0), axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _concat_kernel(site: KernelSite) -> View:
    """Only along the axis that a kernel's result has innermost."""
    positions, shape, axis = (
        range(len(site.node.inputs)),
        site.result_shape,
        site.attribute("axis") % len(site.result_shape),
    )
    parts = [as_float(site.term(position)) for position in positions]
    made = [view for part in parts for view in part.views() if view.buffer.source is None]
    if len(parts) > _MOST_PARTS or not made or any(view.stride(axis) not in (ZERO, ONE) for view in made):
        raise UnfitError("IREE copies it as well")
    site.require_kernel_before(*parts)
    order = [*(each for each in made[0].order() or range(len(shape)) if each != axis), axis]
    rows, widths = product(shape[each] for each in order[:-1]), [site.shape_of(at)[axis] for at in positions]
    kernel = Joining(
        cpu=site.planner.cpu,
        rows=rows,
        columns=shape[axis],
        parts=tuple(
            (part.transposed(order).reshaped((rows, width)), static(width)[0])
            for part, width in zip(parts, widths, strict=True)
        ),
        total=Term("total", FLOAT),
    )
    joined = site.planner.add(kernel, kernel.total, [shape[each] for each in order])
    return site.computed(load(joined.transposed(inverse(order))))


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
