"""Ops that move or make elements, in the forms whose sizes, pads, steps or axes come from data."""

from collections.abc import Sequence

from onnx_ir import DataType

from workers.iree_backend.formulas.procedures.axes import around, by_axis, count_below, picked, read_axes
from workers.iree_backend.formulas.procedures.writer import (
    INT64,
    LARGEST_DIM,
    Array,
    Procedure,
    Writer,
    whole,
    widened,
)
from workers.iree_backend.mlir.scalars import Scalar


def _reshape(w: Writer) -> Array:
    x, target = w[0], w.integers(1)
    if not w.site.attribute("allowzero"):
        for size in target[len(x.shape) :]:
            w.require(~size.equals(0), "a 0 copies a dim that the input lacks")
        target[: len(x.shape)] = [
            size.equals(0).choose(old, size) for size, old in zip(target, x.shape, strict=False)
        ]
    wildcards = sum((size.equals(-1).to(INT64) for size in target), w.number(0))
    w.require(wildcards <= 1, "the target has more than one -1")
    stated = w.product(size.equals(-1).choose(1, size) for size in target)
    w.require(wildcards.equals(0) | (stated > 0), "a -1 beside a 0 could be any size")
    rest = x.count / stated.maximum(1)
    return w.reshaped(x, [size.equals(-1).choose(rest, size) for size in target])


def _squeeze(w: Writer) -> Array:
    x = w[0]
    axes = read_axes(w, 1, len(x.shape))
    for axis in axes:
        w.require(picked(w, x.shape, axis).equals(1), "a dim that is not 1 cannot be dropped")
    is_dropped = by_axis(w, axes, [1] * len(axes), [0] * len(x.shape))
    places = [each.equals(1).choose(-1, at - count_below(w, axes, at)) for at, each in enumerate(is_dropped)]
    return w.reshaped(x, by_axis(w, places, x.shape, [1] * (len(x.shape) - len(axes))))


def _unsqueeze(w: Writer) -> Array:
    rank = w.site.rank(w.site.node.outputs[0])
    axes = read_axes(w, 1, rank)
    kept = [picked(w, w[0].shape, at - count_below(w, axes, at)) for at in range(rank)]
    return w.reshaped(w[0], by_axis(w, axes, [1] * len(axes), kept))


def _slice(w: Writer) -> Array:
    x, starts, ends = w[0], w.integers(1), w.integers(2)
    rank = len(x.shape)
    axes = read_axes(w, 3, rank, len(starts))
    steps = by_axis(w, axes, w.integers(4) if w.optional(4) else [1] * len(axes), [1] * rank)
    starts, ends = by_axis(w, axes, starts, [0] * rank), by_axis(w, axes, ends, x.shape)
    shape, origin, strides = [], w.number(0), list[Scalar]()
    for axis, (size, start, end, step) in enumerate(zip(x.shape, starts, ends, steps, strict=True)):
        w.require(~step.equals(0), "a step is 0")
        step, is_back = step.clamped(-LARGEST_DIM, LARGEST_DIM), step < 0
        last = size - is_back.to(INT64)
        first = (start < 0).choose(start + size, start).maximum(0).minimum(last)
        stop = (end < 0).choose(end + size, end).clamped(-is_back.to(INT64), last)
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        stop = (is_back & (end.equals(2**31 - 1) | end.equals(2**63 - 1))).choose(-1, stop)
        span = is_back.choose(first - stop, stop - first).maximum(0)
        shape.append((span + abs(step) - 1) / abs(step).maximum(1))
        inner = w.product(x.shape[axis + 1 :])
        origin, strides = origin + first * inner, [*strides, step * inner]
    return _strided(w, x, w.result(shape), origin, strides)


def _strided(w: Writer, x: Array, y: Array, origin: Scalar, strides: Sequence[Scalar]) -> Array:
    return w.filled(
        y, lambda *index: x[sum((at * by for at, by in zip(index, strides, strict=True)), origin)]
    )


