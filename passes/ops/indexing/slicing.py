"""Slice, whose ends are clamped, and may count from either end of a dim."""

from contextlib import suppress

import numpy as np

from passes.ops.record.contents import flat, known_grid
from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op, nothing
from passes.ops.record.roles import Kind, axes_of_data
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import ONE, ZERO, Expr, extremum
from passes.symbolic.info import Output

_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"
_LONG_TABLE = 1024
_MAX_COMPLEXITY = 24  # clamping longer expressions is slow, and gives nothing that anyone could use


def _slice_shape(view: NodeView) -> Output:
    data = view.shape()
    if any(info is not None and info.static_shape() is None for info in view.inputs[1:]):
        return Output(view.dtype(), [None] * len(data))
    starts, ends, axes = view.exprs(1, "starts"), view.exprs(2, "ends"), view.constants(3, "axes")
    if axes is None:
        return Output(view.dtype(), [None] * len(data))
    axes = [view.axis(axis, len(data)) for axis in axes or range(len(starts))]
    steps = view.exprs(4, "steps") or [ONE] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise MisfitError("its starts, ends, axes and steps must have the same length")
    shape: list[Expr | None] = list(data)
    cells = known_grid(view.input(0))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        stride = None if step is None else step.constant
        length = shape[axis] = None if stride is None else _slice_length(view, data[axis], start, end, stride)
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
    return Output(view.dtype(), shape, None if cells is None else flat(cells))


def _slice_length(view: NodeView, dim: Expr, start: Expr | None, end: Expr | None, step: int) -> Expr | None:
    if step == 0:
        raise MisfitError("a step is 0")
    if start is None or end is None or max(e.complexity() for e in (dim, start, end)) > _MAX_COMPLEXITY:
        return None
    first, last = _position(view, start, dim), _position(view, end, dim)
    if step > 0:
        spans = [stop - begin for stop in (last, dim) for begin in (first, ZERO)]
    elif (end.constant or 0) >= _FAR:
        return None  # onnxruntime runs to the beginning here, and the standard says it is empty
    else:
        first = view.extremum("max", [first, 0])
        spans = [begin - stop for begin in (first, dim - 1) for stop in (last, -ONE)]
    span = view.extremum("max", [view.extremum("min", spans), 0])
    return (_plainest(span) + abs(step) - 1) // abs(step)


def _position(view: NodeView, index: Expr, dim: Expr) -> Expr:
    """Where an index points, before clamping: a negative one counts from the end."""
    if index.constant is not None and abs(index.constant) >= _FAR and dim.constant is None:
        return dim if index.constant > 0 else -ONE
    if view.nonnegative(index):
        return index
    is_foreseen = not any(each.source is not None and each.source.producer() for each in index.symbols())
    if dim.constant and is_foreseen and dict(index.terms).get((), 0) >= _LONG_TABLE:
        # A window around the middle of a table of positions. The table's length limits the input's.
        view.inferrer.symbols.limits.setdefault((extremum("min", [index, 0]), 0), view.node)
        return index
    return index + dim * view.is_positive(-index)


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


RECORDS = (
    Op(
        "Slice",
        _slice_shape,
        nothing,
        T.PICKS | T.SHAPE_ARITHMETIC | T.SIZED | T.TAKES_BFLOAT16,
        deciding=(1, 2, 3, 4),
        values={3: axes_of_data, 4: Kind.NONZERO},
    ),
    Op("Crop DynamicSlice", BY_ONNX, NOT_COMPILED, T.ANY_OPSET),
)
