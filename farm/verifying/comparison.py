"""Judges a whole model's results, in which rounding has had time to grow."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from workers.check.compare import TOLERANCES, Array, difference, replayable

_LEAST_TOLERANCE = 1e-3
"""Rounding adds up over a whole model, so it gets more room than one shard."""


class Comparison:
    """`equally_right` gives the results as rounded in other ways, and is read only if the tolerance fails."""

    def __init__(self, expected: Mapping[str, Any], equally_right: Iterable[Mapping[str, Any]]) -> None:
        self._expected, self._equally_right = expected, replayable(equally_right)
        self.is_amplified = False
        """Something passed only because the equally right results stray as far."""

    def difference(self, name: str, actual: Any) -> str | None:
        return self._between(
            actual, self._expected[name], lambda: (run[name] for run in self._equally_right())
        )

    def _between(self, actual: Any, expected: Any, others: Callable[[], Iterable[Any]]) -> str | None:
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
        self, actual: Array, expected: Array, others: Callable[[], Iterable[Array]]
    ) -> str | None:
        tolerance = TOLERANCES.get(expected.dtype.name)
        tolerance = tolerance and max(2 * tolerance, _LEAST_TOLERANCE)
        if difference(actual, expected, tolerance=tolerance) is None:
            return None
        found = difference(actual, expected, tolerance=tolerance, equally_right=others, on_the_whole=True)
        self.is_amplified |= found is None
        return found
