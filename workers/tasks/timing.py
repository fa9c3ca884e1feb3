"""Times the rival builds of one shard, on a machine whose speed may drift from one second to the next."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import msgpack
import numpy as np

from farm_runtime.engines.reference import OnnxRuntimeError
from workers.check.drawing.trials import Trials
from workers.check.drawing.values import Style
from workers.check.examination import Loader
from workers.host.isolation import Sandbox

_LEAST_ROUNDS, _MOST_ROUNDS = 7, 41
_ENOUGH_SECONDS = 1.0
_EVICTING_BYTES = 64 << 20
_CACHE_LINE = 64


def time_rivals(
    trials: Callable[[], Trials], rivals: Sequence[Loader], sandbox: Sandbox
) -> tuple[float | None, ...]:
    """Seconds for one call of each, or None where it cannot be run.

    Each takes turns with the first, in a child process, and is given the first's time scaled by their ratio.
    """
    first, *others = rivals
    duels = [
        sandbox.call(functools.partial(_duel, trials, first, other), _has_no_inputs)
        for other in others or [first]
    ]
    if bug := next((ended.output for ended in duels if ended.trouble == "internal"), None):
        raise RuntimeError(bug)
    results = [None if ended.trouble else msgpack.unpackb(ended.value) for ended in duels]
    own = [seconds for seconds, _ in filter(None, results)]
    if not own:
        return (None,) * len(rivals)
    seconds = statistics.median(own)
    return (seconds, *(result and seconds * result[1] for result in results))[: len(rivals)]


def _has_no_inputs(error: BaseException) -> bool:
    return isinstance(error, OnnxRuntimeError | StopIteration)


def _duel(trials: Callable[[], Trials], first: Loader, other: Loader) -> bytes:
    """The first's seconds, and the other's over them."""
    source = trials()
    weights = source.weights(Style.ORDINARY)
    inputs = source.typical(weights).inputs
    codes = [first(weights), other(weights)]
    evicting = np.zeros(_EVICTING_BYTES, np.uint8)

    def seconds(side: int) -> float:
        evicting[::_CACHE_LINE] += (
            1  # In a model, the other layers push these weights out of the CPU's caches.
        )
        start = time.perf_counter()
        codes[side].call(inputs)
        return time.perf_counter() - start

    rounds: list[dict[int, float]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append({side: seconds(side) for side in ((0, 1), (1, 0))[len(rounds) % 2]})
    ratio = statistics.median(each[1] / each[0] for each in rounds)
    packed: bytes = msgpack.packb([statistics.median(each[0] for each in rounds), ratio])
    return packed
