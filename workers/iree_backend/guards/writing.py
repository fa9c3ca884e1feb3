"""The code with which a shard tests its sizes and its indices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from passes.shapes import Expr, Symbol
from passes.symbolic.atoms import Atom
from workers.iree_backend.guards.measuring import FIRST_ELEMENT, Measures
from workers.iree_backend.link.conventions import REPORT_LENGTH
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.scalars import Scalar
from workers.iree_backend.ways.writer import INT64, LARGEST_DIM, Array, Writer

Ranges = Sequence[tuple[Scalar, Scalar]]


class ElementTest(NamedTuple):
    """What a guard asks of the elements of one tensor, as in `Indices`. With no range, they must not be 0."""

    ranges: Sequence[tuple[Expr, Expr]]
    exempt: int | None
    only_first: bool
    is_used: Expr
    """0 if the op that reads them gets none, and else 1."""


def require(w: Writer, measures: Measures, gap: Expr, complaint: str) -> Array:
    """Refuses the call unless `gap` is 0."""
    w.assert_that(_sizes(w, measures, complaint)(gap).equals(0), complaint)
    return w[0]


def keep(w: Writer, measures: Measures, test: ElementTest) -> Array:
    """Moves indices into their range, in one loop that IREE fuses into the op that reads them."""
    indices = w[0]
    ranges, rank = _ranges(_sizes(w, measures), test), len(indices.dims)

    def kept(element: Scalar) -> Scalar:
        block, index = element.block, element.to(INT64)
        own = [(replace(least, block=block), replace(limit, block=block)) for least, limit in ranges]
        place = loops.as_integer(block, block.add(f"linalg.index {rank - 1} : index") if own[1:] else 0)
        least, limit = _at(place, own)
        inside = index.clamped(least, limit - 1)
        return inside if test.exempt is None else index.equals(test.exempt).choose(index, inside)

    given = loops.measured(w.block, indices.name, indices.dtype, indices.dims)
    return replace(
        indices, name=loops.mapped(w.block, [(given, range(rank))], given.dtype, given.sizes, kept).name
    )


def report(w: Writer, measures: Measures, tests: Sequence[ElementTest]) -> Array:
    """The number of the first test that fails, counted from 1, with an element that fails it and its range."""
    size = _sizes(w, measures)
    ranges = [_ranges(size, test) for test in tests]
    counts = [
        size(test.is_used) * (w[place].count.minimum(1) if test.only_first else w[place].count)
        for place, test in enumerate(tests)
    ]
    found = w.apart(w.result([REPORT_LENGTH]))
    with w.kernel():
        for field in range(REPORT_LENGTH):
            found[field] = 0
        for place, test in reversed(list(enumerate(tests))):
            with w.loop(counts[place]) as left:
                at = counts[place] - 1 - left
                element, ends = w[place][at].to(INT64), _at(at % max(len(ranges[place]), 1), ranges[place])
                fails = (element < ends[0]) | (element >= ends[1]) if ends else element.equals(0)
                with w.when(fails if test.exempt is None else fails & ~element.equals(test.exempt)):
                    for field, number in enumerate((w.number(place + 1), element, *ends)):
                        found[field] = number
    return found


def _at(place: Scalar, ranges: Ranges) -> tuple[Scalar, ...]:
    """The range for one place in the last dim."""
    found = tuple(ranges[0]) if ranges else ()
    for number, ends in enumerate(ranges[1:], 1):
        found = tuple(place.equals(number).choose(*pair) for pair in zip(ends, found, strict=True))
    return found


def _ranges(size: Callable[[Expr], Scalar], test: ElementTest) -> Ranges:
    return [(size(least), size(limit)) for least, limit in test.ranges]


def _sizes(w: Writer, measures: Measures, complaint: str = "") -> Callable[[Expr], Scalar]:
    """Works out expressions on the host. The node's last operands are those of `measures`."""
    axes = [each.axis for each in measures.readings]
    given = {}
    for number, (place, axis) in enumerate(enumerate(axes, len(w.site.node.inputs) - len(axes))):
        given[f"d{number}"] = size = w.integers(place)[0] if axis == FIRST_ELEMENT else w[place].shape[axis]
        if axis == FIRST_ELEMENT and complaint:
            w.assert_that((size >= 0) & (size <= LARGEST_DIM), complaint)

    def polynomial(expr: Expr) -> Scalar:
        return sum((w.product([factor, *map(atom, atoms)]) for atoms, factor in expr.terms), w.number(0))

    def atom(each: Atom) -> Scalar:
        if isinstance(each, Symbol):
            return given[each.name]
        args = list(map(polynomial, each.args))
        if each.op == "//":
            top, bottom = args[0], args[1].equals(0).choose(1, args[1])
            is_rounded_up = ~(top % bottom).equals(0) & ((top < 0) ^ (bottom < 0))
            return top / bottom - is_rounded_up.to(INT64)
        least, most = reduce(Scalar.minimum, args), reduce(Scalar.maximum, args)
        return least if each.op == "min" else most if each.op == "max" else most * least.minimum(1)

    return polynomial
