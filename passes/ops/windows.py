"""Convolutions and pools, and the other ops that slide over or resample a signal or an image."""

from passes.ops.needs import Needs, any_of, at_most, below, equal, fits, multiple, single
from passes.ops.record import Op, Operands, Shape, alike, nothing


def convolution(given: Operands, weights: int = 1, bias: int = 2) -> Needs:
    (maps, channels, *window), groups = given[weights], given.attribute("group", 1)
    yield from equal(given[0][1], channels * groups)
    yield from multiple(maps, groups, "the number of filters")
    yield from fits(given[bias], [maps])
    yield from _window(given, tuple(window))
    rank, padding = len(window), given.attribute("auto_pad", "NOTSET")
    pads = (padding == "NOTSET" and given.attribute("pads", ())) or [0] * 2 * rank
    for axis, step in enumerate(given.attribute("dilations", ()) or [1] * rank):
        reach = 1 if padding.startswith("SAME") else (window[axis] - 1) * step + 1
        length = given[0][2 + axis] + pads[axis] + pads[rank + axis]
        yield from at_most(reach, length, "the image is too small for the window")


def _transposed(given: Operands) -> Needs:
    (channels, maps, *window), groups = given[1], given.attribute("group", 1)
    yield from equal(given[0][1], channels)
    yield from multiple(channels, groups, "the number of channels")
    yield from fits(given[2], [maps * groups])
    yield from _window(given, tuple(window))
    for dim in given.result()[2:]:
        yield from at_most(1, dim, "the image is too small for the pads")
    yield from at_most(1, any_of(given[0][1:]), "the image must not be empty")


def _window(given: Operands, window: Shape) -> Needs:
    yield from fits(window, given.attribute("kernel_shape", ()))
    yield from at_most(1, any_of(window), "the window must not be empty")


def pool(given: Operands) -> Needs:
    for dim in given[0][1:]:
        yield from at_most(any_of(given[0][:1]), dim, "only the batch may be empty")


def _causal_convolution(given: Operands) -> Needs:
    (batch, channels, length), window = given[0], given[1][2]
    yield from at_most(1, length, "the signal must not be empty")
    yield from fits(given[1], (channels, 1))
    yield from at_most(1, window, "the window must not be empty")
    yield from fits(given[2], [channels])
    yield from fits(given[3], (batch, channels, (window - 1) * given.attribute("dilation", 1)))


def _resize(given: Operands) -> Needs:
    if sizes := given.integers(3):
        yield from at_most(any_of(sizes), any_of(given[0]), "an empty tensor cannot grow")
        if given.attribute("mode", "nearest") != "nearest" and len(sizes) == len(given[0]) > 3:
            batch, first, *_, last = (size - dim for size, dim in zip(sizes, given[0], strict=True))
            yield from equal(batch, 0, "it does not interpolate between the items of a batch")
            yield from equal(
                first * last if len(sizes) == 4 else first, 0, "it does not interpolate between channels"
            )


def _grid_sample(given: Operands) -> Needs:
    yield from equal(given[1][0], given[0][0])
    yield from equal(given[1][-1], len(given[0]) - 2)


def _roi_align(given: Operands) -> Needs:
    yield from fits(given[1], (given[2][0], 4))
    yield from below(2, given[0][0])


def _short_transform(given: Operands) -> Needs:
    yield from single(given[1], "the step")
    yield from single(given[3], "the length of a frame")
    for length in given.integers(3) or given[2]:
        yield from fits(given[2], [length])
        yield from at_most(length, given[0][1], "the signal is shorter than a frame")


STANDARD = {
    **alike("AffineGrid DFT", Op(nothing)),
    **alike("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", Op(pool)),
    **alike("Resize Upsample", Op(_resize)),
    "CausalConvWithState": Op(_causal_convolution),
    "Conv": Op(convolution),
    "ConvTranspose": Op(_transposed),
    "GridSample": Op(_grid_sample),
    "RoiAlign": Op(_roi_align),
    "STFT": Op(_short_transform),
}
