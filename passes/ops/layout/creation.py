"""Ops that turn shapes into values, or values into shapes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from passes.ops.record.broadcasting import broadcast
from passes.ops.record.contents import flat, known_grid, small_shape, whole
from passes.ops.record.needs import Needs, broadcasts, equal, single
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, like_first, nothing
from passes.ops.record.roles import LARGEST_DRAWN, Kind, drawn_by
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import DT, MAX_ELEMENTS, Output, describe_tensor


def _shape_shape(view: NodeView) -> Output:
    if (shape := view.input(0).shape) is None:
        return Output(DT.INT64, [None])
    dims = shape[view.attribute("start") : view.attribute("end", None)]
    return Output(DT.INT64, [len(dims)], dims)


def _size_shape(view: NodeView) -> Output:
    shape = view.input(0).shape
    return Output(DT.INT64, (), None if shape is None else [product(shape)])


def _filled_shape(view: NodeView) -> Output:
    tensor = view.attribute("value", None)
    fill = Output(DT.FLOAT, (), [0.0]) if tensor is None else describe_tensor(tensor)
    shape = view.sizes(0)
    dims = small_shape(shape)
    return Output(fill.dtype, shape, None if dims is None else [*(fill.elements or [None])] * math.prod(dims))


def _expand_shape(view: NodeView) -> Output:
    shape = broadcast([view.shape(), view.sizes(1)])
    cells, dims = known_grid(view.input(0)), small_shape(shape)
    return Output(
        view.dtype(), shape, None if cells is None or dims is None else flat(np.broadcast_to(cells, dims))
    )


def _expand_needs(view: NodeView) -> Needs:
    """A shape that the data broadcasts to."""
    yield from broadcasts(view[0], view.result())
    for asked, size in zip(reversed(view.integers(1) or ()), reversed(view.result()), strict=False):
        yield from equal((asked - 1) * (asked - size), 0, f"{asked} must be 1 or {size}")


def _draw_stretches(
    _view: NodeView, random: np.random.Generator, dims: Sequence[int], count: int
) -> list[int]:
    aligned = [*[1] * count, *dims][len(dims) :]
    return [
        int(random.integers(1, LARGEST_DRAWN + 1) if dim == 1 else random.choice([1, dim])) for dim in aligned
    ]


def _tile_shape(view: NodeView) -> Output:
    repeats = view.sizes(1)
    if len(repeats) != len(view.shape()):
        raise MisfitError("it needs one repeat count for each dim")
    shape = [dim * count for dim, count in zip(view.shape(), repeats, strict=True)]
    cells, counts = known_grid(view.input(0)), small_shape(repeats)
    if cells is None or counts is None or small_shape(shape) is None:
        return Output(view.dtype(), shape)
    return Output(view.dtype(), shape, flat(np.tile(cells, counts)))


def _range_shape(view: NodeView) -> Output:
    operands = [element for index in range(3) for element in view.elements(index)]
    if len(operands) != 3:
        raise MisfitError("its operands must be scalars")
    start, limit, delta = map(whole, operands)
    if delta is not None and delta.constant == 0:
        raise MisfitError("its step is 0")
    if start is None or limit is None or delta is None or not _is_span_exact(view, limit - start):
        floats = [operand for operand in operands if isinstance(operand, float) and math.isfinite(operand)]
        if len(floats) < 3:
            return Output(view.dtype(), [None])
        # Whether the difference is taken in single or double precision is the runtime's choice.
        spans = (floats[1] - floats[0], float(np.float32(floats[1] - floats[0])))
        counts = {max(math.ceil(span / floats[2]), 0) for span in spans if math.isfinite(span)}
        return Output(view.dtype(), [counts.pop() if len(counts) == 1 else None])
    if view.nonnegative(delta):
        count = view.extremum("max", [(limit - start + delta - 1) // delta, 0])
    elif view.nonnegative(-delta):
        count = view.extremum("max", [(start - limit - delta - 1) // -delta, 0])
    else:
        return Output(view.dtype(), [None])
    if count.constant is None or count.constant > MAX_ELEMENTS or not isinstance(operands[0], Expr):
        return Output(view.dtype(), [count])
    return Output(view.dtype(), [count], [start + delta * step for step in range(count.constant)])


def _is_span_exact(view: NodeView, span: Expr) -> bool:
    """onnxruntime takes it in the operands' type, and divides it as a double."""
    return view.holds_exactly(span, view.dtype()) and abs(span.constant or 0) < 2**52


def _range_needs(view: NodeView) -> Needs:
    """One number for each operand."""
    for shape in view:
        yield from single(shape, "each operand")


def like_with_dtype(view: NodeView) -> Output:
    asked = view.attribute("dtype")
    return like_first(view)._replace(dtype=ir.DataType(asked) if asked else view.dtype())


_REPEATS = T.LAYOUT | T.KEEPS_ORDER | T.FILLS | T.SIZED
_COUNTS = T.EXACT | T.FILLS | T.SIZED_BEFOREHAND

RECORDS = (
    Op("Shape", _shape_shape, nothing, T.MEASURES | T.TAKES_BFLOAT16),
    Op("Size", _size_shape, nothing, T.MEASURES | T.TAKES_BFLOAT16),
    # Shape inference reads a Constant's tensor itself, as it does an initializer's.
    Op("Constant", BY_ONNX, nothing, T.EXACT | T.TAKES_BFLOAT16, cost=0),
    Op(
        "ConstantOfShape",
        _filled_shape,
        nothing,
        T.EXACT | T.FILLS | T.SIZED,
        deciding=(0,),
        values={0: Kind.COUNT},
    ),
    Op(
        "Expand", _expand_shape, _expand_needs, _REPEATS, deciding=(1,), values={1: drawn_by(_draw_stretches)}
    ),
    Op("Tile", _tile_shape, nothing, _REPEATS, since=6, deciding=(1, 2), values={1: Kind.COUNT}),
    Op(
        "Range",
        _range_shape,
        _range_needs,
        _COUNTS,
        deciding=(0, 1, 2),
        values={0: Kind.COUNT, 1: Kind.COUNT, 2: Kind.NONZERO},
    ),
    Op("Range", BY_ONNX, NOT_COMPILED, T.EXACT | T.SIZED_BEFOREHAND, domain=MICROSOFT, deciding=(0, 1, 2)),
    Op("EyeLike", like_with_dtype, nothing, T.EXACT | T.READS_TYPE),
)
