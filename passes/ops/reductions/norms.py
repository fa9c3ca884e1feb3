"""Ops that scale each element by statistics of some axes."""

from functools import partial

import onnx_ir as ir

from passes.ops.record.following import before_its_axis
from passes.ops.record.needs import Needs, any_of, at_most, equal, exactly, fits, multiple, stretches
from passes.ops.record.op import BY_ONNX, MICROSOFT, NORM_COST, NOT_COMPILED, Op, like_first, nothing, takes
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Output


def _layer_shape(view: NodeView) -> list[Output]:
    if len(view.node.outputs) == 1:
        return [like_first(view)]
    shape = view.shape()
    axis = view.axis(view.attribute("axis", -1), len(shape))
    statistic = Output(
        ir.DataType(view.attribute("stash_type", 1)), [*shape[:axis], *[1] * (len(shape) - axis)]
    )
    return [like_first(view), statistic, statistic]


def _simplified_shape(view: NodeView) -> Output:
    return like_first(view)._replace(dtype=view.dtype(1))


def _layer_needs(view: NodeView) -> Needs:
    """Something to normalise, and a scale and bias that broadcast."""
    for place in (1, 2):
        yield from stretches(view[place], view[0])
    yield from at_most(1, any_of(view[0][view.attribute("axis", -1) :]), "there is nothing to normalise")


def _skip_shape(view: NodeView) -> list[Output]:
    statistic = Output(DT.FLOAT, [*view.shape()[:-1], 1])
    return [like_first(view), statistic, statistic, like_first(view)]


def _skip_needs(view: NodeView) -> Needs:
    """A skip, a scale and biases that fit the data."""
    yield from fits(view[1][-2:], view[0][-2:])
    yield from stretches(view[1][:-2], view[0][:-2])
    for place in (2, 3, 4):
        yield from fits(view[place], view[0][-1:])


def _gated_needs(view: NodeView) -> Needs:
    """Rows of whole heads as long as the scale, and a gate for each element."""
    (size,) = view[1]
    yield from equal(view[0][-1] % size, 0, "the width must be a multiple of the scale's length")
    yield from exactly(view, 2, view[0])


def _batch_shape(view: NodeView) -> list[Output]:
    mean = view.input(3)
    return [like_first(view), *[Output(mean.dtype, mean.shape, reason=mean.reason)] * 4]


def _channel_needs(view: NodeView) -> Needs:
    """Parameters for each channel."""
    for place in range(1, 5):
        yield from fits(view[place], view[0][1:2] or [1])
    if view.attribute("training_mode"):
        yield from at_most(1, any_of(view[0]), "there is nothing to take statistics of")


def _group_needs(view: NodeView) -> Needs:
    """Whole groups that are not empty, and parameters that fit."""
    groups = view.attribute("num_groups")
    yield from multiple(view[0][1], groups, "the number of channels")
    yield from at_most(1, any_of(view[0][1:]), "there is nothing to normalise")
    for place in (1, 2):
        yield from stretches(view[place], [Expr.of(groups) if view.opset < 21 else view[0][1]])


_row_norm = partial(Op, cost=NORM_COST, follows=before_its_axis)
_skip_norm = partial(Op, shape=_skip_shape, needs=_skip_needs, traits=T.TAKES_FLOAT32, domain=MICROSOFT)

RECORDS = (
    _row_norm("Softmax", like_first, nothing),
    Op("Hardmax", like_first, nothing, T.EXACT),
    Op("LRN LogSoftmax LpNormalization", like_first, nothing),
    Op("MeanVarianceNormalization", like_first, nothing, T.ANY_OPSET),
    _row_norm("LayerNormalization", _layer_shape, _layer_needs, T.ANY_OPSET),
    _row_norm("RMSNormalization", BY_ONNX, _layer_needs),
    _row_norm(
        "SimplifiedLayerNormalization",
        _simplified_shape,
        _layer_needs,
        T.ANY_OPSET | T.TAKES_FLOAT32,
        attributes=takes("axis", "epsilon", stash_type=[1]),
    ),
    _skip_norm("SkipLayerNormalization", attributes=takes("epsilon"), cost=NORM_COST),
    _skip_norm("SkipSimplifiedLayerNormalization", attributes=takes("epsilon")),
    Op(
        "GatedRMSNorm",
        like_first,
        _gated_needs,
        T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes=takes("epsilon", activation=["sigmoid", "silu", "swish"]),
        cost=NORM_COST,
    ),
    Op("BatchNormalization", _batch_shape, _channel_needs, T.FUSIBLE, values={4: Kind.POSITIVE}),
    Op("InstanceNormalization", like_first, _channel_needs),
    Op("GroupNormalization", like_first, _group_needs, cost=NORM_COST),
    Op("BiasSoftmax GroupNorm", like_first, NOT_COMPILED, domain=MICROSOFT),
)
