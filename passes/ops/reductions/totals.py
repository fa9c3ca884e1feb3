"""Sums, products and extremes along axes, and the losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from passes.ops.elementwise.arithmetic import fit, survives_doubles
from passes.ops.record.following import Followed
from passes.ops.record.needs import Indices, Needs, any_of, at_most, fits, single
from passes.ops.record.op import BY_ONNX, Op, ShapeRule, like_first
from passes.ops.record.roles import axes_of_data
from passes.ops.record.traits import NO_TRAITS, T, Trait
from passes.ops.record.view import NodeView, UndecidedError, describe
from passes.symbolic.expr import ONE, Expr, product, total
from passes.symbolic.info import DT, Output

_Fold = Callable[[NodeView, Sequence[Expr]], Expr | None]


def _reduce_shape(view: NodeView, fold: _Fold | None = None) -> Output:
    """`fold` reduces known integers to one."""
    axes, keep = view.constants(1, "axes"), view.attribute("keepdims", 1)
    if axes == [] and view.attribute("noop_with_empty_axes"):
        return Output(view.dtype(), view.shape())
    if axes == [] and not keep and view.input(0).shape is None:
        return Output(view.dtype(), ())
    data = view.shape()
    if axes is None:
        if not keep and len(view.exprs(1)) > 1:
            raise UndecidedError(f"the axes of {describe(view.node)} are unknown, and may repeat")
        return Output(
            view.dtype(), [dim if dim == ONE else None for dim in data] if keep else [None] * (len(data) - 1)
        )
    reduced = {view.axis(axis, len(data)) for axis in axes} if axes and data else set(range(len(data)))
    shape = [ONE if axis in reduced else dim for axis, dim in enumerate(data) if keep or axis not in reduced]
    integers = view.input(0).integers()
    if not integers or fold is None or any(dim != ONE for dim in shape):
        return Output(view.dtype(), shape)
    if sum(item.complexity() for item in integers if item.constant is None) > 24:  # a product would explode
        return Output(view.dtype(), shape)
    return Output(view.dtype(), shape, [fit(view, fold(view, integers), view.dtype())])


def _accumulated(combine: Callable[[Sequence[Expr]], Expr]) -> ShapeRule:
    def fold(view: NodeView, items: Sequence[Expr]) -> Expr | None:
        folded = combine(items)
        numbers = [item for item in (*items, folded) if item.constant is not None]
        return folded if survives_doubles(view, numbers) else None

    return partial(_reduce_shape, fold=fold)


def _extreme(op: Literal["min", "max"]) -> ShapeRule:
    return partial(_reduce_shape, fold=lambda view, items: view.extremum(op, items))


def _reduce_needs(view: NodeView) -> Needs:
    """Axes in range."""
    if view.numbers(1) is None:
        rank = Expr.of(len(view[0]))
        yield Indices(1, ((-rank, rank),), "axis")


def _reduce_follows(view: NodeView, axis: int) -> Followed:
    axes, rank = view.numbers(1) or view.attribute("axes", ()), len(view[0])
    is_kept = axes and view.attribute("keepdims", 1) and all(each % rank != axis for each in axes)
    return {0: axis} if is_kept else None


def _arg_extreme_shape(view: NodeView) -> Output:
    shape = view.shape()
    axis = view.axis(view.attribute("axis"), len(shape))
    return Output(DT.INT64, [*shape[:axis], *[ONE] * view.attribute("keepdims", 1), *shape[axis + 1 :]])


def _arg_extreme_needs(view: NodeView) -> Needs:
    """An axis that is not empty."""
    length = view[0][view.attribute("axis")]
    return at_most(any_of(view.result()), length, "the axis to search must not be empty")


def _cumulative_needs(view: NodeView) -> Needs:
    """One axis."""
    return single(view[1], "the axis")


def _loss_needs(view: NodeView) -> Needs:
    """A label in range for each item."""
    batch, classes, *space = view[0]
    yield from fits(view[1], (batch, *space))
    yield from fits(view[2], [classes])
    yield from at_most(any_of(view[1]), classes, "it needs at least one class")
    yield Indices(1, ((-classes, classes),), "label", exempt=view.attribute("ignore_index", None))


def _reduction(names: str, shape: ShapeRule = _reduce_shape, traits: Trait = NO_TRAITS) -> Op:
    return Op(names, shape, _reduce_needs, T.REDUCES | traits, deciding=(1,), follows=_reduce_follows)


_EXTREME = T.SHAPE_ARITHMETIC | T.SUMMARISES | T.EXACT | T.WIDE_INTEGERS

RECORDS = (
    _reduction("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"),
    _reduction("ReduceMean", traits=T.SUMMARISES),
    _reduction("ReduceSum", _accumulated(total), T.SHAPE_ARITHMETIC),
    _reduction("ReduceProd", _accumulated(product), T.SHAPE_ARITHMETIC),
    _reduction("ReduceMin", _extreme("min"), _EXTREME),
    _reduction("ReduceMax", _extreme("max"), _EXTREME),
    Op("ArgMax ArgMin", _arg_extreme_shape, _arg_extreme_needs, T.SMALL_RESULT),
    Op("CumSum", like_first, _cumulative_needs, deciding=(1,), values={1: axes_of_data}),
    Op("CumProd", BY_ONNX, _cumulative_needs, deciding=(1,)),
    Op("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", BY_ONNX, _loss_needs),
)
