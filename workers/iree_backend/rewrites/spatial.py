"""Ops that move along the axes of an image or a signal."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_PLAIN_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
# onnxruntime takes a coordinate within a millionth of the middle for a tie.
ROUNDS_UP_ABOVE = {"ceil": 0, "floor": 1, "round_prefer_ceil": 0.499999, "round_prefer_floor": 0.500001}


def _resize(site: Site) -> Replacement:
    """One axis after another, by gathering. IREE takes few ranks and modes, and ignores a stated scale."""
    op, x, rank = site.op, site[0], site.rank(site[0])
    coordinates = site.attribute("coordinate_transformation_mode", "half_pixel")
    sizes = site.optional(3) if site.optional(3) is not None and site.dims(site[3]) != [0] else None
    scales = site.known(site[2]) if sizes is None else None
    if not _is_plain_resize(site) or (scales is None if sizes is None else site.comes_from_data(3)):
        return None
    before, after = site.symbolic(x), site.symbolic(site.node.outputs[0])
    for place, axis in enumerate(axis % rank for axis in site.attribute("axes", range(rank))):
        if before[axis] == after[axis] if scales is None else scales[place] == 1:
            continue
        old = site.cast(site.size(x, axis), _FLOAT)
        if (static := after[axis].constant) is not None:
            count = site.constant([static])
        elif scales is None:
            count = op("Gather", sizes, [place])
        else:
            count = site.cast(op("Mul", old, float(scales[place])), _INT64)
        new = site.cast(count, _FLOAT)
        scale = op("Div", new, old) if scales is None else site.constant(scales[place], _FLOAT)
        at = site.cast(site.counting(count), _FLOAT)
        x = _sample(site, x, axis, _source(site, coordinates, at, scale, old, new), op("Sub", old, 1))
    return op("Identity", x)


def _is_plain_resize(site: Site) -> bool:
    """The other forms are a procedure."""
    return (
        site.attribute("mode") != "cubic"
        and site.attribute("coordinate_transformation_mode", "half_pixel") in _PLAIN_COORDINATES
        and not site.attribute("antialias")
        and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    )


def _source(site: Site, mode: str, at: ir.Value, scale: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """In float32 and in onnxruntime's order, since a coordinate may fall exactly between two elements."""
    op = site.op
    if mode == "asymmetric":
        return op("Div", at, scale)
    if mode == "align_corners":
        return op("Div", op("Mul", at, op("Sub", old, 1)), op("Max", op("Sub", new, 1), 1))
    centred = op("Sub", op("Div", op("Add", at, 0.5), scale), 0.5)
    return centred if mode == "half_pixel" else op("Mul", centred, op("Min", op("Sub", new, 1), 1))


def _sample(site: Site, x: ir.Value, axis: int, source: ir.Value, last: ir.Value) -> ir.Value:
    op = site.op
    source = op("Min", op("Max", source, 0), last)
    low = op("Floor", source)
    past = op("Sub", source, low)

    def take(whole: ir.Value) -> ir.Value:
        return op("Gather", x, site.cast(whole, _INT64), axis=axis)

    if site.attribute("mode", "nearest") == "nearest":
        rounding = site.attribute("nearest_mode", "round_prefer_floor")
        return take(op("Where", op("Greater", past, ROUNDS_UP_ABOVE[rounding]), op("Add", low, 1), low))
    high = op("Min", op("Add", low, 1), last)
    past = op("Where", op("Equal", low, high), 0.5, past)  # So that an infinity at the edge meets no 0.
    share = site.along(site.cast(past, site.dtype(x)), axis, site.rank(x))
    return op("Add", op("Mul", take(low), op("Sub", 1, share)), op("Mul", take(high), share))


def _pad(site: Site) -> Replacement:
    """IREE pads only with a constant, and a negative pad makes it read out of bounds."""
    op, x, rank = site.op, site[0], site.rank(site[0])
    pads = None if site.optional(1) is None else site.shapes.value(site[1])
    axes = np.arange(rank) if site.optional(3) is None else site.known(site[3])
    if not isinstance(pads, tuple) or axes is None:
        return None
    is_constant = site.attribute("mode", "constant") == "constant"
    if is_constant and site.optional(3) is None and all(pad.is_known_nonnegative() for pad in pads):
        return None

    def part(at: int, sign: int) -> ir.Value:
        """What a pad adds, or with a negative sign what it takes away."""
        if (static := pads[at].constant) is not None:
            return site.constant([max(sign * static, 0)])
        return op("Max", op("Mul", op("Gather", site[1], [at]), sign), 0)

    added = [site.constant([0])] * (2 * rank)
    for head, axis in enumerate(int(axis) % rank for axis in axes):
        tail = head + len(axes)
        if not (pads[head].is_known_nonnegative() and pads[tail].is_known_nonnegative()):
            x = op("Slice", x, part(head, -1), op("Sub", site.size(x, axis), part(tail, -1)), [axis])
        added[axis], added[rank + axis] = part(head, 1), part(tail, 1)
        if not is_constant and (pads[head].constant, pads[tail].constant) != (0, 0):
            x = _padded_with_itself(site, x, axis, added[axis], added[rank + axis])
    if not is_constant:
        return op("Identity", x)
    return op("Pad", x, op("Concat", *added, axis=0), site.optional(2))


