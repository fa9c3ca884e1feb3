"""Ops that read an image at points that the data give."""

import itertools

from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import INT32, INT64
from workers.iree_backend.mlir.procedure import LARGEST_DIM
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.windows.resize import cubic_weight
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, whole, widened, working_type

Tap = tuple[Value, Value]
"""An index along one axis, and its weight."""
_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_MOST_SAMPLES = 2.0**28
"""Of one region. onnxruntime needs 8 GiB for a table of as many."""


def _grid_sample(w: NodeWriter) -> Array:
    """Each point's taps are worked out once for all channels. One that reads padding has the place -1."""
    x, grid = w[0], w[1]
    (batch, channels, *space), (_, *extent, _) = x.shape, grid.shape
    w.require_equal(grid.shape, [batch, *extent[: len(space)], len(space)], "the grid")
    mode = w.site.attribute("mode", "linear").removeprefix("bi")
    y, points, area = w.result([batch, channels, *extent]), w.product(extent), w.product(space)
    w.require(((area > 0) & (area <= LARGEST_DIM)) | y.count.equals(0), "the image is empty or too large")
    count, dtype = len(_OFFSETS[mode]) ** len(space), working_type(x.dtype)
    places, weights = (w.scratch(kind, batch * points, count) for kind in (INT32, dtype))
    with w.kernel(batch * points, count * 8) as point:
        per_axis = [
            _taps(w, widened(grid[(point + 1) * len(space) - 1 - axis]).to(dtype), size, mode)
            for axis, size in enumerate(space)
        ]
        for number, taps in enumerate(itertools.product(*per_axis)):
            (least, weight), *others = taps
            for index, share in others:
                least, weight = least.minimum(index), weight * share
            places[point, number] = (least < 0).choose(-1, w.flat([index for index, _ in taps], space))
            weights[point, number] = weight
    with w.kernel(batch * channels, points * count) as plane, w.loop(points) as at:
        point, terms = plane / channels * points + at, []
        for number in range(count):
            place = places[point, number].to(INT64)
            pixel = widened(x[plane * area + place.maximum(0)])
            terms.append((place < 0).choose(0, pixel) * weights[point, number])
        y[plane * points + at] = sum(terms[1:], terms[0])
    return y


def _taps(w: NodeWriter, normalised: Value, size: Value, mode: str) -> list[Tap]:
    corners, length = w.site.attribute("align_corners"), size.to(normalised.dtype)
    at = (normalised + 1) * 0.5 * (length - 1) if corners else ((normalised + 1) * length - 1) * 0.5
    base = at.apply("math.roundeven" if mode == "nearest" else "math.floor")

    def padded(index: Value) -> Value:
        match w.site.attribute("padding_mode", "zeros"):
            case "zeros":
                return (index < size).choose(index, -1)
            case "reflection":
                period = ((size - 1) * 2 if corners else size * 2).maximum(1)
                turn = (index % period + period) % period
                index = (turn < size).choose(turn, period - turn - int(not corners))
        return index.clamped(0, size - 1)

    def weight(offset: int) -> Value:
        if mode == "cubic":
            return cubic_weight(at - base - offset, -0.75)
        return at.like(1) if mode == "nearest" else at - base if offset else 1 - (at - base)

    return [(padded(whole(base) + offset), weight(offset)) for offset in _OFFSETS[mode]]


def _affine_grid(w: NodeWriter) -> Array:
    theta, (batch, _, *space) = w[0], w.integers(1)
    w.require_equal(theta.shape, [batch, len(space), len(space) + 1], "theta")
    for size in space:
        w.require(size > 0, "each side of the grid must be above 0")

    def element(image: Value, *index: Value) -> Value:
        total = widened(theta[image, index[-1], len(space)])
        for column, (at, size) in enumerate(zip(index[-2::-1], space[::-1], strict=True)):
            doubled, length = (at * 2).to(total.dtype), size.to(total.dtype)
            if w.site.attribute("align_corners"):
                # onnxruntime puts a lone sample in the far corner.
                coordinate = size.equals(1).choose(length, doubled / (length - 1).maximum(1) - 1)
            else:
                coordinate = (doubled + 1) / length - 1
            total = total + widened(theta[image, index[-1], column]) * coordinate
        return total

    return w.filled(w.result([batch, *space, len(space)]), element, cost=8)


