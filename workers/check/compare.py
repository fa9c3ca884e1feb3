"""Decides whether two results differ by more than rounding explains."""

import copy
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_Run = TypeVar("_Run")

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_NOISE_FACTOR = 4
_SPREAD_FACTOR = 2
_SAMPLE = 4096
_CHUNK = 1 << 18
_MASK_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Compared:
    name: str
    place: int
    """Among onnxruntime's results."""
    actual: Array
    expected: Array


@dataclass(frozen=True)
class _Distance:
    outliers: int
    """How many elements are out of tolerance."""
    worst: float
    """The largest error among them."""
    where: int


def is_float(array: Array) -> bool:
    return array.dtype.name in TOLERANCES


def difference(
    actual: Array,
    expected: Array,
    *,
    tolerance: float | None = None,
    equally_right: Callable[[], Iterable[Array]] = tuple,
    on_the_whole: bool = False,
    nan_is_defined: bool = True,
) -> str | None:
    """Says how `actual` differs, or None if it does not.

    `equally_right` gives the same result as rounded in other ways. It is read only while the plain tolerance
    fails, and `actual` may then stray a few times as far, and as often, as those do. Where every element
    strays, the worst one says little, so `on_the_whole` holds the typical error to theirs too.
    """
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)} where onnxruntime has {list(expected.shape)}"
    if expected.dtype.kind in "OUS":
        return None if np.array_equal(actual, expected) else "other strings than onnxruntime's"
    if actual.dtype != expected.dtype:
        return f"type {actual.dtype} where onnxruntime has {expected.dtype}"
    if tolerance is None:
        tolerance = TOLERANCES.get(expected.dtype.name, 0.0)
    found = _distance(actual, expected, tolerance, nan_is_defined)
    if not found.outliers:
        return None
    outliers, worst, spread = 0, 0.0, 0.0
    typical = relative_error(actual, expected) if on_the_whole else 0.0
    for other in (other for other in equally_right() if other.shape == expected.shape):
        # Measured more strictly, so that noise just inside the tolerance explains an error just outside it.
        noise = _distance(other, expected, tolerance / _NOISE_FACTOR, nan_is_defined)
        outliers, worst = max(outliers, noise.outliers), max(worst, noise.worst)
        spread = max(spread, relative_error(other, expected) if on_the_whole else 0.0)
        is_as_far = found.outliers <= _NOISE_FACTOR * outliers and found.worst <= _NOISE_FACTOR * worst
        if is_as_far and typical <= _SPREAD_FACTOR * spread:
            return None
    place = [int(index) for index in np.unravel_index(found.where, expected.shape)]
    return (
        f"{actual.flat[found.where]} at {place} where onnxruntime has {expected.flat[found.where]}"
        f" ({found.outliers} of {expected.size} elements differ)"
    )


def largest_error(actual: Array, expected: Array) -> float:
    """Among the elements that are finite in both."""
    if expected.dtype.kind in "OUS" or actual.shape != expected.shape:
        return 0.0
    with np.errstate(all="ignore"):
        error = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    return float(np.max(error, where=np.isfinite(error), initial=0.0))


def relative_error(actual: Array, expected: Array) -> float:
    """The root mean square of the error, over that of the right values. Masks and NaN are left out."""
    if expected.dtype.kind in "OUS" or actual.shape != expected.shape:
        return 0.0
    with np.errstate(all="ignore"):
        right = expected.astype(np.float64)
        error = actual.astype(np.float64) - right
        counted = np.isfinite(error) & (np.abs(right) < _MASK_MAGNITUDE)
        size = np.sum(np.square(right), where=counted)
        return float(np.sqrt(np.sum(np.square(error), where=counted) / (size or 1)))


def replayable(runs: Iterable[_Run]) -> Callable[[], Iterable[_Run]]:
    """Each run is made when it is first needed, and only once."""
    (start,) = itertools.tee(runs, 1)
    return lambda: copy.copy(start)


def _distance(actual: Array, expected: Array, tolerance: float, nan_is_defined: bool) -> _Distance:
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    exact = expected.dtype.kind in "iub"
    wide: Any = np.float32 if not exact and expected.itemsize <= 4 else np.float64
    outliers, worst, where = 0, 0.0, 0
    with np.errstate(all="ignore"):
        floor = 0.0 if exact else _floor(expected, tolerance)
        for start in range(0, expected.size, _CHUNK):
            got, want = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
            reference = want.astype(wide, copy=False)
            error = np.abs(got.astype(wide, copy=False) - reference)
            if exact:
                wrong = got != want
            else:
                wrong = ~(error < np.abs(reference) * tolerance + floor)
                if wrong.any():
                    wrong &= got != want
                    wrong &= ~np.isnan(reference) | (nan_is_defined & np.isfinite(got.astype(wide)))
            if wrong.any():
                error = np.where(wrong, np.nan_to_num(error, nan=np.inf, posinf=np.inf), -1)
                outliers += int(wrong.sum())
                if error.max() >= worst:
                    worst, where = float(error.max()), start + int(error.argmax())
    return _Distance(outliers, worst, where)


def _floor(expected: Array, tolerance: float) -> float:
    """The error that cancellation leaves in an element near 0, judged by the size of its neighbours."""
    step = expected.size // _SAMPLE | 1
    sizes = np.abs(expected[::step].astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < _MASK_MAGNITUDE)]
    typical = float(np.median(sizes) + np.mean(sizes) / 10) if sizes.size else 0.0
    return tolerance * (typical + 0.01)
