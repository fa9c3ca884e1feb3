"""Reads a convolution or a pool as the `Geometry` that its kernel is built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from passes.shapes import Expr
from passes.symbolic.expr import ZERO, extremum
from workers.iree_backend.kernels.families.sliding import Slide
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, inverse, static
from workers.iree_backend.ways.kernels import KernelSite


def of_convolution(site: KernelSite, weights_at: int) -> Geometry:
    site.require_weights(weights_at)
    groups, (first, second, *filters) = site.attribute("group", 1), static(*site.shape_of(weights_at))
    is_transposed = site.node.op_type == "ConvTranspose"
    split = [Expr.of(size) for size in (groups, first // groups, second, *filters)]
    depth, columns = (first // groups, second) if is_transposed else (second, first // groups)
    order = (0, *range(3, len(split)), *((1, 2) if is_transposed else (2, 1)))
    slides = _spreading(site, filters) if is_transposed else _sliding(site, filters)
    return _channels_last(
        site, slides, groups, filters, depth, columns, lambda w: w.reshaped(split).transposed(order)
    )


def of_pool(site: KernelSite) -> Geometry:
    filters, (channels,) = site.attribute("kernel_shape"), static(site.result_shape[1])
    slides = [_within_reach(slide) for slide in _sliding(site, filters)]
    return _channels_last(site, slides, channels, filters, 1, 1, lambda weights: weights)


def _within_reach(slide: Slide) -> Slide:
    """Without the taps that lie past the input even at the first place. Some models pool all of it that way.

    An input that is shorter than the window, by less than a stride, still has one result.
    """
    if (room := (slide.length - slide.origin).constant) is None:
        return replace(slide, overhangs=slide.overhangs or min(slide.step, slide.taps) > 1)
    return replace(slide, taps=min(slide.taps, math.ceil(room / slide.dilation)))


def _channels_last(
    site: KernelSite,
    slides: Sequence[Slide],
    groups: int,
    filters: Sequence[int],
    depth: int,
    columns: int,
    weights: Callable[[Term], Term],
) -> Geometry:
    shape, order = site.result_shape, (0, *range(2, len(site.result_shape)), 1)
    if site.shape_of(0)[1] != Expr.of(groups * depth):
        raise UnfitError("only a run can tell whether the channels fit")
    return Geometry(
        *(shape[0], tuple(slides), groups, tuple(filters), depth, columns),
        source=lambda term: term.transposed(order),
        weights=weights,
        result=lambda view: view.reshaped([shape[axis] for axis in order]).transposed(inverse(order)),
        channel_axis=1,
    )


def _settings(site: KernelSite, filters: Sequence[int]) -> list[tuple[Expr, Expr, int, int, int, int]]:
    """For each axis: the lengths before and after, the filter's, the stride, the dilation and the first pad."""
    count = len(filters)
    defaults = {"strides": [1] * count, "dilations": [1] * count, "pads": [0] * count}
    listed = [(site.attribute(name) or default)[:count] for name, default in defaults.items()]
    return list(zip(site.shape_of(0)[2:], site.result_shape[2:], filters, *listed, strict=True))


def _sliding(site: KernelSite, filters: Sequence[int]) -> list[Slide]:
    slides, mode = [], site.attribute("auto_pad", "NOTSET")
    for before, after, taps, step, dilation, pad in _settings(site, filters):
        excess = (after - 1) * step + (taps - 1) * dilation + 1 - before
        head = Expr.of(pad)
        if mode.startswith("SAME"):
            if dilation > 1 or not (taps + 1 >= step or (excess + 1).is_known_nonnegative()):
                raise UnfitError("runtimes disagree on its pads")
            head = extremum("max", [excess + int(mode == "SAME_LOWER"), 0]) // 2
        is_unpadded = mode in ("NOTSET", "VALID") and not any(site.attribute("pads", ()))
        if mode == "VALID" and not is_unpadded:
            raise UnfitError("it is padded and not padded")
        is_inside = (is_unpadded and not site.attribute("ceil_mode")) or (head == excess == ZERO)
        is_inside &= excess.constant is None or excess.constant <= 0
        slides.append(Slide(before, after, taps, step, dilation, -head, not is_inside))
    return slides


def _spreading(site: KernelSite, filters: Sequence[int]) -> list[Slide]:
    """A transposed convolution is a plain one for each phase of its stride, with its taps in reverse."""
    if site.attribute("output_shape") or site.attribute("auto_pad", "NOTSET") != "NOTSET":
        raise UnfitError("its pads follow from the result's size")
    slides = []
    for before, after, size, stride, dilation, pad in _settings(site, filters):
        if stride > 1 and dilation > 1:
            raise UnfitError("its phases have unlike taps")
        first, last = pad // stride, (after + (pad - 1)) // stride
        taps, shift = -(-size // stride), first * stride - pad
        slides.append(
            Slide(before, last - first + 1, taps, 1, -dilation, Expr.of(first), True, after, stride, shift)
        )
    return slides
