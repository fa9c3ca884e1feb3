"""The two figures by which a user can judge a bundle's results: a tolerance, and a cosine similarity."""

import fnmatch
import math
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from farm.manifest import Expect
from farm.reporting.report import Gate
from farm.reporting.text import beside
from farm_runtime.errors import FarmError, did_you_mean
from workers.check.compare import Array, is_float, largest_error, relative_error

_MASK_MAGNITUDE = 1e30


class Accuracy:
    """Keeps the worst of all outputs and samples. A difference that has no size misses every gate."""

    def __init__(self, expect: Expect) -> None:
        self._expect = expect
        self._peer = PurePosixPath(expect.reference).name if expect.reference else "the source model"
        self._tolerance, self._cosine = (-math.inf, ""), (math.inf, "")
        self._mismatch: str | None = None
        self.largest_error = self.relative_error = 0.0

    def add(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
        for name in self._chosen(actual):
            if name not in expected:
                advice = did_you_mean(name, expected)
                raise FarmError(f'{self._peer} has no output "{name}"{advice}')
            for ours, theirs in _tensors(actual[name], expected[name]):
                if how := _mismatch(ours, theirs):
                    self._mismatch = self._mismatch or f'output "{name}" has {how} {self._peer}'
                else:
                    self._measure(name, ours, theirs)

    def gates(self) -> tuple[Gate, ...]:
        gates = []
        if (most := self._expect.tolerance) is not None:
            figure, name = self._tolerance
            gates.append(self._gate("tolerance", name, "needs a tolerance of", figure, most, figure <= most))
        if (least := self._expect.min_cosine) is not None:
            figure, name = self._cosine
            gates.append(
                self._gate("min_cosine", name, "has a cosine similarity of", figure, least, figure >= least)
            )
        return tuple(gates)

    def _gate(self, gate: str, output: str, verb: str, figure: float, limit: float, passed: bool) -> Gate:
        if self._mismatch or not output:
            found, passed = self._mismatch or "no output holds a tensor to compare", False
        else:
            shown = beside(figure, limit, 6 if gate == "min_cosine" else 3)
            found = f'output "{output}" {verb} {shown} against {self._peer}'
        return Gate(gate=gate, passed=passed, detail=f"{found}, and the limit is {limit:.15g}")

    def _chosen(self, actual: Mapping[str, Any]) -> Iterator[str]:
        for pattern in self._expect.outputs or ["*"]:
            names = [pattern] if pattern in actual else fnmatch.filter(actual, pattern)
            if not names:
                raise FarmError(f'the bundle has no output "{pattern}"{did_you_mean(pattern, actual)}')
            yield from names

    def _measure(self, name: str, actual: Array, expected: Array) -> None:
        tolerance, cosine = 0.0, 1.0
        if is_float(expected):
            self.largest_error = max(self.largest_error, largest_error(actual, expected))
            self.relative_error = max(self.relative_error, relative_error(actual, expected))
            ours, theirs = (array.astype(np.float64).ravel() for array in (actual, expected))
            finite = np.isfinite(theirs)
            tolerance = _least_tolerance(ours[finite], theirs[finite])
            # A mask that both have would outweigh all the other elements.
            is_mask = (np.abs(theirs) >= _MASK_MAGNITUDE) & (ours == theirs)
            cosine = _cosine(ours[finite & ~is_mask], theirs[finite & ~is_mask])
        self._tolerance = max(self._tolerance, (tolerance, name))
        self._cosine = min(self._cosine, (cosine, name))


def _tensors(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """The members of sequences and maps, in pairs."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        yield np.array([actual[key] for key in expected]), np.array(list(expected.values()))
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for pair in zip(actual, expected, strict=True):
            yield from _tensors(*pair)
    elif actual is not None or expected is not None:
        yield actual, expected


def _mismatch(actual: Any, expected: Any) -> str | None:
    """Reads on with the name of the other model."""
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return "another structure than in"
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, against {list(expected.shape)} in"
    if is_float(actual) != is_float(expected):
        return f"type {actual.dtype}, against {expected.dtype} in"
    if is_float(expected):
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        wrong = ~(is_same | (np.isfinite(ours) & np.isfinite(theirs)))
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return None
    place = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"{actual[place]} at {list(map(int, place))}, against {expected[place]} in"


def _least_tolerance(actual: Array, expected: Array) -> float:
    """With which `numpy.allclose(actual, expected, rtol=T, atol=T)` holds."""
    with np.errstate(over="ignore"):
        return float(np.max(np.abs(actual - expected) / (1 + np.abs(expected)), initial=0.0))


def _cosine(actual: Array, expected: Array) -> float:
    if np.array_equal(actual, expected):
        return 1.0
    if not (actual.any() and expected.any()):
        return 0.0
    ours, theirs = (array / np.abs(array).max() for array in (actual, expected))  # Or squares may overflow.
    return float(np.clip(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs)), -1, 1))
