"""Ops that give the same elements another shape or another order."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from passes.ops.record.broadcasting import agree
from passes.ops.record.contents import flat, known_grid
from passes.ops.record.following import Followed
from passes.ops.record.needs import Needs, any_of, at_most, equal, excess, multiple, usually_zero
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, nothing
from passes.ops.record.roles import Kind, axes_of_data, drawn_by
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView, UndecidedError, describe
from passes.symbolic.expr import ONE, Expr, product, total
from passes.symbolic.info import Output, is_positive_unless_empty


def _reshape_shape(view: NodeView) -> Output:
    data, target = view.input(0), view.exprs(1)
    wildcards = [axis for axis, entry in enumerate(target) if entry is not None and entry.constant == -1]
    if len(wildcards) > 1:
        raise MisfitError("its target has more than one -1")
    shape: list[Expr | None] = []
    for axis, entry in enumerate(target):
        if entry is None or axis in wildcards:
            entry = None
        elif entry.constant == 0 and not view.attribute("allowzero"):
            entry = None if data.shape is None else view.shape(min_rank=axis + 1)[axis]
        elif entry.constant is None and not _means_itself(view, entry, bool(wildcards)):
            entry = None
        shape.append(entry)
    if data.shape is not None:
        count, known = product(data.shape), product(dim for dim in shape if dim is not None)
        open_axes = [axis for axis, dim in enumerate(shape) if dim is None]
        if count.constant is not None and known.constant is not None:
            left = (
                count.constant % known.constant
                if open_axes and known.constant
                else count.constant - known.constant
            )
            if left:
                wanted = ", ".join("?" if entry is None else str(entry) for entry in target)
                raise MisfitError(f"{count} elements cannot take the shape [{wanted}]")
        if len(open_axes) == 1 and known.constant != 0:
            shape[open_axes[0]] = count // known
    return Output(data.dtype, shape, data.elements)


def _means_itself(view: NodeView, entry: Expr, has_wildcard: bool) -> bool:
    """Whether a computed entry of a Reshape's target can be -1 or 0 only when some tensor is empty."""
    if is_positive_unless_empty(entry) or entry in view.input(1).sizes:
        return True
    if not (has_wildcard or view.nonnegative(entry)):
        return False
    count = product(view.input(0).shape or ())
    return bool(view.attribute("allowzero")) or count // entry * entry == count


def _reshape_needs(view: NodeView) -> Needs:
    """The same number of elements."""
    if (target := view.integers(1)) is None:
        return
    count, result = product(view[0]), view.result()
    beside = [dim for size, dim in zip(target, result, strict=True) if not size.is_constant(-1)]
    if not any(symbol.source is view.node.outputs[0] for dim in result for symbol in dim.symbols()):
        if len(beside) < len(result):
            yield from at_most(1, any_of(beside), "a -1 beside a 0 could be any size")
        yield from equal(count, product(result))
        return
    # A computed entry may be 0 or -1, which compiled code would take at face value.
    stated = [dim if size.is_constant(0) else size for size, dim in zip(target, result, strict=True)]
    stated = [size for size in stated if not size.is_constant(-1)]
    yield from usually_zero(total(excess(1, size) for size in stated), "a computed size is 0 or -1")
    rest = count % product(stated) if len(stated) < len(target) else count - product(stated)
    yield from usually_zero(excess(rest, 0) + excess(0, rest), "the number of elements would change")


def _reshape_follows(view: NodeView, axis: int) -> Followed:
    """Only where the dims up to the axis stay, and the rest are numbers, so that a constant target will do."""
    data, result = view[0], view.result()
    is_plain = view.numbers(1) is not None and all(
        dim.constant for dim in (*data[axis + 1 :], *result[axis + 1 :])
    )
    return {0: axis} if is_plain and data[: axis + 1] == result[: axis + 1] else None


def _draw_target(view: NodeView, random: np.random.Generator, dims: Sequence[int], count: int) -> list[int]:
    shape = [1] * count
    for factor in (factor for dim in dims for factor in _factors(dim)) if count else ():
        shape[random.integers(count)] *= factor
    if count and math.prod(dims) and random.random() < 0.5:
        shape[random.integers(count)] = -1
    is_copied = [
        not view.attribute("allowzero") and dim == size for dim, size in zip(dims, shape, strict=False)
    ]
    return [0 if any(is_copied[place : place + 1]) else size for place, size in enumerate(shape)]


