"""The code with which a shard tests its sizes and its indices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from passes.shapes import Expr
from workers.iree_backend.guards.measuring import FIRST_ELEMENT, Measures
from workers.iree_backend.link.conventions import REPORT_LENGTH
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.procedure import LARGEST_DIM
from workers.iree_backend.mlir.sizes import Index, evaluated
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.procedures import NodeWriter

_TESTS_OF_A_KERNEL = 6
"""IREE's runtime gives a kernel at most 32 tensors and 32 sizes."""

Ranges = Sequence[tuple[Value, Value]]


class ElementTest(NamedTuple):
    """What a guard asks of the elements of one tensor, as in `Indices`. With no range, they must not be 0."""

    ranges: Sequence[tuple[Expr, Expr]]
    exempt: int | None
    only_first: bool
    is_used: Expr
    """0 if the op that reads them gets none, and else 1."""


def require(w: NodeWriter, measures: Measures, gap: Expr, complaint: str) -> Array:
    """Refuses the call unless `gap` is 0."""
    w.block.require(_sizes(w, measures, complaint)(gap).equals(0), complaint)
    return w[0]


def keep(w: NodeWriter, measures: Measures, test: ElementTest) -> Array:
    """Moves indices into their range, in one loop that IREE fuses into the op that reads them."""
    indices = w[0]
    ranges, rank = _ranges(_sizes(w, measures), test), len(indices.dims)

    def kept(element: Value) -> Value:
        index = element.to(INT64)
        least, limit = _at(loops.place_along(w.block, rank - 1), ranges) if ranges[1:] else ranges[0]
        inside = index.clamped(least, limit - 1)
        return inside if test.exempt is None else index.equals(test.exempt).choose(index, inside)

    given = loops.measured(w.block, indices.name, indices.dtype, indices.dims)
    return replace(
        indices, name=loops.mapped(w.block, [(given, range(rank))], given.dtype, given.sizes, kept).name
    )


def report(w: NodeWriter, measures: Measures, tests: Sequence[ElementTest]) -> Array:
    """The number of the first test that fails, counted from 1, with an element that fails it and its range."""
    size = _sizes(w, measures)
    ranges = [_ranges(size, test) for test in tests]
    counts = [
        size(test.is_used) * (w[place].count.minimum(1) if test.only_first else w[place].count)
        for place, test in enumerate(tests)
    ]
    found: Array | None = None
    for first in reversed(range(0, len(tests), _TESTS_OF_A_KERNEL)):
        later = found
        found = w.scratch(INT64, REPORT_LENGTH) if first else w.apart(w.result([REPORT_LENGTH]))
        with w.kernel():
            for field in range(REPORT_LENGTH):
                found[field] = later[field] if later else 0
            for place in reversed(range(len(tests))[first : first + _TESTS_OF_A_KERNEL]):
                _note_failure(w, found, place, counts[place], ranges[place], tests[place].exempt)
    assert found
    return found


def _note_failure(
    w: NodeWriter, found: Array, place: int, count: Value, ranges: Ranges, exempt: int | None
) -> None:
    with w.loop(count) as left:
        at = count - 1 - left
        element, ends = w[place][at].to(INT64), _at(at % max(len(ranges), 1), ranges)
        fails = (element < ends[0]) | (element >= ends[1]) if ends else element.equals(0)
        with w.when(fails if exempt is None else fails & ~element.equals(exempt)):
            for field, number in enumerate((w.number(place + 1), element, *ends)):
                found[field] = number


def _at(place: Value, ranges: Ranges) -> tuple[Value, ...]:
    """The range for one place in the last dim."""
    found = tuple(ranges[0]) if ranges else ()
    for number, ends in enumerate(ranges[1:], 1):
        found = tuple(place.equals(number).choose(*pair) for pair in zip(ends, found, strict=True))
    return found


def _ranges(size: Callable[[Expr], Value], test: ElementTest) -> Ranges:
    return [(size(least), size(limit)) for least, limit in test.ranges]


def _sizes(w: NodeWriter, measures: Measures, complaint: str = "") -> Callable[[Expr], Value]:
    """Works out expressions on the host. The node's last operands are those of `measures`."""
    axes = [each.axis for each in measures.readings]
    given = {}
    for number, (place, axis) in enumerate(enumerate(axes, len(w.site.node.inputs) - len(axes))):
        given[f"d{number}"] = size = w.integers(place)[0] if axis == FIRST_ELEMENT else w[place].shape[axis]
        if axis == FIRST_ELEMENT and complaint:
            w.block.require((size >= 0) & (size <= LARGEST_DIM), complaint)

    def divide(dividend: Index, divisor: Index) -> Value:
        """Rounded down. The sizes are untested, so the divisor may be 0."""
        top, bottom = w.number(dividend), w.number(divisor).equals(0).choose(1, w.number(divisor))
        is_rounded_up = ~(top % bottom).equals(0) & ((top < 0) ^ (bottom < 0))
        return top / bottom - is_rounded_up.to(INT64)

    return lambda expression: w.number(evaluated(expression, given, divide))
