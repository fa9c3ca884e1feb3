"""ONNX's ops that pick or place elements by index, on NumPy. An index that is out of range is an IndexError."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_COMBINING: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    count, ranges = len(starts), [slice(None)] * x.ndim
    places = range(count) if axes is None else axes.tolist()
    strides = [1] * count if steps is None else steps.tolist()
    for axis, start, end, step in zip(places, starts.tolist(), ends.tolist(), strides, strict=True):
        # Going backwards, Python takes nothing from a start before the first element, and ONNX takes that one.
        ranges[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(ranges)]


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    """Each element's own place, but for `axis`."""
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _by_last_dim(indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *np.moveaxis(indices, -1, 0))


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _COMBINING[reduction].at(result, places, updates)
    return result


def _top(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    """Of equal elements, the earlier comes first."""
    if not 0 <= k.item() <= x.shape[axis]:
        raise ValueError(f"it asks for {k.item()} of {x.shape[axis]} elements")
    if largest:
        order = np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    places = np.take(order, np.arange(k.item()), axis)
    return [np.take_along_axis(x, places, axis), places]


def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> list[Array]:
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    return [np.take(values, order, axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]


def _one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Any:
    count = int(depth.item())
    hot = np.where(indices < 0, indices + count, indices)[..., None] == np.arange(count)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


def _reversed(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    rows = np.moveaxis(x, (batch_axis, time_axis), (0, 1)).copy()
    for row, length in zip(rows, lengths.tolist(), strict=True):
        if not 0 <= length <= len(row):
            raise IndexError(f"a length of {length} in a sequence of {len(row)}")
        row[:length] = row[:length][::-1]
    return np.moveaxis(rows, (0, 1), (batch_axis, time_axis))


OPS: dict[str, Callable[..., Any]] = {
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: x[_along(indices, axis)],
    "GatherND": lambda x, indices, batch_dims=0: x[_by_last_dim(indices, batch_dims)],
    "ScatterElements": lambda x, indices, updates, axis=0, reduction="none": _scattered(
        x, _along(indices, axis), updates, reduction
    ),
    "ScatterND": lambda x, indices, updates, reduction="none": _scattered(
        x, _by_last_dim(indices), updates, reduction
    ),
    "Compress": lambda x, condition, axis=None: np.compress(condition, x, axis),
    "NonZero": lambda x: np.array(np.nonzero(np.atleast_1d(x)), np.int64),
    **{"TopK": _top, "Unique": _unique, "OneHot": _one_hot, "ReverseSequence": _reversed},
}