def _factors(number: int) -> list[int]:
    factor = next((each for each in range(2, math.isqrt(number) + 1) if number % each == 0), None)
    return [factor, *_factors(number // factor)] if factor else [number]


def _flatten_shape(view: NodeView) -> Output:
    data, axis = view.input(0), view.attribute("axis", 1)
    if data.shape is None:
        return Output(data.dtype, [None, None])
    return Output(data.dtype, [product(data.shape[:axis]), product(data.shape[axis:])], data.elements)


def _squeeze_shape(view: NodeView) -> Output:
    shape, axes = view.shape(), view.constants(1, "axes")
    if axes is None:
        return Output(view.dtype(), [None] * (len(shape) - len(view.exprs(1))))
    if axes:
        dropped = {view.axis(axis, len(shape)) for axis in axes}
        for axis in dropped:
            agree([shape[axis], ONE])
    else:
        dropped = {axis for axis, dim in enumerate(shape) if dim == ONE}
        for dim in shape:
            if dim != ONE and not dim.is_known_not_one():
                raise UndecidedError(f"{describe(view.node)} has no axes, and {dim} may be 1")
    kept = [dim for axis, dim in enumerate(shape) if axis not in dropped]
    return Output(view.dtype(), kept, view.input(0).elements)


def _squeeze_needs(view: NodeView) -> Needs:
    """Dims of 1 at its axes."""
    for axis in view.numbers(1) or view.attribute("axes", ()):
        yield from equal(view[0][axis], 1)


def _unsqueeze_shape(view: NodeView) -> Output:
    shape, axes = list(view.shape()), view.constants(1, "axes")
    if axes is None:
        return Output(view.dtype(), [None] * (len(shape) + len(view.exprs(1))))
    for axis in sorted(view.axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, ONE)
    return Output(view.dtype(), shape, view.input(0).elements)


def _transpose_shape(view: NodeView) -> Output:
    order = view.attribute("perm", None)
    if order is not None and view.input(0).shape is None:
        return Output(view.dtype(), [None] * len(order))
    shape = view.shape()
    order = range(len(shape))[::-1] if order is None else order
    if sorted(order) != list(range(len(shape))):
        raise MisfitError(f"{list(order)} is no permutation of {len(shape)} dims")
    cells = known_grid(view.input(0))
    elements = None if cells is None else flat(cells.transpose(order))
    return Output(view.dtype(), [shape[axis] for axis in order], elements)


def _transpose_follows(view: NodeView, axis: int) -> Followed:
    return {0: view.attribute("perm", range(len(view[0]))[::-1])[axis]}


def _depth_to_space_shape(view: NodeView) -> Output:
    (batch, depth, *space), block = view.shape(min_rank=4), view.required("blocksize")
    return Output(view.dtype(), [batch, depth // block**2, *(dim * block for dim in space)])


def _depth_to_space_needs(view: NodeView) -> Needs:
    """Channels that make whole blocks."""
    return multiple(view[0][1], view.attribute("blocksize") ** 2, "the number of channels")


def _space_to_depth_shape(view: NodeView) -> Output:
    (batch, depth, *space), block = view.shape(min_rank=4), view.required("blocksize")
    return Output(view.dtype(), [batch, depth * block**2, *(dim // block for dim in space)])


def _space_to_depth_needs(view: NodeView) -> Needs:
    """Sides that make whole blocks."""
    for dim in view[0][2:]:
        yield from multiple(dim, view.attribute("blocksize"), "each side of the image")


_REARRANGES = T.LAYOUT | T.SHAPE_ARITHMETIC | T.TAKES_BFLOAT16
_REGROUPS = _REARRANGES | T.KEEPS_ORDER

RECORDS = (
    Op("Identity", lambda view: view.input(0).as_output(), nothing, _REGROUPS | T.ELEMENTWISE, cost=0),
    Op(
        "Reshape",
        _reshape_shape,
        _reshape_needs,
        _REGROUPS | T.SIZED_BEFOREHAND,
        since=5,
        deciding=(1,),
        values={1: drawn_by(_draw_target)},
        follows=_reshape_follows,
    ),
    Op("Flatten", _flatten_shape, nothing, _REGROUPS),
    Op("Squeeze", _squeeze_shape, _squeeze_needs, _REGROUPS, deciding=(1,), values={1: axes_of_data}),
    Op(
        "Unsqueeze",
        _unsqueeze_shape,
        nothing,
        _REGROUPS,
        deciding=(1,),
        values={1: partial(axes_of_data, kind=Kind.NEW_AXES)},
    ),
    Op("Transpose", _transpose_shape, nothing, _REARRANGES, follows=_transpose_follows),
    Op("DepthToSpace", _depth_to_space_shape, _depth_to_space_needs, T.EXACT),
    Op("SpaceToDepth", _space_to_depth_shape, _space_to_depth_needs, T.EXACT),
    Op("ExpandDims", BY_ONNX, NOT_COMPILED, domain=MICROSOFT, deciding=(1,)),
)
