"""Ops that turn shapes into values, or values into shapes."""

import math

import numpy as np

from passes.shapes.broadcasting import broadcast
from passes.shapes.call import Call, MisfitError, Rule
from passes.shapes.exactness import is_held_exactly
from passes.shapes.rules.contents import flat, known_grid, small_shape
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import DT, MAX_ELEMENTS, Element, Ratio, Result, describe_tensor


def _shape(call: Call) -> Result:
    if (shape := call.input(0).shape) is None:
        return Result(DT.INT64, [None])
    dims = shape[call.attr("start", 0) : call.attr("end")]
    return Result(DT.INT64, [len(dims)], dims)


def _size(call: Call) -> Result:
    shape = call.input(0).shape
    return Result(DT.INT64, (), None if shape is None else [product(shape)])


def _constant_of_shape(call: Call) -> Result:
    tensor = call.attr("value")
    fill = Result(DT.FLOAT, (), [0.0]) if tensor is None else describe_tensor(tensor)
    shape = call.sizes(0)
    dims = small_shape(shape)
    return Result(fill.dtype, shape, None if dims is None else [*(fill.elements or [None])] * math.prod(dims))


def _expand(call: Call) -> Result:
    shape = broadcast([call.shape(), call.sizes(1)])
    cells, dims = known_grid(call.input(0)), small_shape(shape)
    return Result(
        call.dtype(), shape, None if cells is None or dims is None else flat(np.broadcast_to(cells, dims))
    )


def _tile(call: Call) -> Result:
    repeats = call.sizes(1)
    if len(repeats) != len(call.shape()):
        raise MisfitError("it needs one repeat count for each dim")
    shape = [dim * count for dim, count in zip(call.shape(), repeats, strict=True)]
    cells, counts = known_grid(call.input(0)), small_shape(repeats)
    if cells is None or counts is None or small_shape(shape) is None:
        return Result(call.dtype(), shape)
    return Result(call.dtype(), shape, flat(np.tile(cells, counts)))


def _whole(element: Element) -> Expr | None:
    if isinstance(element, Ratio):
        return element.top if element.bottom == 1 else None
    if isinstance(element, float):
        return Expr.of(int(element)) if element.is_integer() else None
    return element


def _is_span_exact(call: Call, span: Expr) -> bool:
    """onnxruntime takes it in the operands' type, and divides it as a double."""
    return is_held_exactly(call, span, call.dtype()) and abs(span.constant or 0) < 2**52


def _range(call: Call) -> Result:
    operands = [element for index in range(3) for element in call.elements(index)]
    if len(operands) != 3:
        raise MisfitError("its operands must be scalars")
    start, limit, delta = map(_whole, operands)
    if delta is not None and delta.constant == 0:
        raise MisfitError("its step is 0")
    if start is None or limit is None or delta is None or not _is_span_exact(call, limit - start):
        floats = [operand for operand in operands if isinstance(operand, float) and math.isfinite(operand)]
        if len(floats) < 3:
            return Result(call.dtype(), [None])
        # Whether the difference is taken in single or double precision is the runtime's choice.
        spans = (floats[1] - floats[0], float(np.float32(floats[1] - floats[0])))
        counts = {max(math.ceil(span / floats[2]), 0) for span in spans if math.isfinite(span)}
        return Result(call.dtype(), [counts.pop() if len(counts) == 1 else None])
    if call.nonnegative(delta):
        count = call.extremum("max", [(limit - start + delta - 1) // delta, 0])
    elif call.nonnegative(-delta):
        count = call.extremum("max", [(start - limit - delta - 1) // -delta, 0])
    else:
        return Result(call.dtype(), [None])
    if count.constant is None or count.constant > MAX_ELEMENTS or not isinstance(operands[0], Expr):
        return Result(call.dtype(), [count])
    return Result(call.dtype(), [count], [start + delta * step for step in range(count.constant)])


def _one_hot(call: Call) -> Result:
    shape: list[Expr | None] = list(call.shape())
    depth = [_whole(element) for element in call.elements(1)]
    shape.insert(call.axis(call.attr("axis", -1), len(shape) + 1), depth[0] if depth else None)
    return Result(call.dtype(2), shape)


def _window(call: Call) -> Result:
    return Result(DT(call.attr("output_datatype", 1)), call.sizes(0))


RULES: dict[str, Rule] = {
    "Shape": _shape,
    "Size": _size,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Tile": _tile,
    "Range": _range,
    "OneHot": _one_hot,
    **dict.fromkeys(["HannWindow", "HammingWindow", "BlackmanWindow"], _window),
}
