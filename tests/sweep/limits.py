"""The disagreements that are allowed. docs/reference/accuracy.md states each one under its name."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.sweep.case import Case
from tests.sweep.values import F32, FLOATS
from workers.iree_backend.ops.products import LONGEST_NARROW_SUM


@dataclass(frozen=True)
class Evidence:
    case: Case
    feeds: dict
    got: np.ndarray
    want: np.ndarray

    @property
    def x(self):
        return next(iter(self.feeds.values()))


@dataclass(frozen=True)
class Limit:
    name: str
    ops: tuple
    covers: Callable[[Evidence], np.ndarray]
    """Which elements of the result it excuses."""


def _nan_among_maxima(seen):
    """Ours is NaN where onnxruntime passed one over."""
    return seen.x.dtype in FLOATS and np.isnan(seen.x).any() and np.isnan(seen.got.astype(float))


def _nan_in_a_sorted_row(seen):
    axis = 0 if "axis = 0" in seen.case.nodes else -1
    return seen.x.dtype in FLOATS and np.isnan(seen.x).any(axis, keepdims=True)


def _drift_of_a_product(seen):
    terms = seen.x.shape[-1]
    is_long = seen.got.dtype == F32 and 1024 < terms <= LONGEST_NARROW_SUM
    return is_long and np.abs(seen.got - seen.want) <= np.abs(seen.want) * terms * 2.0**-25


LIMITS = (
    Limit("NaN among maxima", ("GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"), _nan_among_maxima),
    Limit("NaN in a sorted row", ("Hardmax", "TopK"), _nan_in_a_sorted_row),
    Limit("Long products", ("MatMul",), _drift_of_a_product),
)
