"""Judges a whole model's results, in which rounding has had time to grow."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from workers.check.compare import TOLERANCES, Array, difference, largest_error

_LEAST_TOLERANCE = 1e-3
"""Rounding adds up over a whole model, so it gets more room than one shard."""
_SPREAD_FACTOR = 2


class Comparison:
    """`equally_right` gives the results as rounded in other ways, and is called only if the tolerance fails."""

    def __init__(
        self, expected: Mapping[str, Any], equally_right: Callable[[], Sequence[Mapping[str, Any]]]
    ) -> None:
        self._expected, self._equally_right = expected, cache(equally_right)
        self.largest_error = 0.0
        self.is_amplified = False
        """Something passed only because the equally right results stray as far."""

    def difference(self, name: str, actual: Any) -> str | None:
        return self._between(
            actual, self._expected[name], lambda: [run[name] for run in self._equally_right()]
        )

    def _between(self, actual: Any, expected: Any, others: Callable[[], list[Any]]) -> str | None:
        if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
            actual, expected = (np.array([side[key] for key in expected]) for side in (actual, expected))
            return self._between_arrays(actual, expected, list)
        if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
            found = (self._between(*pair, list) for pair in zip(actual, expected, strict=True))
            return next(filter(None, found), None)
        if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
            return self._between_arrays(actual, expected, others)
        return None if actual is expected is None else "another structure than onnxruntime's"

    def _between_arrays(
        self, actual: Array, expected: Array, others: Callable[[], list[Array]]
    ) -> str | None:
        self.largest_error = max(self.largest_error, largest_error(actual, expected))
        tolerance = TOLERANCES.get(expected.dtype.name)
        tolerance = tolerance and max(2 * tolerance, _LEAST_TOLERANCE)
        found = difference(actual, expected, tolerance=tolerance)
        if found is None or difference(actual, expected, tolerance=tolerance, equally_right=others):
            return found
        # Where every element strays, the worst one says little, so the typical one must fit too.
        spread = max(
            _root_mean_square(other, expected) for other in others() if other.shape == expected.shape
        )
        if _root_mean_square(actual, expected) > _SPREAD_FACTOR * spread:
            return found
        self.is_amplified = True
        return None


def _root_mean_square(actual: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        errors = np.square(actual.astype(np.float64) - expected.astype(np.float64))
    return float(np.sqrt(np.sum(errors, where=np.isfinite(errors)) / errors.size))
