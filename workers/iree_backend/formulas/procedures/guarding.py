"""The ops with which a shard tests its sizes and its indices."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from passes.ops import opaque
from passes.shapes import Expr, Symbol
from passes.symbolic.atoms import Atom
from workers.iree_backend.formulas.procedures.writer import INT64, LARGEST_DIM, Array, Procedure, Writer
from workers.iree_backend.link.conventions import REPORT_LENGTH
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.scalars import Scalar

Ranges = Sequence[tuple[Scalar, Scalar]]


def _require(w: Writer) -> Array:
    w.assert_that(_sizes(w)(w.site.attribute("gap")).equals(0), w.site.attribute("complaint"))
    return w[0]


def _keep(w: Writer) -> Array:
    """As one loop of IREE's, which it fuses into the op that reads the indices."""
    test, indices = opaque.Test(*json.loads(w.site.attribute("test"))), w[0]
    ranges, rank = _ranges(_sizes(w), test), len(indices.dims)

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


def _report(w: Writer) -> Array:
    """The number of the first test that fails, counted from 1, with an element that fails it and its range."""
    size = _sizes(w)
    tests = [opaque.Test(*each) for each in json.loads(w.site.attribute("tests"))]
    ranges = [_ranges(size, test) for test in tests]
    counts = [
        size(test.is_used) * (w[place].count.minimum(1) if test.only_first else w[place].count)
        for place, test in enumerate(tests)
    ]
    report = w.apart(w.result([REPORT_LENGTH]))
    with w.kernel():
        for field in range(REPORT_LENGTH):
            report[field] = 0
        for place, test in reversed(list(enumerate(tests))):
            with w.loop(counts[place]) as left:
                at = counts[place] - 1 - left
                element, ends = w[place][at].to(INT64), _at(at % max(len(ranges[place]), 1), ranges[place])
                fails = (element < ends[0]) | (element >= ends[1]) if ends else element.equals(0)
                with w.when(fails if test.exempt is None else fails & ~element.equals(test.exempt)):
                    for field, number in enumerate((w.number(place + 1), element, *ends)):
                        report[field] = number
    return report


def _at(place: Scalar, ranges: Ranges) -> tuple[Scalar, ...]:
    """The range for one place in the last dim."""
    found = tuple(ranges[0]) if ranges else ()
    for number, ends in enumerate(ranges[1:], 1):
        found = tuple(place.equals(number).choose(*pair) for pair in zip(ends, found, strict=True))
    return found


def _ranges(size: Callable[[str], Scalar], test: opaque.Test) -> Ranges:
    return [(size(least), size(limit)) for least, limit in test.ranges]


def _sizes(w: Writer) -> Callable[[str], Scalar]:
    """Works out expressions on the host."""
    axes = w.site.attribute("size_axes", ())
    given = {}
    for number, (place, axis) in enumerate(enumerate(axes, len(w.site.node.inputs) - len(axes))):
        given[f"d{number}"] = size = (
            w.integers(place)[0] if axis == opaque.FIRST_ELEMENT else w[place].shape[axis]
        )
        if axis == opaque.FIRST_ELEMENT and (complaint := w.site.attribute("complaint")):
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

    return lambda text: polynomial(Expr.parse(text))


PROCEDURES: dict[str, Procedure] = {
    f"{opaque.DOMAIN}::{op}": procedure
    for op, procedure in ((opaque.KEEP, _keep), (opaque.REPORT, _report), (opaque.REQUIRE, _require))
}
