"""The figures that say how far one result is from the right one."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from farm.verifying.figures import OutputErrors
from workers.check.compare import Array, is_float, largest_error

_MASK_MAGNITUDE = 1e30


def output_errors(actual: Any, expected: Any) -> OutputErrors | None:
    """Of the worst tensor in an output, or None if it holds none."""
    found = [_tensor_errors(*pair) for pair in _tensors(actual, expected)]
    return functools.reduce(OutputErrors.worst_with, found) if found else None


def _tensors(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """The members of sequences and maps, in pairs."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        yield np.array([actual[key] for key in expected]), np.array(list(expected.values()))
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for pair in zip(actual, expected, strict=True):
            yield from _tensors(*pair)
    elif actual is not None or expected is not None:
        yield actual, expected


@np.errstate(all="ignore")
def _tensor_errors(actual: Any, expected: Any) -> OutputErrors:
    if how := _other_form(actual, expected):
        return OutputErrors(mismatch=how)
    largest = largest_error(actual, expected)
    if not is_float(expected):
        return OutputErrors(largest_error=largest, mismatch=_first(actual != expected, actual, expected))
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    tolerance = np.max(np.abs(ours - theirs) / (1 + np.abs(theirs)), where=finite, initial=0.0)
    counted = finite & ~_masks(ours, theirs)
    # A zero on both sides adds nothing to any figure, and keeps the rows whole.
    ours, theirs = (np.where(counted, array, 0.0).reshape(_rows(array.shape)) for array in (ours, theirs))
    return OutputErrors(
        largest_error=largest,
        tolerance=min(tolerance, sys.float_info.max),  # JSON has no infinity.
        relative_error=min(_relative_error(ours, theirs), sys.float_info.max),
        cosine=_least_cosine(ours.reshape(1, -1), theirs.reshape(1, -1)),
        row_cosine=_least_cosine(ours, theirs),
        mismatch=_first(~(finite | is_same), actual, expected),
    )


def _other_form(actual: Any, expected: Any) -> str | None:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return "another structure than in"
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, against {list(expected.shape)} in"
    if is_float(actual) != is_float(expected):
        return f"type {actual.dtype}, against {expected.dtype} in"
    return None


def _first(wrong: Array, actual: Array, expected: Array) -> str | None:
    if not np.any(wrong):
        return None
    place = np.unravel_index(np.argmax(wrong), actual.shape)
    return f"{actual[place]} at {list(map(int, place))}, against {expected[place]} in"


def _masks(ours: Array, theirs: Array) -> Array:
    """Huge values that both have, in floats of any width. They would outweigh all the others."""
    found: Array = (np.abs(theirs) >= 0.99 * _MASK_MAGNITUDE) & (np.abs(ours / theirs - 1) < 0.01)
    return found & ~found.all()


def _rows(shape: tuple[int, ...]) -> tuple[int, int]:
    """One for each item of the batch. The cosine of lone numbers is only their sign, so those make one row."""
    width = math.prod(shape[1:])
    return (shape[0], width) if width > 1 else (1, math.prod(shape))


def _relative_error(ours: Array, theirs: Array) -> float:
    if not theirs.any():
        return float(ours.any())
    scale = np.abs(theirs).max()  # Or squares may overflow.
    return float(np.linalg.norm(ours / scale - theirs / scale) / np.linalg.norm(theirs / scale))


def _least_cosine(ours: Array, theirs: Array) -> float:
    """Among the rows. Zeros are like zeros, and unlike all else."""
    differ = (ours != theirs).any(axis=1)
    cosines = np.sum(_directions(ours[differ]) * _directions(theirs[differ]), axis=1)
    return float(np.clip(np.nan_to_num(cosines), -1, 1).min(initial=1.0))


def _directions(rows: Array) -> Array:
    rows = rows / np.abs(rows).max(axis=1, keepdims=True, initial=0.0)
    directions: Array = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return directions
