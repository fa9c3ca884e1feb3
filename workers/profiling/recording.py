"""Records when each kernel of a compiled function runs.

IREE's Python bindings cannot record, so the function runs in the benchmark tool that comes with them.
"""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from farm_runtime.bundle.parameters import SCOPE
from farm_runtime.errors import FarmError


@dataclass(frozen=True)
class Dispatch:
    """One run of a kernel. Times are in seconds."""

    kernel: str
    executable: int
    submission: int
    """Dispatches that were queued together share it. They all belong to one cluster."""
    start: float
    end: float
    cpu_seconds: float


@dataclass(frozen=True)
class Recording:
    calls: list[list[Dispatch]]
    """In the order in which they started."""
    executables: dict[int, set[str]]
    """The kernels in each."""


@dataclass(frozen=True)
class Recorder:
    module: Path
    weights: Path
    threads: int
    scratch: Path

    def record(self, function: str, inputs: Sequence[np.ndarray[Any, Any]], calls: int) -> Recording:
        """One more call comes first, to warm up, and is left out."""
        capture, flags = self.scratch / "capture.ireeprof", self.scratch / "run.flags"
        flags.write_text("".join(f"--input={self._stored(n, array)}\n" for n, array in enumerate(inputs)))
        self._run(
            "iree-benchmark-module",
            *(f"--module={self.module}", f"--parameters={SCOPE}={self.weights}", f"--function={function}"),
            *("--device=local-task", f"--task_topology_group_count={self.threads}"),
            *(f"--flagfile={flags}", f"--benchmark_min_time={calls + 1}x"),
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={capture}",
        )
        exported = self._run("iree-profile", "export", "--format=ireeperf-jsonl", str(capture))
        records = [json.loads(line) for line in exported.splitlines()]
        dispatches = sorted(_dispatches(records), key=lambda each: each.start)
        count, lost = divmod(len(dispatches), calls + 1)
        if lost:
            raise FarmError("IREE's recording is incomplete; ask for fewer calls with --calls")
        executables: dict[int, set[str]] = {}
        for record in records:
            if record["record_type"] == "executable_function":
                executables.setdefault(record["executable_id"], set()).add(_short(record["name"]))
        return Recording([dispatches[n * count : (n + 1) * count] for n in range(1, calls + 1)], executables)

    def _stored(self, place: int, array: np.ndarray[Any, Any]) -> str:
        bits = array.itemsize * 8
        element = {"b": "i1", "i": f"i{bits}", "u": f"i{bits}", "f": f"f{bits}"}.get(array.dtype.kind, "bf16")
        (self.scratch / f"input{place}.bin").write_bytes(array.tobytes())
        return f"{'x'.join([*map(str, array.shape), element])}=@input{place}.bin"

    def _run(self, tool: str, *arguments: str) -> str:
        path = metadata.distribution("iree-base-runtime").locate_file(f"iree/_runtime_libs/{tool}")
        ended = subprocess.run(
            [str(path), *arguments], cwd=self.scratch, capture_output=True, text=True, errors="replace"
        )
        if ended.returncode:
            raise FarmError(f"{tool} ended with status {ended.returncode}: {ended.stderr.strip()[-500:]}")
        return ended.stdout


def _dispatches(records: Sequence[dict[str, Any]]) -> Iterator[Dispatch]:
    for record in records:
        if record["record_type"] == "host_execution_event" and record["op"] == "dispatch":
            yield Dispatch(
                kernel=_short(record["key"] or "unknown"),
                executable=record["executable_id"],
                submission=record["submission_id"],
                start=record["start_host_time_ns"] / 1e9,
                end=record["end_host_time_ns"] / 1e9,
                cpu_seconds=record["tile_duration_sum_ns"] / 1e9,
            )


def _short(name: str) -> str:
    return name.removeprefix("main$async_")
