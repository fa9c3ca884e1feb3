"""Finds where a call's time goes: by cluster, and by kernel with the ONNX nodes that it came from."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.measuring.workloads import Workload, workloads
from farm.reporting.explain import read_cluster_maps
from farm.reporting.report import ClusterMap
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import WEIGHTS, file_in
from farm_runtime.bundle.program import ProgramStep, Segment
from farm_runtime.engines.cores import default_threads
from farm_runtime.errors import UsageError
from farm_runtime.records import Record
from farm_runtime.serving.executor import Executor
from workers.profiling.attribution import by_cluster, shares_of_time
from workers.profiling.recording import Dispatch, Recorder


class ClusterTime(Record):
    cluster: int
    shard: str | None
    """None if it runs on onnxruntime."""
    seconds: float
    ops: dict[str, int]


class KernelTime(Record):
    """For one call, over all the clusters that use its shard."""

    name: str
    shard: str
    runs: int
    seconds: float
    cpu_seconds: float
    """Added up over the threads."""
    ops: dict[str, int]
    nodes: tuple[str, ...]
    """By their names in the shard's first cluster."""


class VariantProfile(Record):
    """Each time is the median over the calls."""

    variant: str
    input_shapes: dict[str, tuple[int, ...]]
    seconds: float
    fallback_seconds: float
    between_kernels_seconds: float
    """In compiled clusters, while no kernel runs: copies, allocation and waiting for threads."""
    clusters: tuple[ClusterTime, ...]
    kernels: tuple[KernelTime, ...]
    """The slowest first."""


class Profile(Record):
    threads: int
    calls: int
    variants: tuple[VariantProfile, ...]


@dataclass
class _Call:
    """What one call spent. Kernels are given by shard and name."""

    clusters: dict[int, float] = field(default_factory=dict)
    kernels: dict[tuple[str, str], list[tuple[float, float]]] = field(default_factory=dict)


def profile_bundle(
    bundle: Path,
    *,
    sample: Path | None,
    dims: Mapping[str, int],
    target: str | None,
    threads: int | None,
    calls: int,
) -> Profile:
    files = BundleFiles(bundle)
    chosen = [each for each in workloads(files, sample, dims, target) if each.variant.target.is_cpu]
    if not chosen:
        raise UsageError("only variants for a CPU can be profiled")
    maps = {each.variant: each for each in read_cluster_maps(bundle)}
    threads = threads or default_threads()
    variants = []
    with tempfile.TemporaryDirectory(prefix="farm-") as scratch:
        recorder = Recorder(
            Path(scratch, "module.vmfb"), file_in(bundle, WEIGHTS).absolute(), threads, Path(scratch)
        )
        for workload in chosen:
            clusters = maps[str(workload.variant)]
            variants.append(
                _summed_up(workload, clusters, _calls(files, workload, clusters, recorder, calls))
            )
    return Profile(threads=threads, calls=calls, variants=tuple(variants))


def _calls(
    files: BundleFiles, workload: Workload, clusters: ClusterMap, recorder: Recorder, count: int
) -> list[_Call]:
    variant, program = workload.variant, workload.variant.program
    executor = Executor(files, variant)
    segments = program.segments()
    values = _values_between(files, executor, workload, segments)
    if variant.module:
        recorder.module.write_bytes(files.module(variant))
    calls, first = [_Call() for _ in range(count)], 0
    for segment in segments:
        if segment.function:
            recording = recorder.record(segment.function, [values[value] for value in segment.inputs], count)
            pieces = [step.piece or "" for step in segment.steps]
            kernels = {step.piece or "": _kernel_names(clusters, step) for step in segment.steps}
            for call, dispatches in zip(calls, recording.calls, strict=True):
                _add(
                    call, first, segment.steps, by_cluster(dispatches, pieces, kernels, recording.executables)
                )
        else:
            (step,) = segment.steps
            for call in calls:
                start = time.perf_counter()
                executor.fallback.run(step, [values[value] for value in step.inputs])
                call.clusters[first] = time.perf_counter() - start
        first += len(segment.steps)
    return calls