def _split(w: Writer) -> list[Array]:
    x, sizes = w[0], w.integers(1)
    axis = w.site.attribute("axis", 0) % len(x.shape)
    parts = [w.result([*x.shape[:axis], size, *x.shape[axis + 1 :]], at) for at, size in enumerate(sizes)]
    w.require(sum(sizes, w.number(0)).equals(x.shape[axis]), "the sizes do not add up to the dim")
    strides = [w.product(x.shape[at + 1 :]) for at in range(len(x.shape))]
    return [
        _strided(w, x, part, sum(sizes[:at], w.number(0)) * strides[axis], strides)
        for at, part in enumerate(parts)
    ]


def _pad(w: Writer) -> Array:
    """A negative pad is taken away first, so it decides what the other end repeats."""
    x, pads, mode = w[0], w.integers(1), w.site.attribute("mode", "constant")
    rank, half = len(x.shape), len(pads) // 2
    axes = read_axes(w, 3, rank, rank)
    for pad in pads:
        w.require((pad >= -LARGEST_DIM) & (pad <= LARGEST_DIM), "a pad is too large")
    heads, tails = (by_axis(w, axes, side, [0] * rank) for side in (pads[:half], pads[half:]))
    sides = list(zip(x.shape, heads, tails, strict=True))
    y = w.result([size + head + tail for size, head, tail in sides])
    kept = [size + head.minimum(0) + tail.minimum(0) for size, head, tail in sides]
    for length, head, tail in zip(kept, heads, tails, strict=True) if mode != "constant" else ():
        w.require((length > 0) | y.count.equals(0), "nothing is left to pad with")
        if mode == "reflect":
            w.require((head.maximum(tail) < length) | y.count.equals(0), "a pad is longer than its dim")

    def constant(*index: Scalar) -> Scalar:
        source, is_inside = [at - head for at, head in zip(index, heads, strict=True)], w.number(0).equals(0)
        for at, size in zip(source, x.shape, strict=True):
            is_inside &= (at >= 0) & (at < size)
        filling = w[2][0] if w.optional(2) else w.block.constant(0, x.dtype)
        return w.guarded(is_inside, lambda: x[source], filling)

    def repeated(*index: Scalar) -> Scalar:
        source = []
        for at, head, length in zip(index, heads, kept, strict=True):
            place, last = at - head.maximum(0), length - 1
            if mode == "wrap":
                place = (place % length + length) % length
            elif mode == "reflect":
                place = last - abs(last - abs(place))
            source.append(place.clamped(0, last) - head.minimum(0))
        return x[source]

    if mode == "constant" and w.optional(2):
        w.require(w[2].count.equals(1), "the value to pad with must be one number")
    return w.filled(y, constant if mode == "constant" else repeated)


def _expand(w: Writer) -> Array:
    x, target = w[0], w.integers(1)
    rank = max(len(x.shape), len(target))
    old, new = ([w.number(1)] * (rank - len(sizes)) + list(sizes) for sizes in (x.shape, target))
    for have, want in zip(old, new, strict=True):
        w.require(have.equals(want) | have.equals(1) | want.equals(1), "the shapes do not broadcast")
    y = w.result([have.equals(1).choose(want, have) for have, want in zip(old, new, strict=True)])
    strides = [size.equals(1).choose(0, w.product(old[at + 1 :])) for at, size in enumerate(old)]
    return _strided(w, x, y, w.number(0), strides)


