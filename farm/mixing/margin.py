"""Says how much of the gates' room an error takes on the samples, and how much it may take on other inputs.

A sample's squared error is one draw. How far the next may lie from their mean shows in how the samples differ and,
since there may be only one, in how the rows of each differ. So few rows, or rows of one score, get a wide margin.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farm.manifest import Expect
from farm.mixing.search import Load
from farm.verifying.accuracy import output_errors
from farm.verifying.figures import OutputErrors
from workers.check.compare import is_float

_DEVIATIONS = 2
_LEAST_ROW_SPREAD = 0.3**2
"""Even wide rows of real inputs differ by about this much."""
_SAMPLES_WORTH = 4
"""What the rows tell counts as so many samples."""
_OF_THE_WORST_ROW = ("tolerance", "min_row_cosine")


class Draw(NamedTuple):
    """One output of one sample."""

    errors: OutputErrors
    rows: int
    spread: float
    """The variance of its squared relative error, over that error's square, among batches of such rows."""


def draw_of(actual: Any, expected: Any) -> Draw | None:
    """None if the output holds no tensor."""
    if (errors := output_errors(actual, expected)) is None:
        return None
    if errors.mismatch or not (isinstance(expected, np.ndarray) and is_float(expected) and expected.size):
        return Draw(errors, 1, _LEAST_ROW_SPREAD)
    rows = len(expected) if expected.ndim else 1
    with np.errstate(all="ignore"):
        ours, theirs = (array.astype(np.float64).reshape(rows, -1) for array in (actual, expected))
        wrong, right = (np.square(each).sum(1, where=np.isfinite(each)) for each in (ours - theirs, theirs))
        # The usual estimate for a ratio of two sums.
        seen = np.nansum(np.square(wrong / wrong.sum() - right / right.sum())) * rows / max(rows - 1, 1)
    return Draw(errors, rows, max(float(seen), (_LEAST_ROW_SPREAD + 2 / theirs.shape[1]) / rows))


def load_of(outputs: Mapping[str, Sequence[Draw]], expect: Expect) -> Load:
    """Each figure is the largest among the gates and the outputs."""
    loads = [
        _load(gate, getattr(expect, gate), draws)
        for gate in expect.accuracy_gates
        for draws in outputs.values()
    ]
    return Load(*map(max, zip(*loads or [Load(math.inf, math.inf, math.inf)], strict=True)))


def _load(gate: str, limit: float, draws: Sequence[Draw]) -> Load:
    loads = [_share(gate, limit, draw.errors) for draw in draws]
    mean, worst, count = statistics.fmean(loads), max(loads), len(loads)
    if mean in (0, math.inf):
        return Load(mean, worst, worst)
    # The worst of a batch's rows settles more slowly than their mean does.
    by_rows = statistics.fmean(
        draw.spread * draw.rows ** (0.5 * (gate in _OF_THE_WORST_ROW)) for draw in draws
    )
    by_samples = sum((load / mean - 1) ** 2 for load in loads)
    spread = (_SAMPLES_WORTH * by_rows + by_samples) / (_SAMPLES_WORTH + count - 1)
    # The mean is uncertain too. Squared errors are skewed, so the deviation is that of their logarithm.
    deviation = math.sqrt(math.log1p(spread * (1 + 1 / count)))
    return Load(mean, worst, max(worst, mean * math.exp(_DEVIATIONS * deviation)))


def _share(gate: str, limit: float, errors: OutputErrors) -> float:
    """One less a cosine is half a squared error already."""
    used, room = {
        "tolerance": (errors.tolerance * errors.tolerance, limit * limit),
        "max_relative_error": (errors.relative_error * errors.relative_error, limit * limit),
        "min_cosine": (1 - errors.cosine, 1 - limit),
        "min_row_cosine": (1 - errors.row_cosine, 1 - limit),
    }[gate]
    if errors.mismatch or (used and not room):
        return math.inf
    return used and used / room
