"""Convolutions, plain and transposed."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.ops import op_name
from workers.iree_backend.kernels.selection.sums import sums_of_floats
from workers.iree_backend.kernels.writing.terms import number
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.ops.windows.geometries import of_convolution
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


class _PaddedConv(KernelSite):
    """A convolution as if it read the operand of the `Pad` before it, and added those zeros itself."""

    def __init__(self, site: KernelSite, unpadded: ir.Value, pads: list[int]) -> None:
        super().__init__(site.node, site.knowledge)
        self._unpadded, self._pads = unpadded, pads

    def __getitem__(self, position: int) -> ir.Value:
        return super().__getitem__(position) if position else self._unpadded

    def attribute(self, name: str, default: Any = None) -> Any:
        return self._pads if name == "pads" else super().attribute(name, default)


def _with_its_pad(site: KernelSite) -> KernelSite:
    maker = site[0].producer()
    if maker is None or op_name(maker) != "Pad":
        return site
    pad, rank = KernelSite(maker, site.knowledge), len(site.result_shape)
    with contextlib.suppress(UnfitError):
        amounts, filler = pad.numbers(1), pad.term(2) if pad.has(2) else number(0)
        is_plain = pad.attribute("mode", "constant") == "constant" and not pad.has(3) and min(amounts) >= 0
        is_zero = (
            filler.op == "number" and filler.number == 0 and not any(amounts[:2] + amounts[rank : rank + 2])
        )
        if is_plain and is_zero and site.attribute("auto_pad", "NOTSET") == "NOTSET":
            more = amounts[2:rank] + amounts[rank + 2 :]
            pads = [
                own + added for own, added in zip(site.attribute("pads", [0] * len(more)), more, strict=True)
            ]
            return _PaddedConv(site, pad[0], pads)
    return site


def _kernel(site: KernelSite) -> View:
    y = sums_of_floats(site.planner, of_convolution(site, 1), as_float(site.term(0)), as_float(site.term(1)))
    return site.computed(y + as_float(site.along(2, 1, site.result_shape)) if site.has(2) else y)


def _by_phases(site: RewriteSite) -> Replacement:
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
        raise UnfitError("it is dilated, its pads follow from a size, or its filters are not static")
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


def _trimmed(site: RewriteSite, x: ir.Value, axis: int, head: int, tail: int) -> ir.Value:
    return site.op("Slice", x, [head], [-tail or np.iinfo(np.int64).max], [axis]) if head or tail else x


def _phases(
    site: RewriteSite,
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
    site: RewriteSite,
    filters: Sequence[int],
    strides: Sequence[int],
    tails: Sequence[int],
    chosen: Sequence[range],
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


ENTRIES = {
    "Conv": Entry(ByKernel(lambda site: _kernel(_with_its_pad(site))), Iree()),
    "ConvTranspose": Entry(ByKernel(_kernel), Rewrite(_by_phases), Iree()),
}
