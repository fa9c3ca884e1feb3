"""The blocks of convolutional networks, in the manner of `cases`."""

import numpy as np

from tests.workers.iree_backend.kernels.cases import _finished, _window


def image(c, channels, lengths=None):
    """With its channels last, as a convolution leaves it."""
    lengths = lengths or (c.size(2, 40), c.size(2, 70))
    x = c.input((c.size(1, 2), 3, *lengths), dynamic=c.dynamic(0, *range(2, 2 + len(lengths))))
    return c.op("Conv", x, c.array((channels, 3, *[1] * len(lengths))))


def _grouped(c, x, groups, depth, columns, filters, **attributes):
    weights = c.array((groups * columns, depth, *filters)) / np.float32(np.sqrt(depth * np.prod(filters)))
    return c.op("Conv", x, weights, c.array(groups * columns), group=groups, **attributes)


def narrow_groups(c):
    (attributes, filters, lengths), depth, groups = _window(c), c.pick(1, 2, 4, 8, 16, 32), c.size(2, 7)
    x = c.input((c.size(1, 2), groups * depth, *lengths), dynamic=c.dynamic(0, 2))
    c.output(_finished(c, _grouped(c, x, groups, depth, depth * c.pick(1, 1, 2), filters, **attributes)))


def stem(c):
    """Few channels, with pads that may follow from the image's size, or in patches."""
    depth, size, stride = c.size(1, 4), c.pick(1, 2, 3, 7), c.pick(1, 2)
    x = c.input((c.size(1, 2), depth, c.size(7, 20), c.size(7, 40)), dynamic=c.dynamic(0, 2, 3))
    how = c.pick({"pads": [size // 2] * 4}, {"auto_pad": c.pick("SAME_UPPER", "SAME_LOWER")}, {})
    y = _grouped(c, x, 1, depth, c.size(2, 40), (size, size), strides=[stride if how else size] * 2, **how)
    c.output(y, c.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"))


def bottleneck(c):
    """A product whose result only a window reads."""
    depth, size = c.pick(1, 1, 4, 16), c.pick(3, 3, 5)
    groups = c.size(2, 150 // depth)
    x, how = (
        _finished(c, image(c, groups * depth)),
        c.pick({"pads": [size // 2] * 4}, {"auto_pad": "SAME_UPPER"}),
    )
    c.output(
        _finished(c, _grouped(c, x, groups, depth, depth, (size, size), strides=[c.pick(1, 2)] * 2, **how))
    )


def group_norm(c):
    groups, width = c.pick((1, c.size(2, 70)), (c.size(2, 70), 1), (c.size(2, 9), c.size(2, 9)))
    x, channels = c.op("Add", image(c, groups * width), 3.0), groups * width
    if c.pick(True, False):
        y = c.op("GroupNormalization", x, c.array(channels), c.array(channels), num_groups=groups)
    else:
        y = c.op(
            "InstanceNormalization", c.op("Reshape", x, [0, groups, -1]), c.array(groups), c.array(groups)
        )
        y = c.op("Mul", c.op("Reshape", y, c.op("Shape", x)), c.array((channels, 1, 1)))
    c.output(_finished(c, y))


def dense_block(c):
    widths = [c.size(1, 40) for _ in range(c.pick(2, 7, 30))]
    x, total = image(c, sum(widths), (7, 11)), sum(widths)
    parts = c.op("Split", x, widths, axis=1, results=len(widths))
    statistics = *(c.array(total) for _ in range(3)), np.abs(c.array(total))
    y = _finished(c, c.op("BatchNormalization", c.op("Concat", *parts[::-1], axis=1), *statistics))
    c.output(_grouped(c, y, 1, total, c.size(1, 70), (1, 1)) if c.pick(True, True, False) else y)


def standardised_weights(c):
    """As each of torch's exporters writes them."""
    columns, depth = c.size(2, 40), c.size(2, 20)
    flat, ones = (
        c.op("Reshape", c.array((columns, depth, 3, 3)), [1, columns, -1]),
        np.ones(columns, np.float32),
    )
    if c.pick(True, False):
        weights, *_ = c.op("BatchNormalization", flat, ones, ones / 9, ones, ones, training_mode=1, results=3)
    else:
        centred = c.op("Sub", flat, c.op("ReduceMean", flat, [0, 2]))
        moments = (
            c.op("ReduceMean", each, [0, 2], keepdims=0) for each in (flat, c.op("Mul", centred, centred))
        )
        weights = c.op("BatchNormalization", flat, ones, ones / 9, *moments)
    c.output(c.op("Conv", image(c, depth, (4, 5)), c.op("Reshape", weights, [columns, depth, 3, 3])))


def border(c):
    lengths = [c.size(3, 9) for _ in range(c.size(1, 3))]
    pads = [pad for _ in range(2) for pad in (0, 0, *(c.size(0, 2) for _ in lengths))]
    x, mode = image(c, c.size(2, 40), lengths), c.pick("constant", "edge", "reflect")
    c.output(c.op("Pad", x, pads, c.pick("", 1.5), mode=mode))


FAMILIES = {
    each.__name__: each
    for each in (narrow_groups, stem, bottleneck, group_norm, dense_block, standardised_weights, border)
}
