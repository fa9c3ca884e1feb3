"""Chooses a precision for each block from few runs. It runs nothing itself.

Rounding errors of blocks are nearly independent, so their squares add. One run for each block therefore predicts
every mix, a knapsack lists the mixes that are worth having, and runs of a few of those find the last that fits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from farm_runtime.bundle.precision import PRECISIONS, Precision

Mix = tuple[Precision, ...]
Times = Sequence[Mapping[Precision, float]]
"""For each block, its seconds in each precision that it has. Every block has `exact`."""

MOST_ROUNDS = 6
_WORTH_A_TRY = 1.1
"""A mix whose bound is predicted to be under this may yet fit."""
_MOST_BOUND_UNMIXED = (4 / 3) ** 2
"""One precision that passes the gates is what a user would set by hand. So it loses for lack of margin only if
other inputs may be a third over."""
_LEAST_LOAD = 1e-9
"""Of a lossy block whose run showed nothing. Mixes of such blocks then still differ, and can be bisected."""
_POINTS_PER_BLOCK = 20
_LEAST_POINTS = 1000


class Load(NamedTuple):
    """A mix's squared error, over the most that the tightest gate allows."""

    worst: float
    """Among the samples. The gates pass if this is at most 1."""
    bound: float
    """On another input like the samples. At least `worst`."""


class Forecast(NamedTuple):
    load: float
    seconds: float
    mix: Mix


Measure = Callable[[Sequence[Mix]], Sequence[Load]]


def fastest_mix(times: Times, measure: Measure, probe: Measure) -> Mix:
    """A mix that `measure` has shown to fit, or else all exact.

    `measure` goes by every sample. `probe` may go by fewer, and is called only after it.
    """
    exact, unmixed = single(times, "exact"), [single(times, each) for each in PRECISIONS[1:]]
    fastest = tuple(map(_fastest, times))
    measured: dict[Mix, Load] = {}

    def run(mixes: Sequence[Mix]) -> None:
        new = [mix for mix in dict.fromkeys(mixes) if mix != exact and mix not in measured]
        measured.update(zip(new, measure(new), strict=True))

    def best() -> Mix:
        fitting = [mix for mix, load in measured.items() if fits(load, is_unmixed=mix in unmixed)]
        return min([exact, *fitting], key=lambda mix: (seconds_of(times, mix), -mix.count("exact")))

    run([*unmixed, fastest])
    (base,) = probe([exact])
    if best() == fastest or base.worst > 1:
        return best()
    loads = _loads(times, base, probe)
    forecasts = frontier(times, loads)
    # The two forecasts between which the limit lies, each with the bound that was measured.
    low = 0.0, base.bound
    high = sum(own[each] for own, each in zip(loads, fastest, strict=True)), measured[fastest].bound
    for _ in range(MOST_ROUNDS):
        to_beat = seconds_of(times, best())
        between = [
            each
            for each in forecasts
            if low[0] < each.load < high[0] and each.seconds < to_beat and each.mix not in measured
        ]
        if not (guesses := _guesses(between, low, high)):
            break
        run([each.mix for each in guesses])
        found = [(each.load, measured[each.mix].bound) for each in guesses]
        low = max([low, *(each for each in found if each[1] <= 1)])
        high = min([high, *(each for each in found if each[1] > 1 and each > low)])
    return best()


def fits(load: Load, *, is_unmixed: bool) -> bool:
    return load.worst <= 1 and load.bound <= (_MOST_BOUND_UNMIXED if is_unmixed else 1)


def single(times: Times, precision: Precision) -> Mix:
    """What a build at that one precision gives."""
    return tuple(precision if precision in block else "exact" for block in times)


def seconds_of(times: Times, mix: Mix) -> float:
    return sum(block[precision] for block, precision in zip(times, mix, strict=True))


def frontier(times: Times, loads: Sequence[Mapping[Precision, float]]) -> list[Forecast]:
    """The mixes that no other beats in both load and time, from the gentlest. Those that gain next to nothing go."""
    gain = sum(block["exact"] - min(block.values()) for block in times)
    least_gain = gain / max(_LEAST_POINTS, _POINTS_PER_BLOCK * len(times))
    kept = [Forecast(0.0, 0.0, ())]
    for seconds, own in zip(times, loads, strict=True):
        longer = sorted(
            Forecast(each.load + load, each.seconds + seconds[precision], (*each.mix, precision))
            for each in kept
            for precision, load in own.items()
            if math.isfinite(load)
        )
        kept = longer[:1]
        for each in longer[1:]:
            if each.seconds < kept[-1].seconds - least_gain:
                kept.append(each)
    return kept


def _fastest(block: Mapping[Precision, float]) -> Precision:
    return min(block, key=lambda each: (block[each], PRECISIONS.index(each)))


def _loads(times: Times, base: Load, probe: Measure) -> list[dict[Precision, float]]:
    """What each block adds, alone among exact ones, in each precision that makes it faster."""
    exact = single(times, "exact")
    changes = [
        (place, precision)
        for place, block in enumerate(times)
        for precision in block
        if block[precision] < block["exact"]
    ]
    found = probe([(*exact[:place], precision, *exact[place + 1 :]) for place, precision in changes])
    loads: list[dict[Precision, float]] = [{"exact": 0.0} for _ in times]
    for (place, precision), load in zip(changes, found, strict=True):
        loads[place][precision] = max(load.bound - base.bound, _LEAST_LOAD)
    return loads


def _guesses(between: list[Forecast], low: tuple[float, float], high: tuple[float, float]) -> list[Forecast]:
    """The mixes on either side of where a line through the two ends meets the limit."""
    if not math.isfinite(high[0] + high[1]):  # As when an integer result changed: there is no line.
        return between[len(between) // 2 :][:1]
    slope = (high[1] - low[1]) / max(high[0] - low[0], _LEAST_LOAD)
    bounds = [low[1] + slope * (each.load - low[0]) for each in between]
    under = [each for each, bound in zip(between, bounds, strict=True) if bound <= 1]
    over = [each for each, bound in zip(between, bounds, strict=True) if 1 < bound <= _WORTH_A_TRY]
    return [*under[-1:], *over[:1]]
