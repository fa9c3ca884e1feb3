"""Convolutions."""

import math
from typing import Any

from passes.ops.products import WEIGHT_AND_BIAS
from passes.ops.record.broadcasting import agree
from passes.ops.record.needs import Needs, any_of, at_most, equal, fits, multiple
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, PRODUCT_COST, NeedsRule, Op, ShapeRule
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView, Shape
from passes.ops.windows.sliding import SAME, per_axis, windows
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import Output


def conv_dims(view: NodeView, weights: int = 1) -> list[Expr]:
    (batch, channels, *space), (maps, group_channels, *kernel) = view.shape(0, 3), view.shape(weights, 3)
    agree([channels, group_channels * view.attribute("group", 1)])
    shape = [batch, maps]
    for length, stride, window, before, after in windows(view, space, kernel):
        if view.attribute("auto_pad") in SAME:
            shape.append((length + stride - 1) // stride)
        else:
            shape.append((length + before + after - window) // stride + 1)
    return shape


def _conv_shape(view: NodeView) -> Output:
    return Output(view.dtype(), conv_dims(view))


def conv_needs(view: NodeView, weights: int = 1, bias: int = 2) -> Needs:
    """Channels that match the weights, and an image that holds a window."""
    (maps, channels, *window), groups = view[weights], view.attribute("group", 1)
    yield from equal(view[0][1], channels * groups)
    yield from multiple(maps, groups, "the number of filters")
    yield from fits(view[bias], [maps])
    yield from _window_needs(view, tuple(window))
    rank, padding = len(window), view.attribute("auto_pad", "NOTSET")
    pads = (padding == "NOTSET" and view.attribute("pads", ())) or [0] * 2 * rank
    for axis, step in enumerate(view.attribute("dilations", ()) or [1] * rank):
        reach = 1 if padding.startswith("SAME") else (window[axis] - 1) * step + 1
        length = view[0][2 + axis] + pads[axis] + pads[rank + axis]
        yield from at_most(reach, length, "the image is too small for the window")


def _window_needs(view: NodeView, window: Shape) -> Needs:
    yield from fits(window, view.attribute("kernel_shape", ()))
    yield from at_most(1, any_of(window), "the window must not be empty")


def _transposed_shape(view: NodeView) -> Output:
    (batch, channels, *space), (inputs, maps, *kernel) = view.shape(0, 3), view.shape(1, 3)
    agree([channels, inputs])
    shape = [batch, maps * view.attribute("group", 1)]
    if asked := view.attribute("output_shape"):
        return Output(view.dtype(), [*shape, *asked[-len(space) :]])
    extras = per_axis(view, "output_padding", 0, len(space))
    for (length, stride, window, before, after), extra in zip(
        windows(view, space, kernel), extras, strict=True
    ):
        full = (length - 1) * stride + extra + window
        same = view.attribute("auto_pad") in SAME
        shape.append(view.extremum("min", [length * stride, full]) if same else full - before - after)
    return Output(view.dtype(), shape)


def _transposed_needs(view: NodeView) -> Needs:
    """Channels that match the weights, and an image that outlasts the pads."""
    (channels, maps, *window), groups = view[1], view.attribute("group", 1)
    yield from equal(view[0][1], channels)
    yield from multiple(channels, groups, "the number of channels")
    yield from fits(view[2], [maps * groups])
    yield from _window_needs(view, tuple(window))
    for dim in view.result()[2:]:
        yield from at_most(1, dim, "the image is too small for the pads")
    yield from at_most(1, any_of(view[0][1:]), "the image must not be empty")


def _col2im_shape(view: NodeView) -> Output:
    (batch, rows, *_), image, block = view.shape(0, 3), view.sizes(1), view.constants(2)
    channels = rows // math.prod(block) if block and min(block) > 0 else None
    return Output(view.dtype(), [batch, channels, *image])


def _col2im_needs(view: NodeView) -> Needs:
    """A column for each place of the block in the image, and whole blocks in each column."""
    image, block = view.integers(1), view.numbers(2)
    if image is None or block is None:
        return
    places = [
        (length + before + after - window) // stride + 1
        for length, stride, window, before, after in windows(view, image, block)
    ]
    yield from equal(len(view[0]), 3, "the columns must have three dims")
    for count in places:
        yield from at_most(1, count, "the image is too small for the block")
    yield from equal(view[0][2], product(places), "there must be a column for each place of the block")
    yield from multiple(view[0][1], math.prod(block), "the length of a column")
    yield from at_most(1, view[0][1], "a column must not be empty")


def convolution(
    names: str, shape: ShapeRule | None, needs: NeedsRule | None, weights: int = 1, **rest: Any
) -> Op:
    """`weights` is their place. Their first axis is that of the result's channels."""

    def work(view: NodeView) -> Expr:
        return product(view.result()) * product(view[weights][1:])

    def terms(view: NodeView) -> int:
        return math.prod(dim.constant or 1 for dim in view[weights][1:])

    return Op(names, shape, needs, T.CONVOLVES, cost=PRODUCT_COST, work=work, terms=terms, **rest)


RECORDS = (
    convolution("Conv", _conv_shape, conv_needs, values=WEIGHT_AND_BIAS, factors=2),
    Op(
        "ConvTranspose",
        _transposed_shape,
        _transposed_needs,
        T.CONVOLVES,
        values=WEIGHT_AND_BIAS,
        cost=PRODUCT_COST,
        work=lambda view: product(view[0]) * product(view[1][1:]),
        terms=lambda view: math.prod(dim.constant or 1 for dim in (*view[1][:1], *view[1][2:])),
        factors=2,
    ),
    convolution("DeformConv", BY_ONNX, NOT_COMPILED),
    convolution("FusedConv", _conv_shape, NOT_COMPILED, domain=MICROSOFT, factors=2),
    Op("Col2Im", _col2im_shape, _col2im_needs, deciding=(1, 2)),
)
