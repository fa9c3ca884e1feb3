"""Ops that join, split, pad and mask tensors."""

from collections.abc import Sequence

import numpy as np

from passes.ops.record.broadcasting import agree
from passes.ops.record.contents import flat, grid, known_grid, small_shape
from passes.ops.record.needs import Needs, any_of, at_most, equal, fits, single
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, like_first, nothing
from passes.ops.record.roles import LARGEST_DRAWN, Kind, Role, axes_of_data, drawn_by
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import Expr, product, total
from passes.symbolic.info import Output


def concat_shape(view: NodeView) -> Output:
    infos = [view.input(index) for index in range(len(view.inputs))]
    shapes = [info.shape for info in infos if info.shape is not None] or [view.shape()]
    if len({len(shape) for shape in shapes}) > 1:
        raise MisfitError("its operands must have the same rank")
    axis = view.axis(view.required("axis"), len(shapes[0]))
    # onnxruntime does not look at the other dims of an empty operand.
    filled = [shape for shape in shapes if shape[axis].constant != 0] or shapes[:1]
    length = total(shape[axis] for shape in shapes) if len(shapes) == len(infos) else None
    shape = [length if i == axis else agree(dims) for i, dims in enumerate(zip(*filled, strict=True))]
    if small_shape(shape) is None or all(info.elements is None for info in infos):
        return Output(view.dtype(), shape)
    parts = [cells for info in infos if (cells := grid(info)) is not None and cells.size]
    return Output(view.dtype(), shape, flat(np.concatenate(parts, axis)) if parts else [])


def concat_needs(view: NodeView) -> Needs:
    """Equal dims beside the axis."""
    first, *others = view
    axis = view.attribute("axis") % len(first)
    for shape in dict.fromkeys(others):
        yield from fits(first, (*shape[:axis], None, *shape[axis + 1 :]))


def _split_shape(view: NodeView) -> list[Output]:
    shape, count = view.shape(), len(view.node.outputs)
    axis = view.axis(view.attribute("axis"), len(shape))
    if sizes := view.sizes(1) if view.has(1) else [Expr.of(size) for size in view.attribute("split", ())]:
        if len(sizes) != count:
            raise MisfitError(f"it has {len(sizes)} sizes for {count} outputs")
        agree([shape[axis], total(sizes)])
    elif "num_outputs" in view.attributes:
        chunk = (shape[axis] + count - 1) // count
        sizes = [chunk] * (count - 1) + [shape[axis] - chunk * (count - 1)]
    else:
        sizes = [shape[axis] // count] * count
        agree([shape[axis], total(sizes)])
    results = [Output(view.dtype(), [*shape[:axis], size, *shape[axis + 1 :]]) for size in sizes]
    cells, lengths = known_grid(view.input(0)), [size.constant for size in sizes if size.constant is not None]
    if cells is None or len(lengths) < count:
        return results
    parts = np.split(cells, np.cumsum(lengths)[:-1], axis)
    return [result._replace(elements=flat(part)) for result, part in zip(results, parts, strict=True)]


def _split_needs(view: NodeView) -> Needs:
    """Parts that add up to the axis."""
    axis, parts = view.attribute("axis"), range(len(view.node.outputs))
    if view.integers(1) is not None:
        yield from equal(view[0][axis], total(view.result(part)[axis] for part in parts))


def _draw_parts(view: NodeView, random: np.random.Generator, dims: Sequence[int], count: int) -> list[int]:
    length = dims[view.attribute("axis")]
    ends = np.sort(random.integers(0, length + 1, max(count - 1, 0)))
    return list(np.diff([0, *ends, length]))


def _pad_shape(view: NodeView) -> Output:
    shape: list[Expr | None] = list(view.shape())
    axes = view.constants(3) if view.has(3) else list(range(len(shape)))
    if axes is None or ("pads" not in view.attributes and view.input(1).static_shape() is None):
        return Output(view.dtype(), [None] * len(shape))
    pads = view.exprs(1, "pads")
    if len(pads) != 2 * len(axes):
        raise MisfitError(f"it has {len(pads)} pads for {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        dim = shape[view.axis(axis, len(shape))]
        shape[axis] = None if dim is None or before is None or after is None else dim + before + after
    return Output(view.dtype(), shape)


def _pad_needs(view: NodeView) -> Needs:
    """One fill value, or enough data to pad with."""
    data, pads, mode = view[0], view.integers(1), view.attribute("mode", "constant")
    axes = view.numbers(3) if view.has(3) else range(len(data))
    if not product(view[2]).is_constant(0):
        yield from single(view[2], "the value to pad with")
    if mode == "constant" or not pads or axes is None:
        return
    is_filled = any_of(view.result())
    for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False):
        kept = data[axis] + total(end for end in ends if (end.constant or 0) < 0)
        yield from at_most(is_filled, kept, "nothing is left to pad with")
        for end in ends if mode == "reflect" else ():
            yield from at_most(is_filled * (end + 1), kept, "a pad must be shorter than its dim")


def _pads_role(view: NodeView) -> Role | None:
    return drawn_by(_draw_reflections)(view) if view.attribute("mode") == "reflect" else Role(Kind.COUNT)


def _draw_reflections(
    view: NodeView, random: np.random.Generator, dims: Sequence[int], count: int
) -> list[int]:
    axes = view.numbers(3)
    padded = [min(dims)] * (count // 2) if axes is None else [dims[axis] for axis in axes] or dims
    return [int(random.integers(max(min(dim, LARGEST_DRAWN + 1), 1))) for dim in (*padded, *padded)]


def _center_crop_pad_shape(view: NodeView) -> Output:
    data = view.shape()
    axes = [view.axis(axis, len(data)) for axis in view.attribute("axes") or range(len(data))]
    sizes = dict(zip(axes, view.exprs(1), strict=True))
    return Output(view.dtype(), [sizes.get(axis, dim) for axis, dim in enumerate(data)])


def _trilu_needs(view: NodeView) -> Needs:
    """One number for k."""
    return single(view[1], "k")


_PARTS = T.PICKS | T.SHAPE_ARITHMETIC | T.TAKES_BFLOAT16
_FILLS_IN = T.EXACT | T.WIDE_INTEGERS

RECORDS = (
    Op("Concat", concat_shape, concat_needs, _PARTS, since=4),
    Op(
        "Split",
        _split_shape,
        _split_needs,
        _PARTS | T.SIZED_BEFOREHAND,
        since=2,
        deciding=(1,),
        values={1: drawn_by(_draw_parts)},
    ),
    Op(
        "Pad",
        _pad_shape,
        _pad_needs,
        _FILLS_IN | T.SIZED_BEFOREHAND | T.PASSES_FLOAT16,
        since=2,
        deciding=(1, 2, 3),
        values={1: _pads_role, 3: axes_of_data},
    ),
    Op("CenterCropPad", _center_crop_pad_shape, nothing, T.EXACT, deciding=(1,)),
    Op("Trilu", like_first, _trilu_needs, _FILLS_IN, deciding=(1,)),
    Op("Pad", BY_ONNX, NOT_COMPILED, T.EXACT | T.SIZED_BEFOREHAND, domain=MICROSOFT, deciding=(1, 2)),
    Op("Trilu", like_first, NOT_COMPILED, T.EXACT, domain=MICROSOFT, deciding=(1,)),
)
