"""Times each tunable kernel where it stands in its shard, for several builds of that shard."""

import contextlib
import functools
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgpack

from farm_runtime.engines.cores import default_threads
from farm_runtime.errors import FarmError
from workers.check.drawing.trials import Trials
from workers.check.drawing.values import Style
from workers.check.reference.following import narrowed
from workers.host.isolation import Sandbox
from workers.iree_backend.compile.reproducer import parameter_archive
from workers.messages.results import Narrowing
from workers.profiling.attribution import shares_of_time
from workers.profiling.recording import Dispatch, Recorder

KernelSeconds = dict[str, float]
"""For one call of the shard, by signature."""

_SIGNATURE = re.compile(r"_t([0-9a-f]{12})(?=_|$)")
_TURNS = 3
_LEAST_CALLS, _MOST_CALLS = 3, 30
_SECONDS_A_TURN = 0.15


def time_kernels(
    trials: Callable[[], Trials],
    modules: Sequence[Callable[[], bytes]],
    narrowing: Narrowing,
    sandbox: Sandbox,
) -> tuple[KernelSeconds | None, ...]:
    """None for a build that could not be run."""
    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        ended = sandbox.call(functools.partial(_take_turns, trials, modules, narrowing, Path(folder)))
    if ended.trouble == "internal":
        raise RuntimeError(ended.output)
    return (None,) * len(modules) if ended.trouble else tuple(msgpack.unpackb(ended.value))


def _take_turns(
    trials: Callable[[], Trials], modules: Sequence[Callable[[], bytes]], narrowing: Narrowing, folder: Path
) -> bytes:
    """A disturbance only ever adds time, so each kernel is given the median of its best turn."""
    source = trials()
    weights = source.weights(Style.ORDINARY)
    inputs = source.typical(weights).inputs
    (folder / "weights.irpa").write_bytes(parameter_archive(narrowed(weights, narrowing)))
    recorders = []
    for number, module in enumerate(modules):
        (path := folder / f"{number}.vmfb").write_bytes(module())
        recorders.append(Recorder(path, folder / "weights.irpa", default_threads(), folder))
    best: list[KernelSeconds] = [{} for _ in modules]
    calls = _LEAST_CALLS
    for _ in range(_TURNS):
        for recorder, own in zip(recorders, best, strict=True):
            with contextlib.suppress(FarmError):
                recorded = recorder.record("main", inputs, calls).calls
                for signature, seconds in _medians(recorded).items():
                    own[signature] = min(seconds, own.get(signature, seconds))
                calls = _calls_that_fit(recorded[-1])
    packed: bytes = msgpack.packb([own or None for own in best])
    return packed


def _medians(calls: Sequence[Sequence[Dispatch]]) -> KernelSeconds:
    """An algorithm may take several dispatches, and a shard may use a kernel several times."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(calls))
    for number, dispatches in enumerate(calls):
        for dispatch, seconds in zip(dispatches, shares_of_time(dispatches), strict=True):
            if found := _SIGNATURE.search(dispatch.kernel):
                totals[found[1]][number] += seconds
    return {signature: statistics.median(each) for signature, each in totals.items()}


def _calls_that_fit(call: Sequence[Dispatch]) -> int:
    seconds = sum(shares_of_time(call))
    return max(_LEAST_CALLS, int(_SECONDS_A_TURN / max(seconds, _SECONDS_A_TURN / _MOST_CALLS)))
