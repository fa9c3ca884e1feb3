"""Ops that slide a window over a signal or an image, or resample it."""

import math
from collections.abc import Sequence

import numpy as np

from passes.shapes.broadcasting import agree
from passes.shapes.call import Call, MisfitError, Rule
from passes.shapes.rules import ratios
from passes.shapes.rules.arithmetic import truncated
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Element, Ratio, Result

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _per_axis(call: Call, name: str, default: int, count: int) -> Sequence[int]:
    values: Sequence[int] = call.attr(name) or [default] * count
    if len(values) != count or min(values, default=default) < default:
        raise MisfitError(f"{name} must be {count} numbers, each at least {default}")
    return values


def _windows(
    call: Call, space: Sequence[Expr], kernel: Sequence[Expr | int]
) -> list[tuple[Expr, int, Expr, int, int]]:
    """For each axis: its length, the stride, the dilated window, and the pads before and after."""
    rank = len(space)
    if len(kernel) != rank:
        raise MisfitError(f"a window of {len(kernel)} dims cannot slide over {rank}")
    strides, dilations = (_per_axis(call, name, 1, rank) for name in ("strides", "dilations"))
    pads = _per_axis(call, "pads", 0, 2 * rank) if call.attr("auto_pad") != "VALID" else [0] * 2 * rank
    return [
        (space[i], strides[i], (Expr.of(kernel[i]) - 1) * dilations[i] + 1, pads[i], pads[rank + i])
        for i in range(rank)
    ]


