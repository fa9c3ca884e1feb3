"""Pools."""

from collections.abc import Sequence

from passes.ops.elementwise.arithmetic import truncated
from passes.ops.record.needs import Needs, any_of, at_most
from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.ops.windows.sliding import SAME, windows
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Output


def pool_dims(view: NodeView, data: Sequence[Expr]) -> list[Expr | None]:
    shape: list[Expr | None] = list(data[:2])
    for length, stride, window, before, after in windows(view, data[2:], view.required("kernel_shape")):
        room = length + before + after - window
        if view.attribute("auto_pad") in SAME:
            # onnxruntime pads as if there were no dilation, so it differs from the standard.
            dilated = any(step != 1 for step in view.attribute("dilations", ()))
            shape.append(None if dilated else (length + stride - 1) // stride)
        elif view.attribute("ceil_mode"):  # the last window must start before the trailing pad
            last = view.extremum("min", [room + stride - 1, length + before - 1])
            shape.append(last // stride + 1)
        else:
            shape.append(_window_count(view, length, window - before - after, stride))
    return shape


def _window_count(view: NodeView, length: Expr, excess: Expr, stride: int) -> Expr | None:
    """onnxruntime rounds toward zero, so a window that is a little too large still gives one result."""
    if stride == 1:
        return length - excess + 1
    may_fall_short = (excess.constant or 0) > stride and not view.nonnegative(length - excess + stride - 1)
    if length.constant is not None or may_fall_short:
        steps = truncated(view, length - excess, Expr.of(stride))
        return None if steps is None else steps + 1
    count = (length - excess) // stride + 1  # it refuses an empty signal, so the length is at least 1
    return count if (excess.constant or 0) <= 1 else view.extremum("max", [count, 1])


def _pool_shape(view: NodeView) -> list[Output]:
    shape = pool_dims(view, view.shape(min_rank=3))
    return [Output(view.dtype(), shape), Output(DT.INT64, shape)]


def _global_shape(view: NodeView) -> Output:
    shape = view.shape(min_rank=2)
    return Output(view.dtype(), [*shape[:2], *[1] * (len(shape) - 2)])


def pool_needs(view: NodeView) -> Needs:
    """No empty dim but the batch."""
    for dim in view[0][1:]:
        yield from at_most(any_of(view[0][:1]), dim, "only the batch may be empty")


RECORDS = (
    Op("AveragePool LpPool", _pool_shape, pool_needs),
    Op("MaxPool", _pool_shape, pool_needs, T.CHOOSES),
    Op("GlobalAveragePool", _global_shape, pool_needs, T.SUMMARISES),
    Op("GlobalMaxPool", _global_shape, pool_needs, T.SUMMARISES | T.CHOOSES),
    Op("GlobalLpPool", _global_shape, pool_needs),
    Op("MaxUnpool", BY_ONNX, NOT_COMPILED, deciding=(2,)),
)
