"""Times a bundle beside onnxruntime's default session on its source model."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.measuring import contestant
from farm.measuring.workloads import Workload, workloads
from farm.verifying.arrays import write_arrays
from farm.verifying.source_model import find_source, loadable_model
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.errors import FarmError
from farm_runtime.records import Record

_TURNS = 6


class Measured(Record):
    calls: int
    median_seconds: float
    least_seconds: float
    p10_seconds: float
    p90_seconds: float
    first_answer_seconds: float
    """In a new process: the import, the load and the first call."""
    import_seconds: float
    peak_memory_bytes: int
    memory_bytes: int
    """Resident after the last call."""
    private_memory_bytes: int
    """The part of it that is not mapped from a file, and so cannot be shared with other processes."""


class VariantBench(Record):
    variant: str
    input_shapes: dict[str, tuple[int, ...]]
    bundle: Measured
    onnxruntime: Measured
    ratio: float
    """The bundle's latency over onnxruntime's: the median of the turns' ratios."""
    ratio_range: tuple[float, float]
    """The least and the largest of them."""


class Bench(Record):
    threads: int | None
    """None if each side chose for itself."""
    variants: tuple[VariantBench, ...]


def bench_bundle(
    bundle: Path,
    *,
    sample: str | Path | None,
    dims: Mapping[str, int],
    target: str | None,
    model: str | None,
    threads: int | None,
    seconds: float,
) -> Bench:
    files = BundleFiles(bundle)
    source, chosen = find_source(files, model), workloads(files, sample, dims, target)
    with tempfile.TemporaryDirectory(prefix="farm-") as scratch:
        peer = loadable_model(source, Path(scratch))
        results = [
            _compared(each, *race(settings(bundle, peer, each, threads, Path(scratch)), seconds))
            for each in chosen
        ]
    return Bench(threads=threads, variants=tuple(results))


def settings(
    bundle: Path, peer: tuple[Path, str | None], workload: Workload, threads: int | None, scratch: Path
) -> list[contestant.Setting]:
    """Of the bundle and of onnxruntime. `peer` is what `loadable_model` gives."""
    arrays = scratch / "inputs.npz"
    write_arrays(arrays, {str(place): array for place, array in enumerate(workload.feeds.values())})
    ours = contestant.Setting(
        is_bundle=True,
        path=str(bundle),
        data_folder=peer[1],
        target=workload.variant.target.name,
        threads=threads,
        names=list(workload.feeds),
        arrays=str(arrays),
    )
    return [ours, {**ours, "is_bundle": False, "path": str(peer[0])}]


def race(entrants: Sequence[contestant.Setting], seconds: float) -> list["Side"]:
    """In turns, so that a machine whose speed drifts slows all alike."""
    with contextlib.ExitStack() as running:
        sides = [running.enter_context(_started(setting)) for setting in entrants]
        for turn in range(_TURNS):
            for side in sides[:: -1 if turn % 2 else 1]:
                side.take_turn(seconds / _TURNS)
    return sides


def _compared(workload: Workload, bundle: "Side", onnxruntime: "Side") -> VariantBench:
    ratios = [
        float(np.median(a) / np.median(b)) for a, b in zip(bundle.turns, onnxruntime.turns, strict=True)
    ]
    return VariantBench(
        variant=str(workload.variant),
        input_shapes=workload.shapes,
        bundle=bundle.measured(),
        onnxruntime=onnxruntime.measured(),
        ratio=float(np.median(ratios)),
        ratio_range=(min(ratios), max(ratios)),
    )


class Side:
    """Its process is stopped except in its own turn: idle threads spin, and would take the other's cores."""

    def __init__(self, process: "subprocess.Popen[str]", setting: contestant.Setting) -> None:
        self._process = process
        self._name = "the bundle" if setting["is_bundle"] else "onnxruntime"
        self._memory: dict[str, int] = {}
        self.turns: list[list[float]] = []
        self._start = self._ask(json.dumps(setting))

    def take_turn(self, seconds: float) -> None:
        reply = self._ask(str(seconds))
        self.turns.append(reply["times"])
        self._memory = reply["memory"]

    def measured(self) -> Measured:
        times = np.concatenate(self.turns)
        least, low, median, high = np.percentile(times, [0, 10, 50, 90])
        spread = {"least_seconds": least, "p10_seconds": low, "median_seconds": median, "p90_seconds": high}
        return Measured(calls=len(times), **spread, **self._start, **self._memory)

    def _ask(self, line: str) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{line}\n".encode())
        answer = process.stdout.readline()
        reply = json.loads(answer) if answer else {"error": f"its process ended with status {process.wait()}"}
        if "error" in reply:
            raise FarmError(f"{self._name} failed on these inputs: {reply['error']}")
        process.send_signal(signal.SIGSTOP)
        return reply


@contextlib.contextmanager
def _started(setting: contestant.Setting) -> Iterator[Side]:
    # In a group of its own, a stopped process is woken and hung up on if its parent dies.
    with subprocess.Popen(
        [sys.executable, "-P", contestant.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield Side(process, setting)
        finally:
            process.kill()
