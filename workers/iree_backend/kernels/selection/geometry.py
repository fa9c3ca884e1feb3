"""How a product, a convolution or a pool reads its input, in the terms that the kernels share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.families.sliding import Slide, taps_of
from workers.iree_backend.kernels.selection.reading import Reading
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Shape, UnfitError, View, inverse, static

_MOST_POOLED = 1 << 14


@dataclass(frozen=True)
class Geometry:
    batch: Expr
    slides: tuple[Slide, ...]
    groups: int
    filters: tuple[int, ...]
    depth: int
    columns: int
    """Both are of one group."""
    source: Callable[[Term], Term]
    """Gives the node's input the axes batch, one for each slide, and channel."""
    weights: Callable[[Term], Term]
    """Gives its weights the axes group, filter..., depth and column."""
    result: Callable[[View], View]
    """Gives rows of results the node's own shape."""
    channel_axis: int
    """Of the node's result."""

    @property
    def source_shape(self) -> Shape:
        return self.batch, *(slide.length for slide in self.slides), Expr.of(self.groups * self.depth)

    @property
    def result_shape(self) -> Shape:
        rows = self.batch * product(slide.result_length for slide in self.slides)
        return rows, Expr.of(self.groups * self.columns)

    @property
    def is_depthwise(self) -> bool:
        is_plain = bool(self.slides) and all(slide.results is None for slide in self.slides)
        return is_plain and self.depth == self.columns == 1 < self.groups

    @property
    def products(self) -> int:
        """In each sum."""
        return math.prod(self.filters) * self.depth


def of_matrices(node: Reading, weights_at: int) -> Geometry:
    left, right, shape = node.shape_of(0), node.shape_of(weights_at), node.shape
    if len(right) < 2 or product(right[:-2]) != ONE:
        raise UnfitError("the weights are not one matrix")
    flips = [bool(node.attribute(name)) for name in ("transA", "transB")]
    depth, columns = static(*right[-2:][:: -1 if flips[1] else 1])
    rows = product(shape[:-1])
    if left[0 if flips[0] else -1] != Expr.of(depth):
        raise UnfitError("only a run can tell whether the sizes fit")

    def matrix(term: Term, is_flipped: bool, shape: Sequence[Expr | int]) -> Term:
        return (term.transposed((1, 0)) if is_flipped else term).reshaped(list(map(Expr.of, shape)))

    return Geometry(
        *(rows, (), 1, (), depth, columns),
        source=lambda term: matrix(term, flips[0], (rows, depth)),
        weights=lambda term: matrix(term, flips[1], (1, depth, columns)),
        result=lambda view: view.reshaped(shape),
        channel_axis=-1,
    )


def of_convolution(node: Reading, weights_at: int) -> Geometry:
    groups, (first, second, *filters) = node.attribute("group", 1), static(*node.shape_of(weights_at))
    is_transposed = node.node.op_type == "ConvTranspose"
    split = [Expr.of(size) for size in (groups, first // groups, second, *filters)]
    depth, columns = (first // groups, second) if is_transposed else (second, first // groups)
    order = (0, *range(3, len(split)), *((1, 2) if is_transposed else (2, 1)))
    slides = _spreading(node, filters) if is_transposed else _sliding(node, filters)
    return _channels_last(
        node, slides, groups, filters, depth, columns, lambda w: w.reshaped(split).transposed(order)
    )


def of_pool(node: Reading) -> Geometry:
    filters, (channels,) = node.attribute("kernel_shape"), static(node.shape[1])
    slides = [_within_reach(slide) for slide in _sliding(node, filters)]
    if taps_of(slides) > _MOST_POOLED:
        raise UnfitError("its window may be far larger than its input")
    return _channels_last(node, slides, channels, filters, 1, 1, lambda weights: weights)


def _within_reach(slide: Slide) -> Slide:
    """Without the taps that lie past the input even at the first place. Some models pool all of it that way.

    An input that is shorter than the window, by less than a stride, still has one result.
    """
    if slide.length.constant is None:
        return replace(slide, overhangs=slide.overhangs or min(slide.step, slide.taps) > 1)
    return replace(slide, taps=min(slide.taps, -((slide.origin - slide.length.constant) // slide.dilation)))


def _channels_last(
    node: Reading,
    slides: Sequence[Slide],
    groups: int,
    filters: Sequence[int],
    depth: int,
    columns: int,
    weights: Callable[[Term], Term],
) -> Geometry:
    shape, order = node.shape, (0, *range(2, len(node.shape)), 1)
    if node.shape_of(0)[1] != Expr.of(groups * depth):
        raise UnfitError("only a run can tell whether the channels fit")
    return Geometry(
        *(shape[0], tuple(slides), groups, tuple(filters), depth, columns),
        source=lambda term: term.transposed(order),
        weights=weights,
        result=lambda view: view.reshaped([shape[axis] for axis in order]).transposed(inverse(order)),
        channel_axis=1,
    )


def _settings(node: Reading, filters: Sequence[int]) -> list[tuple[Expr, Expr, int, int, int, int]]:
    """For each axis: the lengths before and after, the filter's, the stride, the dilation and the first pad."""
    count = len(filters)
    defaults = {"strides": [1] * count, "dilations": [1] * count, "pads": [0] * count}
    listed = [(node.attribute(name) or default)[:count] for name, default in defaults.items()]
    return list(zip(node.shape_of(0)[2:], node.shape[2:], filters, *listed, strict=True))


def _sliding(node: Reading, filters: Sequence[int]) -> list[Slide]:
    slides, mode = [], node.attribute("auto_pad", "NOTSET")
    for before, after, taps, step, dilation, pad in _settings(node, filters):
        excess = (after - 1) * step + (taps - 1) * dilation + 1 - before
        if mode.startswith("SAME"):
            if excess.constant is None or excess.constant < 0 or dilation > 1:
                raise UnfitError("its pads depend on the input's size, or runtimes disagree on them")
            pad = (excess.constant + (mode == "SAME_LOWER")) // 2
        is_unpadded = mode in ("NOTSET", "VALID") and not any(node.attribute("pads", ()))
        if mode == "VALID" and not is_unpadded:
            raise UnfitError("it is padded and not padded")
        is_inside = (is_unpadded and not node.attribute("ceil_mode")) or (pad == 0 and excess == ZERO)
        is_inside &= excess.constant is None or excess.constant <= 0
        slides.append(Slide(before, after, taps, step, dilation, -pad, not is_inside))
    return slides


def _spreading(node: Reading, filters: Sequence[int]) -> list[Slide]:
    """A transposed convolution is a plain one for each phase of its stride, with its taps in reverse."""
    if node.attribute("output_shape") or node.attribute("auto_pad", "NOTSET") != "NOTSET":
        raise UnfitError("its pads follow from the result's size")
    slides = []
    for before, after, size, stride, dilation, pad in _settings(node, filters):
        if stride > 1 and dilation > 1:
            raise UnfitError("its phases have unlike taps")
        first, last = pad // stride, (after + (pad - 1)) // stride
        taps, shift = -(-size // stride), first * stride - pad
        slides.append(Slide(before, last - first + 1, taps, 1, -dilation, first, True, after, stride, shift))
    return slides
