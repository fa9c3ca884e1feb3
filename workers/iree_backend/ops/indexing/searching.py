"""Ops that keep some elements. For most of them, the host learns the size of the result from the device."""

import onnx_ir as ir

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import BOOL, FLOAT, INT32, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.axes import around
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite

Box = tuple[tuple[Value, Value], ...]
"""The least and the greatest coordinate along each axis."""


def _places_of_set(w: NodeWriter, x: Array, length: Value) -> tuple[Array, Value]:
    """Among the first `length` elements, and how many there are."""
    places = w.scratch(INT64, length)

    def listed() -> list[Value]:
        count = w.variable(0)
        with w.loop(length) as place:
            places[count.get()] = place
            count.add(x[place].to(BOOL).to(INT64))
        return [count.get()]

    return places, w.computed(1, listed)[0]


def _non_zero(w: NodeWriter) -> Array:
    x = w[0]
    places, count = _places_of_set(w, x, x.count)
    y = w.result([len(x.shape) or 1, count])
    with w.kernel(count, 8 * len(x.shape)) as number:
        for axis, index in enumerate(w.unravelled(places[number], x.shape or [1])):
            y[axis, number] = index
    return y


def _compress(w: NodeWriter) -> Array:
    x, axis = w[0], w.site.attribute("axis")
    shape, axis = ([x.count], 0) if axis is None else (x.shape, axis % len(x.shape))
    before, length, after = around(w, shape, axis)
    places, count = _places_of_set(w, w[1], length.minimum(w[1].count))
    y = w.result([*shape[:axis], count, *shape[axis + 1 :]])
    with w.kernel(before * count, after) as row:
        source = (row / count * length + places[row % count]) * after
        with w.loop(after) as place:
            y[row * after + place] = x[source + place]
    return y


def _non_max_suppression(w: NodeWriter) -> Array:
    """Each turn keeps the best box that is left, and drops those that it covers. That needs no sort."""
    boxes, scores = w[0], w[1]
    batch, classes, count = scores.shape
    w.require_equal(boxes.shape, [batch, count, 4], "the list of boxes")
    for operand in filter(None, map(w.optional, (2, 3, 4))):
        w.require(operand.count >= 1, "a limit is empty")
    most = (w.integers(2)[0] if w.optional(2) else w.number(0)).clamped(0, count)
    lists = batch * classes
    left, kept = w.scratch(INT32, lists, count), w.scratch(INT32, lists, most)
    counts = w.scratch(INT64, lists)

    def overlap() -> Value:
        return w[3][0] if w.optional(3) else w.block.constant(0, FLOAT)

    with w.kernel(lists, count * 8) as row:
        remaining, taken, best = w.variable(0), w.variable(0), w.variable(0)

        def enlist(box: Value) -> None:
            is_better = remaining.get().equals(0) | (
                scores[row * count + box] > scores[row * count + best.get()]
            )
            best.set(is_better.choose(box, best.get()))
            left[row, remaining.get()] = box
            remaining.add(1)

        with w.loop(count) as box, w.when(scores[row * count + box] > w[4][0] if w.optional(4) else box >= 0):
            enlist(box)
        with w.as_long_as(lambda: (remaining.get() > 0) & (taken.get() < most)):
            winner, rivals, first = best.get(), remaining.get(), row / classes * count
            kept[row, taken.get()] = winner
            taken.add(1)
            remaining.set(0)
            bounds = _box(w, first + winner)
            with w.loop(rivals) as place:
                box = left[row, place].to(INT64)
                with w.when(~(box.equals(winner) | _covers(bounds, _box(w, first + box), overlap()))):
                    enlist(box)
        counts[row] = taken.get()

    starts = w.scratch(INT64, lists)

    def summed() -> list[Value]:
        total = w.variable(0)
        with w.loop(lists) as row:
            starts[row] = total.get()
            total.add(counts[row])
        return [((overlap() >= 0) & (overlap() <= 1)).choose(total.get(), -1)]

    (total,) = w.computed(1, summed)
    w.require(total >= 0, "iou_threshold must be from 0 to 1")
    y = w.result([total, 3])
    with w.kernel(lists, most) as row, w.loop(counts[row]) as place:
        for column, index in enumerate((row / classes, row % classes, kept[row, place])):
            y[starts[row] + place, column] = index
    return y


def _box(w: NodeWriter, number: Value) -> Box:
    pairs = [(w[0][number * 4 + axis], w[0][number * 4 + axis + 2]) for axis in (0, 1)]
    if w.site.attribute("center_point_box"):
        return tuple((middle - size * 0.5, middle + size * 0.5) for middle, size in pairs)
    return tuple((one.minimum(other), one.maximum(other)) for one, other in pairs)


def _covers(one: Box, other: Box, threshold: Value) -> Value:
    height, width = (a[1].minimum(b[1]) - a[0].maximum(b[0]) for a, b in zip(one, other, strict=True))
    first, second = ((box[0][1] - box[0][0]) * (box[1][1] - box[1][0]) for box in (one, other))
    shared = height * width
    union = first + second - shared
    return (
        (height > 0) & (width > 0) & (first > 0) & (second > 0) & (union > 0) & (shared / union > threshold)
    )


def _signed_top_k(site: RewriteSite) -> Replacement:
    """IREE compares unsigned integers as signed ones. Flipping the top bit makes the two orders agree."""
    dtype = site.dtype(site[0])
    if dtype.is_signed():
        raise UnfitError("its elements are signed")
    signed, top = ir.DataType[dtype.name.removeprefix("U")], 2 ** (dtype.bitwidth - 1)
    flipped = site.cast(site.op("Add", site[0], top), signed)
    values, places = site.op_with_outputs(2, "TopK", flipped, site[1], **site.attributes())
    return site.op("Add", site.cast(values, dtype), top), places


ENTRIES = {
    "Compress": Entry(Procedure(_compress)),
    "NonMaxSuppression": Entry(Procedure(_non_max_suppression)),
    "NonZero": Entry(Procedure(_non_zero)),
    "TopK": Entry(Rewrite(_signed_top_k), Iree()),
}