def _tile(w: Writer) -> Array:
    x, repeats = w[0], w.integers(1)
    for count in repeats:
        w.require((count >= 0) & (count <= LARGEST_DIM), "a count is negative or too large")
    y = w.result([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return w.filled(y, lambda *index: x[[at % size for at, size in zip(index, x.shape, strict=True)]])


def _constant_of_shape(w: Writer) -> Array:
    y, value = w.result(w.integers(0)), w.site.attribute("value")
    return w.filled(y, lambda *_: w.block.constant(0 if value is None else value.numpy().item(), y.dtype))


def _range(w: Writer) -> Array:
    def operand(place: int) -> Scalar:
        return widened(w[place][0]) if w[place].dtype.is_floating_point() else w[place][0].to(INT64)

    def length() -> list[Scalar]:
        span, step = operand(1) - operand(0), operand(2)
        if step.is_float:
            wide = DataType.DOUBLE if w.site.has_doubles else step.dtype
            count = whole((span.to(wide) / step.to(wide)).apply("math.ceil"))
        else:
            count = ((step < 0).choose(-span, span).maximum(0) + abs(step) - 1) / abs(step).maximum(1)
        return [step.equals(0).choose(-1, count.maximum(0))]

    for place in range(3):
        w.require(w[place].count.equals(1), "its operands must be single numbers")
    (count,) = w.computed(1, length)
    w.require(count >= 0, "its step is 0")
    return w.filled(w.result([count]), lambda at: operand(0) + operand(2) * at.to(operand(2).dtype))


def _one_hot(w: Writer) -> Array:
    labels, (depth,), values = w[0], w.integers(1), w[2]
    axis = w.site.attribute("axis", -1) % (len(labels.shape) + 1)
    w.require(depth > 0, "the depth must be above 0")
    w.require(values.count.equals(2), "it takes two values")

    def element(*index: Scalar) -> Scalar:
        label = labels[index[:axis] + index[axis + 1 :]]
        label = widened(label) if label.is_float else label.to(INT64)
        is_on = (label < 0).choose(label + depth.to(label.dtype), label).equals(index[axis].to(label.dtype))
        return values[is_on.to(INT64)]

    return w.filled(w.result([*labels.shape[:axis], depth, *labels.shape[axis:]]), element)


def _running(w: Writer) -> Array:
    x, is_sum = w[0], w.site.node.op_type == "CumSum"
    (axis,) = read_axes(w, 1, len(x.shape))
    y, (before, length, after) = w.result(x.shape), around(w, x.shape, axis)
    with w.kernel(before * after, length) as line:
        start = line / after * length * after + line % after
        so_far = w.variable(widened(w.block.constant(0 if is_sum else 1, x.dtype)))
        with w.loop(length) as turn:
            place = start + (length - 1 - turn if w.site.attribute("reverse") else turn) * after
            old, term = so_far.get(), widened(x[place])
            so_far.set(old + term if is_sum else old * term)
            y[place] = old if w.site.attribute("exclusive") else so_far.get()
    return y


def _tensor_scatter(w: Writer) -> Array:
    past, update, starts = w[0], w[1], w.optional(2)
    axis = w.site.attribute("axis", -2) % len(past.shape)
    room, length = past.shape[axis], update.shape[axis]
    is_circular = w.site.attribute("mode", "linear") == "circular"
    w.require_equal(update.shape, [*past.shape[:axis], length, *past.shape[axis + 1 :]], "the update")
    w.require(length <= room, "the update is longer than the cache")
    if starts:
        w.require_equal(starts.shape, past.shape[:1], "the list of places")
        w.require_of_each(
            starts.count,
            lambda at: (starts[at] >= 0) & ((starts[at] <= room - length) | is_circular),
            "a place is out of range",
        )

    def element(*index: Scalar) -> Scalar:
        place = (index[axis] - starts[index[0]] % room + room) % room if starts else index[axis]
        source = [*index[:axis], place, *index[axis + 1 :]]
        return w.guarded(place < length, lambda: update[source], past[index])

    return w.filled(w.result(past.shape), element)


PROCEDURES: dict[str, Procedure] = {
    "ConstantOfShape": _constant_of_shape,
    **dict.fromkeys(("CumProd", "CumSum"), _running),
    "Expand": _expand,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "TensorScatter": _tensor_scatter,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
}
