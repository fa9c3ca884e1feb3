"""Where a tensor's elements lie in a buffer. Reshapes, transposes, slices and broadcasts only change that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product

Shape = tuple[Expr, ...]
Run = tuple[Expr, Expr]
"""A count of elements, and the stride from one to the next."""
Axis = tuple[Run, ...]
"""Outermost first. It has several runs where a reshape joined dims that are not adjacent in memory."""


class UnfitError(Exception):
    """No kernel does this, so it is left to IREE."""


@dataclass(eq=False)
class Buffer:
    dtype: ir.DataType
    length: Expr
    level: int
    """The number of the last kernel that must have run before it is there, or -1."""
    is_constant: bool
    source: ir.Value | None = None
    """The value of the graph that it holds, unless a kernel writes it."""
    maker: str = ""
    """The name of the node that a kernel writes it for."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    axes: tuple[Axis, ...]
    offset: Expr = ZERO

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[Expr]) -> View:
        runs = ((size, product(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(buffer, tuple(_joined([run]) for run in runs))

    @property
    def shape(self) -> Shape:
        return tuple(product(size for size, _ in axis) for axis in self.axes)

    @property
    def is_whole(self) -> bool:
        return self == View.whole(self.buffer, self.shape) and product(self.shape) == self.buffer.length

    def stride(self, axis: int) -> Expr | None:
        """None if the axis has several."""
        runs = self.axes[axis]
        return None if len(runs) > 1 else runs[0][1] if runs else ZERO

    def is_dense_along(self, axis: int) -> bool:
        return not self.axes[axis] or self.stride(axis) == ONE

    def order(self) -> tuple[int, ...] | None:
        """The axes from outermost to innermost, if the elements lie side by side in some order of them."""
        left = [axis for axis, runs in enumerate(self.axes) if runs]
        found: list[int] = []
        shape = self.shape
        while left:
            step = product(shape[axis] for axis in found)
            inner = next((axis for axis in reversed(left) if self.stride(axis) == step), None)
            if inner is None:
                return None
            found.insert(0, inner)
            left.remove(inner)
        moved = iter(found)
        return tuple(next(moved) if runs else axis for axis, runs in enumerate(self.axes))

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[Expr]) -> View:
        runs = list(_joined(run for axis in self.axes for run in axis))
        axes = []
        for wanted in reversed(shape):
            axis: list[Run] = []
            while wanted != ONE:
                if not runs:
                    raise UnfitError("the sizes of a reshape are not known to match")
                size, stride = runs.pop()
                if (rest := _quotient(wanted, size)) is not None:
                    wanted = rest
                elif (rest := _quotient(size, wanted)) is not None:
                    runs.append((rest, stride * wanted))
                    size, wanted = wanted, ONE
                else:
                    raise UnfitError("a reshape cuts across the runs of a view")
                axis.insert(0, (size, stride))
            axes.append(tuple(axis))
        if runs:
            raise UnfitError("the sizes of a reshape are not known to match")
        return replace(self, axes=tuple(reversed(axes)))

    def broadcast(self, shape: Sequence[Expr]) -> View:
        added = len(shape) - len(self.axes)
        sizes, axes = (ONE,) * added + self.shape, ((),) * added + self.axes
        if added < 0 or any(own not in (ONE, size) for own, size in zip(sizes, shape, strict=True)):
            raise UnfitError("only a run can tell whether a dim broadcasts")
        return replace(self, axes=tuple(a or _joined([(n, ZERO)]) for a, n in zip(axes, shape, strict=True)))

    def sliced(self, axis: int, start: Expr, size: Expr, step: int = 1) -> View:
        stride = self.stride(axis)
        if stride is None:
            raise UnfitError("a slice cuts across the runs of a view")
        axes = (*self.axes[:axis], _joined([(size, stride * step)]), *self.axes[axis + 1 :])
        return View(self.buffer, axes, self.offset + start * stride)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(list(order).index, range(len(order))))


def static(*sizes: Expr) -> list[int]:
    if not all(size.constant for size in sizes):
        raise UnfitError("a size that decides the code is dynamic or 0")
    return [size.constant or 0 for size in sizes]


def _joined(runs: Iterable[Run]) -> Axis:
    """The normal form, in which equal layouts are equal."""
    joined: list[Run] = []
    for size, stride in runs:
        if size == ONE:
            continue
        if joined and joined[-1][1] == size * stride:
            size *= joined.pop()[0]
        joined.append((size, stride))
    return tuple(joined)


def _quotient(top: Expr, bottom: Expr) -> Expr | None:
    if bottom == ZERO:
        return None
    quotient = top // bottom
    return quotient if quotient * bottom == top else None
