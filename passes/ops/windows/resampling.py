"""Ops that read an image between its pixels."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from passes.ops.elementwise import ratios
from passes.ops.record.needs import Needs, any_of, at_most, below, equal, fits
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, nothing
from passes.ops.record.roles import drawn_by
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Element, Output, Ratio

_DRAWN_SCALES = (0.5, 0.6, 0.75, 1, 1.5, 2, 3)


def _resize_shape(view: NodeView) -> Output:
    data = view.shape()
    axes = [view.axis(axis, len(data)) for axis in view.attribute("axes") or range(len(data))]
    old_form = view.op == "Upsample" or view.opset < 11
    dims: Sequence[Expr | None] = [None] * len(axes)
    if view.has(3) and view.input(3).static_shape() != (0,):
        if view.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            dims = view.sizes(3)
        else:
            dims = _fitted(view, [data[axis].constant for axis in axes]) or dims
    else:
        scales = view.attribute("scales") or view.elements(1 if old_form else 2)
        if len(scales) != len(axes):
            raise MisfitError(f"it has {len(scales)} scales for {len(axes)} axes")
        # With a region of interest, the standard scales the region and onnxruntime the whole.
        if view.attribute("coordinate_transformation_mode") != "tf_crop_and_resize":
            dims = [_scaled(view, data[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    if len(dims) != len(axes):
        raise MisfitError(f"it has {len(dims)} sizes for {len(axes)} axes")
    resized = dict(zip(axes, dims, strict=True))
    return Output(view.dtype(), [resized.get(axis, dim) for axis, dim in enumerate(data)])


def _scaled(view: NodeView, dim: Expr, scale: Element) -> Expr | None:
    if not isinstance(scale, float) or not math.isfinite(scale):
        return None
    if dim.constant is not None:
        return Expr.of(int(np.float32(scale) * np.float32(dim.constant)))
    top, bottom = scale.as_integer_ratio()
    divisor = round(1 / scale) if 0 < scale < 1 else 1
    # The float nearest to 1 / k may be so near that a multiple of k, times it, rounds to the exact quotient.
    if bottom > 1 < top and abs(divisor * scale - 1) < 2**-25 and dim // divisor * divisor == dim:
        return dim // divisor if ratios.held(view, Ratio(dim), DT.FLOAT) else None
    if 1 not in (top, bottom):  # Any other product rounds at lengths that signals really have.
        return None
    scaled = ratios.held(view, Ratio(dim * top, bottom), DT.FLOAT)
    return None if scaled is None else scaled.top // scaled.bottom


def _fitted(view: NodeView, dims: list[int | None]) -> list[Expr] | None:
    """Sizes that keep the aspect ratio."""
    sizes, lengths = view.constants(3), [np.float32(dim) for dim in dims if dim]
    if sizes is None or not len(sizes) == len(lengths) == len(dims):
        return None
    pick = min if view.attribute("keep_aspect_ratio_policy") == "not_larger" else max
    scale = pick(np.float32(size) / length for size, length in zip(sizes, lengths, strict=True))
    return [Expr.of(math.floor(float(scale * length) + 0.5)) for length in lengths]


def _resize_needs(view: NodeView) -> Needs:
    """Data to grow from, and no interpolation between items or channels."""
    if sizes := view.integers(3):
        yield from at_most(any_of(sizes), any_of(view[0]), "an empty tensor cannot grow")
        if view.attribute("mode", "nearest") != "nearest" and len(sizes) == len(view[0]) > 3:
            batch, first, *_, last = (size - dim for size, dim in zip(sizes, view[0], strict=True))
            yield from equal(batch, 0, "it does not interpolate between the items of a batch")
            yield from equal(
                first * last if len(sizes) == 4 else first, 0, "it does not interpolate between channels"
            )


def _draw_resizing(
    view: NodeView, random: np.random.Generator, dims: Sequence[int], _count: int, *, by_scales: bool
) -> list[float]:
    """onnxruntime interpolates only within an image."""
    is_nearest = view.attribute("mode", "nearest") == "nearest"
    axes = [axis % len(dims) for axis in view.attribute("axes", range(len(dims)))]
    scales = {a: random.choice(_DRAWN_SCALES) if is_nearest or a > 1 or len(dims) < 3 else 1 for a in axes}
    sizes = {axis: max(int(dims[axis] * scale), 1) for axis, scale in scales.items()}
    # A scale that would leave nothing of its dim is not used.
    return [(scales[a] if dims[a] * scales[a] >= 1 else 1) if by_scales else sizes[a] for a in axes]


def _grid_sample_shape(view: NodeView) -> Output:
    return Output(view.dtype(), [*view.shape(0, 3)[:2], *view.shape(1, 3)[1:-1]])


def _grid_sample_needs(view: NodeView) -> Needs:
    """A grid for each image."""
    yield from equal(view[1][0], view[0][0])
    yield from equal(view[1][-1], len(view[0]) - 2)


def _affine_grid_shape(view: NodeView) -> Output:
    batch, _, *space = view.exprs(1)
    return Output(view.dtype(), [batch, *space, len(space)])


def _roi_align_needs(view: NodeView) -> Needs:
    """An image in range for each box."""
    yield from fits(view[1], (view[2][0], 4))
    yield from below(2, view[0][0])


RECORDS = (
    Op(
        "Resize",
        _resize_shape,
        _resize_needs,
        T.RESIZES,
        deciding=(1, 2, 3),
        values={
            2: drawn_by(partial(_draw_resizing, by_scales=True)),
            3: drawn_by(partial(_draw_resizing, by_scales=False)),
        },
    ),
    Op("Upsample", _resize_shape, _resize_needs, T.RESIZES, since=7, deciding=(1,)),
    Op("GridSample", _grid_sample_shape, _grid_sample_needs),
    Op("GridSample", _grid_sample_shape, NOT_COMPILED, domain=MICROSOFT),
    Op("AffineGrid", _affine_grid_shape, nothing, deciding=(1,)),
    Op("RoiAlign", BY_ONNX, _roi_align_needs),
)
