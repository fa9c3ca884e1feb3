"""Ops that pick elements."""

from contextlib import suppress

import numpy as np

from passes.shapes.call import Call, MisfitError, Rule, UndecidedError, describe
from passes.shapes.rules.contents import flat, known_grid, small_shape
from passes.symbolic.expr import ONE, ZERO, Expr
from passes.symbolic.info import DT, Result

_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"
_MAX_COMPLEXITY = 24  # clamping longer expressions is slow, and gives nothing that anyone could use


def _gather(call: Call) -> Result:
    data = call.shape()
    axis = call.axis(call.attr("axis", 0), len(data))
    shape = [*data[:axis], *call.shape(1), *data[axis + 1 :]]
    indices, length = call.input(1).array(), data[axis].constant
    if indices is None or length is None:
        return Result(call.dtype(), shape)
    for index in indices.ravel().tolist():
        if not -length <= index < length:
            raise MisfitError(f"index {index} is out of range for a dim of {length}")
    if (cells := known_grid(call.input(0))) is None or small_shape(shape) is None:
        return Result(call.dtype(), shape)
    return Result(call.dtype(), shape, flat(np.take(cells, indices, axis)))


def _gather_elements(call: Call) -> Result:
    indices = call.input(1)
    return Result(call.dtype(), indices.shape, reason=indices.reason)


def _gather_nd(call: Call) -> Result:
    *leading, depth = call.shape(1, min_rank=1)
    if depth.constant is None:
        raise UndecidedError(f"the indices of {describe(call.node)} have no fixed depth")
    used = call.attr("batch_dims", 0) + depth.constant
    return Result(call.dtype(), [*leading, *call.shape(min_rank=used)[used:]])


def _position(call: Call, index: Expr, dim: Expr) -> Expr:
    """Where an index points, before clamping: a negative one counts from the end."""
    if index.constant is not None and abs(index.constant) >= _FAR and dim.constant is None:
        return dim if index.constant > 0 else -ONE
    if call.nonnegative(index):
        return index
    return index + dim * call.is_positive(-index)


def _slice_length(call: Call, dim: Expr, start: Expr | None, end: Expr | None, step: int) -> Expr | None:
    if step == 0:
        raise MisfitError("a step is 0")
    if start is None or end is None or max(e.complexity() for e in (dim, start, end)) > _MAX_COMPLEXITY:
        return None
    first, last = _position(call, start, dim), _position(call, end, dim)
    if step > 0:
        spans = [stop - begin for stop in (last, dim) for begin in (first, ZERO)]
    elif (end.constant or 0) >= _FAR:
        return None  # onnxruntime runs to the beginning here, and the standard says it is empty
    else:
        first = call.extremum("max", [first, 0])
        spans = [begin - stop for begin in (first, dim - 1) for stop in (last, -ONE)]
    span = call.extremum("max", [call.extremum("min", spans), 0])
    return (_plainest(span) + abs(step) - 1) // abs(step)


def _plainest(length: Expr) -> Expr:
    """Drops clamps that matter only when a size is 0, if they make no difference then either."""
    for symbol in length.symbols() if length.complexity() <= _MAX_COMPLEXITY else ():
        size = Expr.of(symbol)
        with suppress(ZeroDivisionError):
            plain = length.substitute({symbol.name: size + 1}).substitute({symbol.name: size - 1})
            same_at_zero = (plain - length).substitute({symbol.name: 0}) == ZERO
            if same_at_zero and plain.complexity() < length.complexity():
                length = plain
    return length


def _slice(call: Call) -> Result:
    data = call.shape()
    if any(info is not None and info.static_shape() is None for info in call.inputs[1:]):
        return Result(call.dtype(), [None] * len(data))
    starts, ends, axes = call.exprs(1, "starts"), call.exprs(2, "ends"), call.numbers(3, "axes")
    if axes is None:
        return Result(call.dtype(), [None] * len(data))
    axes = [call.axis(axis, len(data)) for axis in axes or range(len(starts))]
    steps = call.exprs(4, "steps") or [ONE] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise MisfitError("its starts, ends, axes and steps must have the same length")
    shape: list[Expr | None] = list(data)
    cells = known_grid(call.input(0))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        stride = None if step is None else step.constant
        length = shape[axis] = None if stride is None else _slice_length(call, data[axis], start, end, stride)
        if (
            cells is None
            or length is None
            or length.constant is None
            or start is None
            or start.constant is None
        ):
            cells = None
        else:
            size = cells.shape[axis]
            first = min(max(start.constant + size * (start.constant < 0), 0), size - 1)
            picked = [first + (stride or 1) * index for index in range(length.constant)]
            cells = np.take(cells, np.array(picked, np.int64), axis)
    return Result(call.dtype(), shape, None if cells is None else flat(cells))


def _non_zero(call: Call) -> Result:
    info = call.input(0)
    if info.shape and (array := info.array()) is not None and not info.from_weight:
        found = np.array(np.nonzero(array))
        return Result(DT.INT64, found.shape, [Expr.of(index) for index in found.ravel().tolist()])
    return Result(DT.INT64, [len(info.shape) if info.shape else None, None])


def _compress(call: Call) -> Result:
    if (axis := call.attr("axis")) is None:
        return Result(call.dtype(), [None])
    shape: list[Expr | None] = list(call.shape())
    shape[call.axis(axis, len(shape))] = None
    return Result(call.dtype(), shape)


def _top_k(call: Call) -> list[Result]:
    shape = list(call.shape())
    shape[call.axis(call.attr("axis", -1), len(shape))] = (
        call.sizes(1)[0] if call.has(1) else Expr.of(call.required("k"))
    )
    return [Result(call.dtype(), shape), Result(DT.INT64, shape)]


def _scatter_nd(call: Call) -> Result:
    data = call.input(0)
    cells, indices, updates = known_grid(data), call.input(1).array(), known_grid(call.input(2))
    result = Result(data.dtype, data.shape, reason=data.reason)
    if cells is None or indices is None or updates is None or call.attr("reduction", "none") != "none":
        return result
    if cells.ndim != 1 or indices.shape != (*updates.shape, 1) or np.any(np.abs(indices) >= cells.size):
        return result
    if len(set((indices % max(cells.size, 1)).ravel().tolist())) < indices.size:
        return result
    cells[indices.ravel()] = updates.ravel()
    return result._replace(elements=flat(cells))


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Slice": _slice,
    "NonZero": _non_zero,
    "Compress": _compress,
    "TopK": _top_k,
    "ScatterND": _scatter_nd,
}
