"""Gathers and scatters, which are given the places of their elements."""

import numpy as np

from passes.ops.record.contents import flat, known_grid, small_shape, whole
from passes.ops.record.needs import Needs, at_most, below, equal, fits, picks, single
from passes.ops.record.op import NOT_COMPILED, Op, like_first
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView, UndecidedError, describe
from passes.symbolic.expr import Expr
from passes.symbolic.info import Output


def _gather_shape(view: NodeView) -> Output:
    data = view.shape()
    axis = view.axis(view.attribute("axis"), len(data))
    shape = [*data[:axis], *view.shape(1), *data[axis + 1 :]]
    indices, length = view.input(1).array(), data[axis].constant
    if indices is None or length is None:
        return Output(view.dtype(), shape)
    for index in indices.ravel().tolist():
        if not -length <= index < length:
            raise MisfitError(f"index {index} is out of range for a dim of {length}")
    if (cells := known_grid(view.input(0))) is None or small_shape(shape) is None:
        return Output(view.dtype(), shape)
    return Output(view.dtype(), shape, flat(np.take(cells, indices, axis)))


def _gather_needs(view: NodeView) -> Needs:
    """Indices within the axis."""
    return picks(1, view[0][view.attribute("axis")])


def _gather_elements_shape(view: NodeView) -> Output:
    indices = view.input(1)
    return Output(view.dtype(), indices.shape, reason=indices.reason)


def _elements_needs(view: NodeView) -> Needs:
    """Indices within the axis, and no larger than the data on the others."""
    data, indices = view[0], view[1]
    axis = view.attribute("axis") % len(data)
    for place, (dim, count) in enumerate(zip(data, indices, strict=True)):
        if place != axis:
            yield from at_most(count, dim, f"on axis {place}, the indices must not be longer than the data")
    yield from fits(view[2], indices)
    yield from picks(1, data[axis], are_written=view.has(2))


def _gather_nd_shape(view: NodeView) -> Output:
    *leading, depth = view.shape(1, min_rank=1)
    if depth.constant is None:
        raise UndecidedError(f"the indices of {describe(view.node)} have no fixed depth")
    used = view.attribute("batch_dims") + depth.constant
    return Output(view.dtype(), [*leading, *view.shape(min_rank=used)[used:]])


def _gather_nd_needs(view: NodeView) -> Needs:
    """Indices in range, and equal batch dims."""
    data, indices, batches = view[0], view[1], view.attribute("batch_dims")
    yield from fits(indices, data[:batches])
    if depth := indices[-1].constant:
        yield from picks(1, *data[batches : batches + depth])


def _scatter_nd_shape(view: NodeView) -> Output:
    data = view.input(0)
    cells, indices, updates = known_grid(data), view.input(1).array(), known_grid(view.input(2))
    result = Output(data.dtype, data.shape, reason=data.reason)
    if cells is None or indices is None or updates is None or view.attribute("reduction", "none") != "none":
        return result
    if cells.ndim != 1 or indices.shape != (*updates.shape, 1) or np.any(np.abs(indices) >= cells.size):
        return result
    if len(set((indices % max(cells.size, 1)).ravel().tolist())) < indices.size:
        return result
    cells[indices.ravel()] = updates.ravel()
    return result._replace(elements=flat(cells))


def _scatter_nd_needs(view: NodeView) -> Needs:
    """Indices in range, and an update for each."""
    data, (*places, stated), updates = view[0], view[1], view[2]
    depth = len(data) + len(places) - len(updates)
    yield from equal(stated, depth)
    yield from fits(updates, (*places, *data[depth:]))
    if depth > 0:
        yield from picks(1, *data[:depth], are_written=True)


def _tensor_scatter_needs(view: NodeView) -> Needs:
    """An update that fits into the cache at its position."""
    past, update = view[0], view[1]
    axis = view.attribute("axis", -2) % len(past)
    yield from fits(update, (*past[:axis], None, *past[axis + 1 :]))
    yield from at_most(update[axis], past[axis], "the update must not be longer than the cache")
    yield from fits(view[2], past[:1])
    if view.has(2) and view.attribute("mode", "linear") == "linear":
        yield from below(2, past[axis] - update[axis] + 1)


def _reverse_sequence_needs(view: NodeView) -> Needs:
    """A length in range for each sequence."""
    yield from fits(view[1], [view[0][view.attribute("batch_axis", 1)]])
    yield from below(1, view[0][view.attribute("time_axis")] + 1, "length")


def _one_hot_shape(view: NodeView) -> Output:
    shape: list[Expr | None] = list(view.shape())
    depth = [whole(element) for element in view.elements(1)]
    shape.insert(view.axis(view.attribute("axis", -1), len(shape) + 1), depth[0] if depth else None)
    return Output(view.dtype(2), shape)


def _one_hot_needs(view: NodeView) -> Needs:
    """A depth above 0, and two values."""
    yield from single(view[1], "the depth")
    yield from fits(view[2], [2])
    if depth := view.integers(1):
        yield from at_most(1, depth[0], "the depth must be above 0")


_SCATTERS = T.EXACT | T.WIDE_INTEGERS | T.SHAPE_ARITHMETIC

RECORDS = (
    Op(
        "Gather", _gather_shape, _gather_needs, T.PICKS | T.SHAPE_ARITHMETIC | T.TAKES_BFLOAT16, steering=(1,)
    ),
    Op("GatherElements", _gather_elements_shape, _elements_needs, T.PICKS, steering=(1,)),
    Op("GatherND", _gather_nd_shape, _gather_nd_needs, T.PICKS, steering=(1,)),
    Op("Scatter", like_first, NOT_COMPILED, steering=(1,)),
    Op("ScatterElements", like_first, _elements_needs, _SCATTERS, steering=(1,)),
    Op("ScatterND", _scatter_nd_shape, _scatter_nd_needs, _SCATTERS, steering=(1,)),
    Op("TensorScatter", like_first, _tensor_scatter_needs, T.PASSES_FLOAT16),
    Op("ReverseSequence", like_first, _reverse_sequence_needs, T.EXACT),
    Op(
        "OneHot",
        _one_hot_shape,
        _one_hot_needs,
        T.EXACT | T.SIZED_BEFOREHAND,
        deciding=(1, 2),
        values={1: Kind.COUNT},
    ),
)
