"""For procedures whose axes are known only at run time."""

from collections.abc import Sequence

from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.procedures import NodeWriter


def read_axes(w: NodeWriter, place: int, rank: int, default: int = 0) -> list[Value]:
    """Counted from the front, in range and distinct. Without the operand they are the first `default` ones."""
    given = w.integers(place) if w.optional(place) else list(map(w.number, range(default)))
    axes: list[Value] = []
    for each in given:
        w.require((each >= -rank) & (each < rank), "an axis is out of range")
        axis = (each < 0).choose(each + rank, each)
        for earlier in axes:
            w.require(~earlier.equals(axis), "an axis is named twice")
        axes.append(axis)
    return axes


def by_axis(
    w: NodeWriter, axes: Sequence[Value], values: Sequence[Index], otherwise: Sequence[Index]
) -> list[Value]:
    """`otherwise`, with each of `values` put at its axis."""
    if len(values) != len(axes):
        raise NotImplementedError(f"the operands of {w.site.node.op_type} differ in length")
    spread = list(map(w.number, otherwise))
    for axis, value in zip(axes, values, strict=True):
        spread = [axis.equals(place).choose(value, old) for place, old in enumerate(spread)]
    return spread


def picked(w: NodeWriter, values: Sequence[Index], place: Value) -> Value:
    """1 for a place that there is not."""
    found = w.number(1)
    for number, value in enumerate(values):
        found = place.equals(number).choose(value, found)
    return found


def count_below(w: NodeWriter, axes: Sequence[Value], limit: int) -> Value:
    return sum(((axis < limit).to(INT64) for axis in axes), w.number(0))


def around(w: NodeWriter, shape: Sequence[Value], axis: Index) -> tuple[Value, Value, Value]:
    """The shape as three dims, of which the middle one is `axis`."""
    axis = w.number(axis)
    before = w.product((axis > place).choose(size, 1) for place, size in enumerate(shape))
    after = w.product((axis < place).choose(size, 1) for place, size in enumerate(shape))
    return before, picked(w, shape, axis), after