def _values_between(
    files: BundleFiles, executor: Executor, workload: Workload, segments: Sequence[Segment]
) -> dict[int, Any]:
    """What each segment reads, in a real run."""
    values = {}
    for port in workload.variant.program.inputs:
        default = None if port.default is None else files.parameter_array(port.default)
        values[port.value] = workload.feeds.get(port.name, default)
    read = {value for segment in segments for value in segment.inputs}
    for _, step, results in executor.trace(workload.feeds):
        values |= {value: held for value, held in zip(step.outputs, results, strict=True) if value in read}
    return values


def _kernel_names(clusters: ClusterMap, step: ProgramStep) -> list[str] | None:
    kernels = clusters.kernels.get(step.shard)
    return None if kernels is None else [kernel.name for kernel in kernels]


def _add(call: _Call, first: int, steps: Sequence[ProgramStep], ran: Sequence[Sequence[Dispatch]]) -> None:
    """A cluster's time starts where that of the one before it ends."""
    clock = min((each.start for dispatches in ran for each in dispatches), default=0.0)
    for number, (step, dispatches) in enumerate(zip(steps, ran, strict=True), first):
        end = max([clock, *(each.end for each in dispatches)])
        call.clusters[number], clock = end - clock, end
        for each, seconds in zip(dispatches, shares_of_time(dispatches), strict=True):
            call.kernels.setdefault((step.shard, each.kernel), []).append((seconds, each.cpu_seconds))


def _summed_up(workload: Workload, clusters: ClusterMap, calls: Sequence[_Call]) -> VariantProfile:
    ops: dict[int, Counter[str]] = {}
    for group in clusters.groups:
        ops.setdefault(group.cluster, Counter()).update(op for _, op in group.nodes)
    times = tuple(
        ClusterTime(
            cluster=number,
            shard=step.shard if step.piece else None,
            seconds=statistics.median(call.clusters[number] for call in calls),
            ops=dict(ops.get(number, Counter()).most_common()),
        )
        for number, step in enumerate(workload.variant.program.steps)
    )
    compiled = [each.cluster for each in times if each.shard]
    idle = (
        sum(call.clusters[number] for number in compiled)
        - sum(seconds for runs in call.kernels.values() for seconds, _ in runs)
        for call in calls
    )
    return VariantProfile(
        variant=str(workload.variant),
        input_shapes=workload.shapes,
        seconds=statistics.median(sum(call.clusters.values()) for call in calls),
        fallback_seconds=sum(each.seconds for each in times if not each.shard),
        between_kernels_seconds=max(statistics.median(idle), 0.0),
        clusters=times,
        kernels=tuple(sorted(_kernel_times(clusters, calls), key=lambda kernel: -kernel.seconds)),
    )


def _kernel_times(clusters: ClusterMap, calls: Sequence[_Call]) -> Iterator[KernelTime]:
    nodes: dict[tuple[str | None, int], tuple[str, str]] = {}
    for group in reversed(clusters.groups):
        nodes |= {(group.shard, place): node for place, node in zip(group.places, group.nodes, strict=False)}
    places = {
        (shard, each.name): each.nodes for shard, kernels in clusters.kernels.items() for each in kernels
    }
    for (shard, name), runs in calls[0].kernels.items():
        spent = [call.kernels.get((shard, name), []) for call in calls]
        held = [nodes[shard, place] for place in places.get((shard, name), ()) if (shard, place) in nodes]
        yield KernelTime(
            name=name,
            shard=shard,
            runs=len(runs),
            seconds=statistics.median(sum(seconds for seconds, _ in each) for each in spent),
            cpu_seconds=statistics.median(sum(seconds for _, seconds in each) for each in spent),
            ops=dict(Counter(op for _, op in held)),
            nodes=tuple(label for label, _ in held),
        )