def _roi_align(w: NodeWriter) -> Array:
    x, regions, images, site = w[0], w[1], w[2], w.site
    (batch, channels, *space), count = x.shape, regions.shape[0]
    bins = [site.attribute(f"output_{side}", 1) for side in ("height", "width")]
    w.require_equal([*regions.shape, *images.shape], [count, 4, count], "the list of regions")
    y, area, dtype = w.result([count, channels, *bins]), w.product(space), working_type(x.dtype)
    w.require((area > 0) | y.count.equals(0), "the image is empty")
    is_centred = site.attribute("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    is_max = site.attribute("mode", "avg") == "max"

    def cut(region: Value, axis: int) -> tuple[Value, Value, Value]:
        """Where the region starts, how long a bin is, and how many samples a bin has."""
        start, end = (
            widened(regions[region, corner + 1 - axis]) * site.attribute("spatial_scale", 1.0)
            - 0.5 * is_centred
            for corner in (0, 2)
        )
        length = (end - start if is_centred else (end - start).maximum(1)) / bins[axis]
        ratio = site.attribute("sampling_ratio", 0)
        return start, length, length.like(ratio) if ratio > 0 else length.apply("math.ceil").maximum(0)

    def is_sound(region: Value) -> Value:
        samples: Value = cut(region, 0)[2].maximum(1) * cut(region, 1)[2].maximum(1) * (bins[0] * bins[1])
        return (images[region] >= 0) & (images[region] < batch) & (samples < _MOST_SAMPLES)

    w.require_of_each(count, is_sound, "a region's image is out of range, or its size is not finite")
    totals = w.scratch(dtype, count, channels)
    with w.kernel(count, channels * bins[0] * bins[1] * 16) as region:
        cuts, first = [cut(region, axis) for axis in (0, 1)], images[region] * channels * area
        rows, columns = (whole(samples) for *_, samples in cuts)
        with w.loop(bins[0]) as top, w.loop(bins[1]) as left:
            with w.loop(channels) as channel:
                totals[region, channel] = 0
            with w.loop(rows) as row, w.loop(columns) as column:
                down, across = (
                    _neighbours(
                        start + bin_.to(dtype) * length + (at.to(dtype) + 0.5) * length / samples, size
                    )
                    for (start, length, samples), bin_, at, size in zip(
                        cuts, (top, left), (row, column), space, strict=True
                    )
                )
                taps = [(i * space[1] + j, a * b) for (i, a), (j, b) in itertools.product(down, across)]
                with w.loop(channels) as channel:
                    a, b, c, d = (widened(x[first + channel * area + at]) * share for at, share in taps)
                    so_far = totals[region, channel]
                    if is_max:  # Of the weighted corners, as in onnxruntime, and not of their sums.
                        top_term = a.maximum(b).maximum(c).maximum(d)
                        totals[region, channel] = (row + column > 0).choose(
                            top_term.maximum(so_far), top_term
                        )
                    else:
                        totals[region, channel] = so_far + (a + b + c + d)
            with w.loop(channels) as channel:
                terms = w.number(1) if is_max else (rows * columns).maximum(1)
                y[region, channel, top, left] = totals[region, channel] / terms.to(dtype)
    return y


def _neighbours(at: Value, size: Value) -> list[Tap]:
    """A point more than one pixel outside weighs nothing."""
    length = size.to(at.dtype)
    counts, inside = ((at >= -1) & (at <= length)).to(at.dtype), at.clamped(0, length - 1)
    low = whole(inside).clamped(0, size - 1)
    past = inside - low.to(at.dtype)
    return [(low, (1 - past) * counts), ((low + 1).minimum(size - 1), past * counts)]


ENTRIES = {
    "AffineGrid": Entry(Procedure(_affine_grid)),
    "GridSample": Entry(Procedure(_grid_sample)),
    "RoiAlign": Entry(Procedure(_roi_align)),
}