def conv_shape(call: Call, weights: int = 1) -> list[Expr]:
    (batch, channels, *space), (maps, group_channels, *kernel) = call.shape(0, 3), call.shape(weights, 3)
    agree([channels, group_channels * call.attr("group", 1)])
    shape = [batch, maps]
    for length, stride, window, before, after in _windows(call, space, kernel):
        if call.attr("auto_pad") in _SAME:
            shape.append((length + stride - 1) // stride)
        else:
            shape.append((length + before + after - window) // stride + 1)
    return shape


def _conv(call: Call) -> Result:
    return Result(DT.INT32 if call.op == "ConvInteger" else call.dtype(), conv_shape(call))


def _qlinear_conv(call: Call) -> Result:
    return Result(call.dtype(7), conv_shape(call, weights=3))


def _conv_transpose(call: Call) -> Result:
    (batch, channels, *space), (inputs, maps, *kernel) = call.shape(0, 3), call.shape(1, 3)
    agree([channels, inputs])
    shape = [batch, maps * call.attr("group", 1)]
    if asked := call.attr("output_shape"):
        return Result(call.dtype(), [*shape, *asked[-len(space) :]])
    extras = _per_axis(call, "output_padding", 0, len(space))
    for (length, stride, window, before, after), extra in zip(
        _windows(call, space, kernel), extras, strict=True
    ):
        full = (length - 1) * stride + extra + window
        same = call.attr("auto_pad") in _SAME
        shape.append(call.extremum("min", [length * stride, full]) if same else full - before - after)
    return Result(call.dtype(), shape)


def pool_shape(call: Call, data: Sequence[Expr]) -> list[Expr | None]:
    shape: list[Expr | None] = list(data[:2])
    for length, stride, window, before, after in _windows(call, data[2:], call.required("kernel_shape")):
        room = length + before + after - window
        if call.attr("auto_pad") in _SAME:
            # onnxruntime pads as if there were no dilation, so it differs from the standard.
            dilated = any(step != 1 for step in call.attr("dilations", ()))
            shape.append(None if dilated else (length + stride - 1) // stride)
        elif call.attr("ceil_mode", 0):  # the last window must start before the trailing pad
            last = call.extremum("min", [room + stride - 1, length + before - 1])
            shape.append(last // stride + 1)
        else:
            shape.append(_window_count(call, length, window - before - after, stride))
    return shape


def _window_count(call: Call, length: Expr, excess: Expr, stride: int) -> Expr | None:
    """onnxruntime rounds toward zero, so a window that is a little too large still gives one result."""
    if stride == 1:
        return length - excess + 1
    if length.constant is not None or (excess.constant or 0) > stride:
        steps = truncated(call, length - excess, Expr.of(stride))
        return None if steps is None else steps + 1
    count = (length - excess) // stride + 1  # it refuses an empty signal, so the length is at least 1
    return count if (excess.constant or 0) <= 1 else call.extremum("max", [count, 1])


def _pool(call: Call) -> list[Result]:
    shape = pool_shape(call, call.shape(min_rank=3))
    return [Result(call.dtype(), shape), Result(DT.INT64, shape)]


def _global_pool(call: Call) -> Result:
    shape = call.shape(min_rank=2)
    return Result(call.dtype(), [*shape[:2], *[1] * (len(shape) - 2)])


def _scaled(call: Call, dim: Expr, scale: Element) -> Expr | None:
    if not isinstance(scale, float) or not math.isfinite(scale):
        return None
    if dim.constant is not None:
        return Expr.of(int(np.float32(scale) * np.float32(dim.constant)))
    top, bottom = scale.as_integer_ratio()
    divisor = round(1 / scale) if 0 < scale < 1 else 1
    # The float nearest to 1 / k may be so near that a multiple of k, times it, rounds to the exact quotient.
    if bottom > 1 < top and abs(divisor * scale - 1) < 2**-25 and dim // divisor * divisor == dim:
        return dim // divisor if ratios.held(call, Ratio(dim), DT.FLOAT) else None
    if 1 not in (top, bottom):  # Any other product rounds at lengths that signals really have.
        return None
    scaled = ratios.held(call, Ratio(dim * top, bottom), DT.FLOAT)
    return None if scaled is None else scaled.top // scaled.bottom


def _resize(call: Call) -> Result:
    data = call.shape()
    axes = [call.axis(axis, len(data)) for axis in call.attr("axes") or range(len(data))]
    old_form = call.op == "Upsample" or call.opset < 11
    dims: Sequence[Expr | None] = [None] * len(axes)
    if call.has(3) and call.input(3).static_shape() != (0,):
        if call.attr("keep_aspect_ratio_policy", "stretch") == "stretch":
            dims = call.sizes(3)
        else:
            dims = _fitted(call, [data[axis].constant for axis in axes]) or dims
    else:
        scales = call.attr("scales") or call.elements(1 if old_form else 2)
        if len(scales) != len(axes):
            raise MisfitError(f"it has {len(scales)} scales for {len(axes)} axes")
        # With a region of interest, the standard scales the region and onnxruntime the whole.
        if call.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
            dims = [_scaled(call, data[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    if len(dims) != len(axes):
        raise MisfitError(f"it has {len(dims)} sizes for {len(axes)} axes")
    resized = dict(zip(axes, dims, strict=True))
    return Result(call.dtype(), [resized.get(axis, dim) for axis, dim in enumerate(data)])


def _fitted(call: Call, dims: list[int | None]) -> list[Expr] | None:
    """Sizes that keep the aspect ratio."""
    sizes, lengths = call.numbers(3), [np.float32(dim) for dim in dims if dim]
    if sizes is None or not len(sizes) == len(lengths) == len(dims):
        return None
    pick = min if call.attr("keep_aspect_ratio_policy") == "not_larger" else max
    scale = pick(np.float32(size) / length for size, length in zip(sizes, lengths, strict=True))
    return [Expr.of(math.floor(float(scale * length) + 0.5)) for length in lengths]


def grid_sample(call: Call) -> Result:
    return Result(call.dtype(), [*call.shape(0, 3)[:2], *call.shape(1, 3)[1:-1]])


def _stft(call: Call) -> Result:
    batch, length = call.shape(min_rank=2)[:2]
    step = call.exprs(1)[0]
    frame = call.exprs(3)[0] if call.has(3) else None
    if frame is None and call.has(2):
        frame = call.shape(2, min_rank=1)[0]
    if frame is None:
        return Result(call.dtype(), [batch, None, None, 2])
    frames = None if step is None or step.constant == 0 else (length - frame) // step + 1
    return Result(call.dtype(), [batch, frames, frame // 2 + 1 if call.attr("onesided", 1) else frame, 2])


def _dft(call: Call) -> Result:
    *signal, _ = shape = call.shape(min_rank=2)
    axes = call.numbers(2) if call.has(2) else [call.attr("axis", 1 if call.opset < 20 else -2)]
    is_inverse, is_onesided = call.attr("inverse", 0), call.attr("onesided", 0)
    parts = 1 if is_inverse and is_onesided else 2
    if axes is None:
        return Result(call.dtype(), [*(None if call.has(1) or is_onesided else dim for dim in signal), parts])
    axis = call.axis(axes[0], len(shape))
    length = call.exprs(1)[0] if call.has(1) else (signal[axis] - 1) * 2 if parts == 1 else signal[axis]
    if length is not None and is_onesided and not is_inverse:
        length = length // 2 + 1
    return Result(call.dtype(), [*signal[:axis], length, *signal[axis + 1 :], parts])


def _center_crop_pad(call: Call) -> Result:
    data = call.shape()
    axes = [call.axis(axis, len(data)) for axis in call.attr("axes") or range(len(data))]
    sizes = dict(zip(axes, call.exprs(1), strict=True))
    return Result(call.dtype(), [sizes.get(axis, dim) for axis, dim in enumerate(data)])


def _affine_grid(call: Call) -> Result:
    batch, _, *space = call.exprs(1)
    return Result(call.dtype(), [batch, *space, len(space)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _pool),
    **dict.fromkeys(["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"], _global_pool),
    "Conv": _conv,
    "ConvInteger": _conv,
    "QLinearConv": _qlinear_conv,
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
    "Upsample": _resize,
    "GridSample": grid_sample,
    "AffineGrid": _affine_grid,
    "CenterCropPad": _center_crop_pad,
    "DFT": _dft,
    "STFT": _stft,
}
