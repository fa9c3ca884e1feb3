"""Ops that slide along an image or a signal, with their attributes in seeded combinations."""

import itertools
import math
import random

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.reductions import far_from_zero
from tests.sweep.values import F16, F32, F64, I8, I32, I64, TYPES, U8, ints, normal, scattered, with_specials

COORDINATES = (
    *("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    "tf_crop_and_resize",
)
_ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")


def cases():
    for family in (_pools, _convolutions, _resizes, _pads, _sampling, _columns):
        yield from family()


def written(attributes):
    listed = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
    return f"<{listed}>" if listed else ""


def window(draw, count):
    """The attributes that pools and convolutions share."""
    kernel = [draw.randint(1, 4) for _ in range(count)]
    attributes = {"kernel_shape": kernel, "strides": [draw.randint(1, 3) for _ in kernel]}
    padding = draw.choice(["even", "uneven", "uneven", "SAME_UPPER", "SAME_LOWER", "VALID"])
    if padding.isupper():
        attributes["auto_pad"] = padding
    else:
        pads = [draw.randrange(size) for size in kernel * 2]
        attributes["pads"] = pads if padding == "uneven" else pads[:count] * 2
    if draw.random() < 0.3:
        attributes["dilations"] = [draw.randint(1, 2) for _ in kernel]
    return attributes


def images(draw, count, channels, dynamic, dtype=F32):
    """If the dims are open, at sizes with each remainder by a stride."""
    lengths = draw.sample(range(7, 12), count)
    return [
        normal(2, channels, *(length + more for length in lengths), dtype=dtype, mean=-1)
        for more in range(3 if dynamic else 1)
    ]


def _pools():
    for op, number in itertools.product(("AveragePool", "LpPool", "MaxPool"), range(28)):
        draw, dynamic = random.Random(f"{op}{number}"), number % 2 == 1
        count = draw.choice([1, 2, 2, 2, 3])
        attributes = window(draw, count) | {"ceil_mode": int(draw.random() < 0.4)}
        outputs, dtype = "y", draw.choice([F32] * 5 + [F16])
        if op == "AveragePool":
            attributes["count_include_pad"] = draw.randint(0, 1)
        elif op == "LpPool":
            attributes["p"] = draw.randint(1, 3)
        elif draw.random() < 0.25:
            outputs, attributes["storage_order"] = "y, y1", int(draw.random() < 0.3)
        else:
            dtype = draw.choice([F32, F32, F32, F16, F64, I8, U8])
        x = images(draw, count, 3, dynamic, dtype)
        yield Case(f"{outputs} = {op}{written(attributes)}(x)", {"x": x}, dynamic=dynamic, floor=1)
    for op in ("AveragePool", "LpPool", "MaxPool"):
        nodes = f"y = {op}<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(x)"
        yield Case(nodes, {"x": with_specials(normal(1, 2, 4, 4))}, floor=1)
        yield Case(f"y = {op}<kernel_shape = [300, 400]>(x)", {"x": far_from_zero(1, 2, 300, 401)})
        nodes = f'y = {op}<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(x)'
        x = [normal(1, 1, *sizes) for sizes in ((8, 9), (1, 2), (5, 4))]
        yield Case(nodes, {"x": x}, dynamic=True, floor=1)
    for dtype in (F32, I8, U8):
        x = {"x": [scattered(1, 3, 6, 6, dtype=dtype)]}
        yield Case("y = MaxPool<kernel_shape = [2, 2], pads = [1, 0, 1, 0]>(x)", x, exact=True)
    ties = {"x": normal(2, 2, 5, 6, dtype=I8, spread=0.2).astype(F32)}
    yield Case("y, y1 = MaxPool<kernel_shape = [2, 3]>(x)", ties, exact=True)


def _convolutions():
    for op, number in itertools.product(("Conv", "ConvTranspose"), range(18)):
        draw, dynamic = random.Random(f"{op}{number}"), number % 3 == 2
        count, groups, inner, outer = draw.choice([1, 2, 2, 3]), *(draw.randint(1, 3) for _ in range(3))
        attributes, dtype = window(draw, count) | {"group": groups}, draw.choice([F32] * 7 + [F16])
        x = images(draw, count, groups * inner, dynamic, dtype)
        filters = (groups * outer, inner) if op == "Conv" else (groups * inner, outer)
        if op == "ConvTranspose" and draw.random() < 0.5:
            attributes["output_padding"] = [draw.randrange(stride) for stride in attributes["strides"]]
        elif op == "ConvTranspose" and not dynamic and draw.random() < 0.5:
            attributes["output_shape"] = (np.array(x[0].shape[2:]) * attributes["strides"] - 1).tolist()
        weights = {"w": normal(*filters, *attributes["kernel_shape"], dtype=dtype)}
        if draw.random() < 0.5:
            weights["b"] = normal(groups * outer, dtype=dtype)
        nodes = f"y = {op}{written(attributes)}(x, {', '.join(weights)})"
        yield Case(nodes, {"x": x}, weights, dynamic, cancels=True)
    for (mode, taps, stride), dynamic in itertools.product(
        (("SAME_UPPER", 1, 3), ("SAME_LOWER", 4, 2)), (False, True)
    ):
        x = [normal(1, 2, length) for length in ((9, 10, 11) if dynamic else (9,))]
        nodes = f'y = Conv<auto_pad = "{mode}", strides = [{stride}]>(x, w)'
        yield Case(nodes, {"x": x}, {"w": normal(3, 2, taps)}, dynamic, cancels=True)
    x = {"x": with_specials(normal(1, 2, 5, 5))}
    yield Case("y = Conv<pads = [1, 1, 1, 1]>(x, w)", x, {"w": normal(2, 2, 3, 3)}, cancels=True)
    yield Case("y = ConvTranspose<strides = [2, 2]>(x, w)", x, {"w": normal(2, 2, 3, 3)}, cancels=True)


def _resizes():
    widths = [(20, 6), (6, 20), (14, 4), (3, 1), (1, 5), (10, 15), (26, 22), (49, 21), (7, 7), (12, 9)]
    sized = {
        "x": [normal(1, 2, old) for old, _ in widths],
        "like": [normal(1, 2, new) for _, new in widths],
    }
    modes = [*({"nearest_mode": rounding} for rounding in _ROUNDINGS), {"mode": "linear"}]
    for coordinates, mode in itertools.product(COORDINATES[:-1], modes):
        attributes = written(mode | {"coordinate_transformation_mode": coordinates})
        nodes = f's = Shape(like)  y = Resize{attributes}(x, "", "", s)'
        yield Case(nodes, sized, dynamic=True, floor=4, open_inputs=2)
    for number in range(40):
        draw, dynamic = random.Random(number), number % 4 == 3
        attributes = draw.choice(
            [*modes, {"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}]
        )
        attributes = attributes | {"coordinate_transformation_mode": draw.choice(COORDINATES)}
        if attributes.get("mode") == "cubic":
            attributes |= {"exclude_outside": draw.randint(0, 1), "cubic_coeff_a": draw.choice([-0.5, -0.75])}
        x = images(draw, 2, 3, dynamic, draw.choice([F32] * 6 + [F16, U8, I32]))
        constants = {"roi": np.array([0, 0, 0.2, 0.1, 1, 1, 0.9, 1.2], F32)}
        roi = "roi" if "crop" in attributes["coordinate_transformation_mode"] else '""'
        if draw.random() < 0.5:
            constants["s"] = np.array([1, 1, *draw.choices([0.3, 0.5, 0.6, 1, 1.05, 1.5, 2, 3], k=2)], F32)
            operands = "s"
        else:
            constants["s"], operands = ints(*(draw.randint(1, 24) for _ in range(2))), '"", s'
            attributes["axes"] = draw.choice([[2, 3], [3, 2]])
            attributes["keep_aspect_ratio_policy"] = draw.choice(
                ["stretch"] * 4 + ["not_larger", "not_smaller"]
            )
            constants["roi"] = constants["roi"][[2, 3, 6, 7]]
        yield Case(
            f"y = Resize{written(attributes)}(x, {roi}, {operands})", {"x": x}, constants, dynamic, floor=4
        )
    for mode in ("nearest", "linear"):
        x, s = {"x": with_specials(normal(1, 1, 4, 4))}, {"s": np.array([1, 1, 2, 2], F32)}
        yield Case(f'y = Resize<mode = "{mode}">(x, "", s)', x, s, floor=4)
        yield Case(f'y = Upsample<mode = "{mode}">(x, s)', {"x": x["x"][0]}, s, floor=4, opset=9)


def _pads():
    for dtype in TYPES:
        x = scattered(3, 4, dtype=dtype)
        constants = {"p": ints(1, 0, 2, 1), "c": np.sort(x, None)[-2]}
        yield Case("y = Pad(x, p, c)", {"x": x}, constants, exact=True)
    for dtype in (F32, I64, U8):
        feeds = {"x": normal(3, 4, dtype=dtype), "c": list(scattered(9, dtype=dtype))}
        yield Case("y = Pad(x, p, c)", feeds, {"p": ints(1, 0, 2, 1)}, exact=True)
    for mode, dynamic in itertools.product(("constant", "edge", "reflect", "wrap"), (False, True)):
        x = {"x": normal(4, 6)}
        for pads in (ints(2, 0, 1, 3), ints(2, -1, -1, 3), ints(0, 7, 0, 13)):
            yield Case(f'y = Pad<mode = "{mode}">(x, p)', x, {"p": pads}, dynamic, exact=True)
        yield Case(f'y = Pad<mode = "{mode}">(x, p, "", a)', x, {"p": ints(1, 2), "a": ints(-1)}, dynamic)
    yield Case("y = CenterCropPad(x, s)", {"x": normal(5, 4, 3)}, {"s": ints(2, 7, 3)}, exact=True)
    yield Case("y = CenterCropPad<axes = [-1]>(x, s)", {"x": normal(5, 7)}, {"s": ints(4)}, True, exact=True)


def _sampling():
    feeds = {"x": normal(2, 2, 4, 5), "g": [normal(2, 3, 6, 2), np.round(normal(2, 3, 6, 2) * 4) / 4]}
    for mode, padding, corners in itertools.product(
        ("linear", "nearest"), ("zeros", "border", "reflection"), (0, 1)
    ):
        attributes = written({"mode": mode, "padding_mode": padding, "align_corners": corners})
        yield Case(f"y = GridSample{attributes}(x, g)", feeds, floor=4)
    for rank, corners in itertools.product((2, 3), (0, 1)):
        sizes = [ints(2, 3, *space[:rank]) for space in ((4, 5, 6), (1, 7, 1), (2, 1, 3))]
        theta = normal(2, rank, rank + 1)
        yield Case(f"y = AffineGrid<align_corners = {corners}>(t, s)", {"t": theta, "s": sizes}, floor=4)
    boxes = np.array([[0, 0, 4, 3], [1.5, 0.5, 6, 7], [2, 2, 2, 2]], F32)
    for mode, ratio in itertools.product(("avg", "max"), (0, 2)):
        attributes = written({"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3})
        yield Case(
            f"y = RoiAlign{attributes}(x, r, i)", {"x": feeds["x"], "r": boxes, "i": ints(0, 1, 1)}, floor=4
        )
    rois = np.array([[0, 0, 0, 4, 3], [1, 1.5, 0.5, 3, 3]], F32)
    yield Case("y = MaxRoiPool<pooled_shape = [2, 2]>(x, r)", {"x": feeds["x"], "r": rois})


def _columns():
    for number in range(12):
        draw, dtype = random.Random(f"Col2Im{number}"), F32 if number % 4 else F16
        count = draw.choice([1, 2, 2, 3])
        block, strides, dilations = ([draw.randint(1, most) for _ in range(count)] for most in (3, 3, 2))
        image, pads = draw.sample(range(5, 9), count), [draw.randint(0, 2) for _ in block * 2]
        places = math.prod(
            (image[at] + pads[at] + pads[count + at] - (block[at] - 1) * dilations[at] - 1) // strides[at] + 1
            for at in range(count)
        )
        how = written({"strides": strides, "dilations": dilations, "pads": pads})
        columns = normal(2, 3 * math.prod(block), places, dtype=dtype)
        sizes = {"image": ints(*image), "block": ints(*block)}
        yield Case(f"y = Col2Im{how}(x, image, block)", {"x": columns}, sizes, number % 2 == 1, floor=1)
    like = {"like": [normal(4, 5), normal(6, 3)], "x": [normal(1, 8, 12), normal(1, 8, 10)]}
    nodes = "image = Shape(like)  y = Col2Im(x, image, block)"
    yield Case(nodes, like, {"block": ints(2, 2)}, dynamic=True, open_inputs=2, floor=1)
