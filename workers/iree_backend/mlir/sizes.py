"""Arithmetic on sizes and places. What is known beforehand stays a Python number, so it leaves no code."""

import operator
from collections.abc import Callable, Mapping, Sequence

from passes.shapes import Expr
from workers.iree_backend.mlir.expressions import computed
from workers.iree_backend.mlir.value import Value

Index = Value | int
Combine = Callable[[Index, Index], Index]


def _either_way(on_numbers: Callable[[int, int], int], operation: str) -> Combine:
    def combine(left: Index, right: Index) -> Index:
        if isinstance(left, Value):
            return left.apply(operation, right)
        if isinstance(right, Value):
            return right.like(left).apply(operation, right)
        return on_numbers(left, right)

    return combine


lesser, greater = _either_way(min, "arith.minsi"), _either_way(max, "arith.maxsi")
leftover = _either_way(operator.mod, "arith.remui")
"""What `//` leaves. Like it, this is for numbers that are not negative, and faster than `%`."""
floored = _either_way(operator.floordiv, "arith.floordivsi")
"""The quotient of numbers of any sign, rounded down."""


def ceiling(top: Index, bottom: Index) -> Index:
    return (top + (bottom - 1)) // bottom


def ravel(index: Sequence[Index], sizes: Sequence[Index]) -> Index:
    """The place of an element in row-major order."""
    flat: Index = 0
    for place, size in zip(index, sizes, strict=True):
        flat = place if flat == 0 else flat * size + place
    return flat


def unravel(index: Index, sizes: Sequence[Index]) -> list[Index]:
    """The index along each axis. The first is that of a further, outer axis."""
    parts: list[Index] = []
    for size in reversed(sizes):
        parts.insert(0, 0 if size == 1 else leftover(index, size))
        index = index // size
    return [index, *parts]


def evaluated(expression: Expr, symbols: Mapping[str, Value], divide: Combine = floored) -> Index:
    """`symbols` has the dynamic dims by name. Code that a divisor of 0 can reach brings its own `divide`."""
    operations: dict[str, Combine] = {
        "+": operator.add,
        "*": operator.mul,
        "min": lesser,
        "max": greater,
        "//": divide,
    }
    return computed(expression, symbols.__getitem__, lambda op, left, right: operations[op](left, right))
