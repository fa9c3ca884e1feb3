"""The elements of small tensors as numpy arrays of objects, so that numpy does the rearranging."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from passes.symbolic.expr import Expr
from passes.symbolic.info import MAX_ELEMENTS, Element, Info, Ratio

Grid = NDArray[np.object_]


def small_shape(shape: Sequence[Expr | None] | None) -> tuple[int, ...] | None:
    """The dims, if a tensor of this shape is small enough to follow."""
    if shape is None or len(shape) > 8:
        return None
    dims = tuple(d.constant for d in shape if d is not None and d.constant is not None)
    fits = len(dims) == len(shape) and all(0 <= dim <= MAX_ELEMENTS for dim in dims)
    return dims if fits and prod(dims) <= MAX_ELEMENTS else None


def grid(info: Info) -> Grid | None:
    """A small tensor's elements, with None for the unknown ones."""
    shape = small_shape(info.shape)
    if shape is None:
        return None
    cells = np.full(prod(shape), None, object)
    if info.elements:
        cells[:] = info.elements
    return cells.reshape(shape)


def known_grid(info: Info) -> Grid | None:
    return None if info.elements is None else grid(info)


def flat(cells: Grid | Element) -> list[Element]:
    return list(np.asarray(cells, object).ravel())


def whole(element: Element) -> Expr | None:
    if isinstance(element, Ratio):
        return element.top if element.bottom == 1 else None
    if isinstance(element, float):
        return Expr.of(int(element)) if element.is_integer() else None
    return element
