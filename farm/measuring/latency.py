"""Times the variants of a bundle that is being built, for its report and its gates."""

import contextlib
import socket
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from farm.measuring.bench import Side, race, settings
from farm.measuring.profile import profile_workloads
from farm.measuring.workloads import Workload, workload_of
from farm.model.source import Source
from farm.reporting.report import Latency
from farm.targets import resolve_target
from farm.verifying.arrays import Sample, read_samples
from farm.verifying.source_model import loadable_model
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.engines.cores import default_threads
from farm_runtime.errors import FarmError
from farm_runtime.serving.choice import why_not_here

SECONDS = 2.0
"""For each side, and each variant."""
_PROFILED_CALLS = 3


class Timer:
    def __init__(self, bundle: Path, source: Source, samples: Sequence[Sample], threads: int | None) -> None:
        self._files, self._source = BundleFiles(bundle), source
        self._samples = read_samples(self._files.index.variants[0].program, samples)
        # Told to both sides, since onnxruntime would count the cores that a container may not use.
        self._threads = threads or default_threads()
        self._scratch = tempfile.TemporaryDirectory(prefix="farm-", ignore_cleanup_errors=True)

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def time(self, number: int) -> tuple[Latency | None, str]:
        """Of the variant at this place in the bundle. The text says why it, or else onnxruntime, was not timed."""
        variant = self._files.index.variants[number]
        if obstacle := why_not_here(variant):
            return None, f"this machine cannot run the variant: {obstacle}"
        try:
            workload = workload_of(self._files, variant, self._samples)
            sides, obstacle = self._race(workload)
        except FarmError as error:
            return None, str(error)
        ours, theirs = (
            _median_and_spread(sides[0]),
            (None, None) if obstacle else _median_and_spread(sides[1]),
        )
        latency = Latency(
            seconds=ours[0],
            spread_seconds=ours[1],
            onnxruntime_seconds=theirs[0],
            onnxruntime_spread_seconds=theirs[1],
            threads=self._threads,
            cpu=resolve_target("host").cpu,
            host=socket.gethostname(),
            input_shapes=workload.shapes,
            cluster_seconds=self._by_cluster(workload),
        )
        return latency, obstacle

    @cached_property
    def _peer(self) -> tuple[Path, str | None]:
        return loadable_model(self._source, Path(self._scratch.name))

    def _race(self, workload: Workload) -> tuple[list[Side], str]:
        """The bundle runs alone if onnxruntime cannot, as when `shapes` has changed a size that the model fixes."""
        both = settings(self._files.path, self._peer, workload, self._threads, Path(self._scratch.name))
        try:
            return race(both, SECONDS), ""
        except FarmError as error:
            return race(both[:1], SECONDS), " ".join(str(error).split())

    def _by_cluster(self, workload: Workload) -> tuple[float, ...]:
        """Empty where no profile can be taken, which is no reason to fail a job."""
        with contextlib.suppress(FarmError):
            if workload.variant.target.is_cpu:
                (profile,) = profile_workloads(
                    self._files, [workload], self._threads, _PROFILED_CALLS
                ).variants
                return tuple(cluster.seconds for cluster in profile.clusters)
        return ()


def _median_and_spread(side: Side) -> tuple[float, float]:
    low, median, high = np.percentile(np.concatenate(side.turns), [25, 50, 75])
    return float(median), float(high - low)
