"""Says how much of the gates' room an error takes on the samples, and how much it may take on other inputs.

A sample's squared error is one draw. How far the next may lie from their mean shows in how the samples differ and,
since there may be only one, in how the rows of each differ. So few rows, or rows of one score, get a wide margin.

A model may also amplify the rounding in one token of thousands, as e5 does in its padding. The samples then hold only
mild cases, so the error of a rarer token is foretold from how fast their worst tokens' errors rise.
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
_RAREST_IN = 20
"""The bound allows for the worst token of so many samples."""
_PEAKS, _LEAST_TOKENS = 8, 64
"""How many of the worst tokens show the rise, and among how many they must be the worst."""


class Draw(NamedTuple):
    """One output of one sample."""

    errors: OutputErrors
    rows: int
    spread: float
    """The variance of its squared relative error, over that error's square, among batches of such rows."""
    tokens: int = 0
    """Vectors along the last axis."""
    peaks: tuple[float, ...] = ()
    """The worst of those, each as its part of the sample's squared error."""


def draw_of(actual: Any, expected: Any) -> Draw | None:
    """None if the output holds no tensor."""
    if (errors := output_errors(actual, expected)) is None:
        return None
    if errors.mismatch or not (isinstance(expected, np.ndarray) and is_float(expected) and expected.size):
        return Draw(errors, 1, _LEAST_ROW_SPREAD)
    rows = len(expected) if expected.ndim else 1
    with np.errstate(all="ignore"):
        width = expected.shape[-1] if expected.ndim > 1 else 1
        ours, theirs = (array.astype(np.float64).reshape(rows, -1, width) for array in (actual, expected))
        by_token, sizes = (
            np.square(each).sum(2, where=np.isfinite(each)) for each in (ours - theirs, theirs)
        )
        wrong, right = by_token.sum(1), sizes.sum(1)
        # The usual estimate for a ratio of two sums.
        seen = np.nansum(np.square(wrong / wrong.sum() - right / right.sum())) * rows / max(rows - 1, 1)
        peaks = np.nan_to_num(np.sort(by_token, None)[-_PEAKS - 1 :] / wrong.sum())
    spread = max(float(seen), (_LEAST_ROW_SPREAD + 2 / theirs[0].size) / rows)
    return Draw(errors, rows, spread, by_token.size, tuple(peaks.tolist()))


def load_of(outputs: Mapping[str, Sequence[Draw]], expect: Expect) -> Load:
    """Each figure is the largest among the gates and the outputs."""
    loads = [
        _load(gate, getattr(expect, gate), draws)
        for gate in expect.accuracy_gates
        for draws in outputs.values()
    ]
    return Load(*map(max, zip(*loads or [Load(math.inf, math.inf)], strict=True)))


def _load(gate: str, limit: float, draws: Sequence[Draw]) -> Load:
    loads = [_share(gate, limit, draw.errors) for draw in draws]
    mean, worst, count = statistics.fmean(loads), max(loads), len(loads)
    if mean in (0, math.inf):
        return Load(worst, worst)
    # The worst of a batch's rows settles more slowly than their mean does.
    by_rows = statistics.fmean(
        draw.spread * draw.rows ** (0.5 * (gate in _OF_THE_WORST_ROW)) for draw in draws
    )
    by_samples = sum((load / mean - 1) ** 2 for load in loads)
    spread = (_SAMPLES_WORTH * by_rows + by_samples) / (_SAMPLES_WORTH + count - 1)
    # The mean is uncertain too. Squared errors are skewed, so the deviation is that of their logarithm.
    deviation = math.sqrt(math.log1p(spread * (1 + 1 / count)))
    growth = _growth(draws)
    if gate in _OF_THE_WORST_ROW:
        with_rare_token = worst * growth
    else:
        peak = max(load * max(draw.peaks, default=0) for load, draw in zip(loads, draws, strict=True))
        with_rare_token = mean + peak * growth * (growth > 1)
    return Load(worst, max(worst, mean * math.exp(_DEVIATIONS * deviation), with_rare_token))


def _growth(draws: Sequence[Draw]) -> float:
    """The rarest token's squared error over that of the samples' worst, by Hill's estimate of a tail's weight."""
    peaks = sorted(math.sqrt(peak) * draw.errors.relative_error for draw in draws for peak in draw.peaks)
    if sum(draw.tokens for draw in draws) < _LEAST_TOKENS or not any(peaks):
        return 1.0
    floor, *above = peaks[-_PEAKS - 1 :]
    weight = 2 * statistics.fmean(math.log(peak / floor) for peak in above) if floor else 1.0
    return math.pow(max(_RAREST_IN / len(draws), 1), min(weight, 1))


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