def _padded_with_itself(site: Site, x: ir.Value, axis: int, head: ir.Value, tail: ir.Value) -> ir.Value:
    op, size, mode = site.op, site.size(x, axis), site.attribute("mode")
    at, last = op("Sub", site.counting(op("Add", op("Add", size, head), tail)), head), op("Sub", size, 1)
    if mode == "edge":
        source = op("Min", op("Max", at, 0), last)
    elif mode == "wrap":
        source = op("Mod", at, size)
    else:
        turn = op("Mod", op("Abs", at), op("Max", op("Mul", last, 2), 1))
        source = op("Sub", last, op("Abs", op("Sub", last, turn)))
    return op("Gather", x, source, axis=axis)


def _trimmed(site: Site, x: ir.Value, axis: int, head: int, tail: int) -> ir.Value:
    return site.op("Slice", x, [head], [-tail or np.iinfo(np.int64).max], [axis]) if head or tail else x


def _phases(
    site: Site,
    filters: Sequence[int],
    strides: Sequence[int],
    tails: Sequence[int],
    chosen: Sequence[range] = (),
) -> ir.Value:
    """With the axes batch, channel, phase... and place..., for the `chosen` phases along the first axes.

    Where the stride does not divide the filter, the later phases have a tap less. They are a convolution of their
    own, since a weight of 0 would make NaN of an infinity.
    """
    if len(chosen) == len(strides):
        return _even_phases(site, filters, strides, tails, chosen)
    axis = len(chosen)
    size, stride = filters[2 + axis], strides[axis]
    kinds = filter(None, (range(size % stride), range(size % stride, stride * (size >= stride))))
    parts = [_phases(site, filters, strides, tails, [*chosen, kind]) for kind in kinds]
    joined = site.op("Concat", *parts, axis=2 + axis) if len(parts) > 1 else parts[0]
    if size >= stride:
        return joined
    pads = np.zeros(2 * site.rank(joined), np.int64)
    pads[site.rank(joined) + 2 + axis] = stride - size
    return site.op("Pad", joined, pads)


def _even_phases(
    site: Site, filters: Sequence[int], strides: Sequence[int], tails: Sequence[int], chosen: Sequence[range]
) -> ir.Value:
    op, weight, groups, count = site.op, site[1], site.attribute("group", 1), len(strides)
    taps, widths, channels = [], list(map(len, chosen)), groups * filters[1]
    for axis, (size, stride, phases) in enumerate(zip(filters[2:], strides, chosen, strict=True)):
        backwards = [at for phase in phases for at in reversed(range(phase, size, stride))]
        weight = weight if backwards == list(range(size)) else op("Gather", weight, backwards, axis=2 + axis)
        taps.append(len(backwards) // len(phases))
    split = [size for pair in zip(widths, taps, strict=True) for size in pair]
    weight = op("Reshape", weight, [groups, filters[0] // groups, filters[1], *split])
    phase_axes = range(3, 3 + 2 * count, 2)
    weight = op("Transpose", weight, perm=[0, 2, *phase_axes, 1, *(axis + 1 for axis in phase_axes)])
    weight = op("Reshape", weight, [channels * math.prod(widths), filters[0] // groups, *taps])
    y = op(
        "Conv", site[0], weight, group=groups, pads=[*(tap - 1 for tap in taps), *tails], kernel_shape=taps
    )
    lengths = (site.size(y, 2 + axis) for axis in range(count))
    return op("Reshape", y, op("Concat", site.size(y, 0), [channels, *widths], *lengths, axis=0))


def _conv_transpose(site: Site) -> Replacement:
    """A convolution that makes each phase of the stride as a channel of its own.

    IREE refuses groups, and spends all but one in `stride` of its products on inserted zeros.
    """
    op, x, filters = site.op, site[0], site.static(site[1])
    count, groups = site.rank(x) - 2, site.attribute("group", 1)
    strides, pads = site.attribute("strides", [1] * count), site.attribute("pads", [0] * 2 * count)
    if (
        filters is None
        or max(site.attribute("dilations", [1])) > 1
        or site.attribute("output_shape")
        or site.attribute("auto_pad", "NOTSET") != "NOTSET"
    ):
        return None
    taps = [-(-size // stride) for size, stride in zip(filters[2:], strides, strict=True)]
    spare = [tap * stride - size for tap, stride, size in zip(taps, strides, filters[2:], strict=True)]
    longer = site.attribute("output_padding", [0] * count)
    tails = [zeros + pad - more for zeros, pad, more in zip(spare, pads[count:], longer, strict=True)]
    extra = [max(-(tail // stride), 0) for tail, stride in zip(tails, strides, strict=True)]

    places = [tap - 1 + more for tap, more in zip(taps, extra, strict=True)]
    y, channels = _phases(site, filters, strides, places), groups * filters[1]
    batch, lengths = site.size(y, 0), [site.size(y, 2 + count + axis) for axis in range(count)]
    y = op("Transpose", y, perm=[0, 1, *(2 + at + axis for axis in range(count) for at in (count, 0))])
    whole = [op("Mul", length, stride) for length, stride in zip(lengths, strides, strict=True)]
    y = op("Reshape", y, op("Concat", batch, [channels], *whole, axis=0))
    for axis in range(count):
        y = _trimmed(site, y, 2 + axis, pads[axis], tails[axis] + extra[axis] * strides[axis])
    bias = site.optional(2)
    return y if bias is None else op("Add", y, site.along(bias, 1, count + 2))


REWRITES: dict[str, Rewrite] = {
    "ConvTranspose": _conv_transpose,
    "Pad": _pad,
    "Resize": _resize,
}
