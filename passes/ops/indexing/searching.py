"""Ops that find the elements to keep by their values."""

import numpy as np

from passes.ops.record.needs import Needs, at_most, fits, single
from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op, nothing
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Output


def _non_zero_shape(view: NodeView) -> Output:
    info = view.input(0)
    if info.shape and (array := info.array()) is not None and not info.from_weight:
        found = np.array(np.nonzero(array))
        return Output(DT.INT64, found.shape, [Expr.of(index) for index in found.ravel().tolist()])
    return Output(DT.INT64, [len(info.shape) if info.shape else None, None])


def _compress_shape(view: NodeView) -> Output:
    if (axis := view.attribute("axis", None)) is None:
        return Output(view.dtype(), [None])
    shape: list[Expr | None] = list(view.shape())
    shape[view.axis(axis, len(shape))] = None
    return Output(view.dtype(), shape)


def _top_k_shape(view: NodeView) -> list[Output]:
    shape = list(view.shape())
    shape[view.axis(view.attribute("axis", -1), len(shape))] = (
        view.sizes(1)[0] if view.has(1) else Expr.of(view.required("k"))
    )
    return [Output(view.dtype(), shape), Output(DT.INT64, shape)]


def _top_k_needs(view: NodeView) -> Needs:
    """A k no greater than the axis."""
    count = view.element(1) if view.has(1) else Expr.of(view.attribute("k"))
    yield from single(view[1], "k")
    yield from at_most(count, view[0][view.attribute("axis", -1)], "k must not pass the length of its axis")


def _suppression_needs(view: NodeView) -> Needs:
    """A score for each box."""
    return fits(view[0], (view[1][0], view[1][2], 4))


RECORDS = (
    Op("NonZero", _non_zero_shape, nothing),
    Op("Compress", _compress_shape, nothing, T.EXACT, steering=(1,)),
    Op("TopK", _top_k_shape, _top_k_needs, T.EXACT | T.SIZED, deciding=(1,), values={1: Kind.COUNT}),
    Op("NonMaxSuppression", BY_ONNX, _suppression_needs, deciding=(2, 3, 4)),
    Op("Unique", BY_ONNX, NOT_COMPILED, T.EXACT),
)
