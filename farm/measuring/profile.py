"""Finds where a call's time goes: by cluster, and by kernel with the ONNX nodes that it came from."""

import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.measuring.workloads import Workload, workloads
from farm.reporting.explain import read_cluster_maps
from farm.reporting.report import ClusterMap
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import WEIGHTS, file_in
from farm_runtime.bundle.segments import Segment, segments_of
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.engines.cores import default_threads
from farm_runtime.errors import UsageError
from farm_runtime.records import Record
from farm_runtime.serving.executor import Executor
from workers.profiling.attribution import by_cluster, shares_of_time
from workers.profiling.recording import Dispatch, Recorder

_TURNS_TIMED = 4
"""Of a segment in a loop, if its sizes change. Each stands for an equal share of the turns."""


class ClusterTime(Record):
    cluster: int
    shard: str | None
    """None if it runs on onnxruntime."""
    seconds: float
    ops: dict[str, int]
    runs: int = 1
    """In one call: 0 in a branch that was not taken, and in a loop once for each turn."""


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
class _CallCost:
    """What one call spent. Kernels are given by shard and name."""

    clusters: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    kernels: dict[tuple[str, str], list[tuple[float, float]]] = field(default_factory=dict)
    runs: Counter[int] = field(default_factory=Counter)


@dataclass
class _Visit:
    """What a segment read in one of its runs, which stands for so many `times`."""

    segment: Segment
    times: int
    values: dict[int, Any] = field(default_factory=dict)


def profile_bundle(
    bundle: Path,
    *,
    sample: str | Path | None,
    dims: Mapping[str, int],
    target: str | None,
    threads: int | None,
    calls: int,
) -> Profile:
    files = BundleFiles(bundle)
    chosen = [each for each in workloads(files, sample, dims, target) if each.variant.target.is_cpu]
    if not chosen:
        raise UsageError("only variants for a CPU can be profiled")
    return profile_workloads(files, chosen, threads or default_threads(), calls)


def profile_workloads(files: BundleFiles, chosen: Sequence[Workload], threads: int, calls: int) -> Profile:
    maps = {each.variant: each for each in read_cluster_maps(files.path)}
    variants = []
    with tempfile.TemporaryDirectory(prefix="farm-") as scratch:
        recorder = Recorder(
            Path(scratch, "module.vmfb"), file_in(files.path, WEIGHTS).absolute(), threads, Path(scratch)
        )
        for workload in chosen:
            clusters = maps[str(workload.variant)]
            variants.append(
                _summed_up(workload, clusters, _calls(files, workload, clusters, recorder, calls))
            )
    return Profile(threads=threads, calls=calls, variants=tuple(variants))


def _calls(
    files: BundleFiles, workload: Workload, clusters: ClusterMap, recorder: Recorder, count: int
) -> list[_CallCost]:
    variant = workload.variant
    executor = Executor(files, variant)
    if variant.module:
        recorder.module.write_bytes(files.module(variant))
    calls = [_CallCost() for _ in range(count)]
    for visit in _visits(executor, workload):
        segment = visit.segment
        inputs = [visit.values[value] for value in segment.inputs]
        if segment.function:
            recording = recorder.record(segment.function, inputs, count)
            pieces = [step.piece or "" for step in segment.steps]
            kernels = {step.piece or "": _kernel_names(clusters, step) for step in segment.steps}
            for call, dispatches in zip(calls, recording.calls, strict=True):
                _add(call, visit, by_cluster(dispatches, pieces, kernels, recording.executables))
        else:
            for call in calls:
                start = time.perf_counter()
                executor.fallback.run(segment.steps[0], [visit.values[v] for v in segment.steps[0].inputs])
                call.clusters[segment.first] += visit.times * (time.perf_counter() - start)
                call.runs[segment.first] += visit.times
    return calls


def _visits(executor: Executor, workload: Workload) -> list[_Visit]:
    """From two real runs: one to choose the turns, and one to keep their values."""
    program, feeds = workload.variant.program, workload.feeds
    shapes: dict[int, list[object]] = {}
    for each in executor.trace(feeds):
        shapes.setdefault(each.number, []).append([getattr(array, "shape", None) for array in each.inputs])
    given = executor.inputs_of(feeds)
    visits: dict[tuple[int, int], _Visit] = {}
    for segment in segments_of(program):
        numbers = range(segment.first, segment.first + len(segment.steps))
        turns = len(shapes.get(segment.first, ()))
        is_steady = all(seen == shapes[n][0] for n in numbers for seen in shapes.get(n, ()))
        shares = min(turns, 1 if is_steady else _TURNS_TIMED)
        for share in range(shares):
            start, stop = turns * share // shares, turns * (share + 1) // shares
            visit = _Visit(segment, stop - start, dict(given))
            visits |= {(number, (start + stop) // 2): visit for number in numbers}
    turn: Counter[int] = Counter()
    for each in executor.trace(feeds):
        if kept := visits.get((each.number, turn[each.number])):
            read = zip(each.step.inputs, each.inputs, strict=True)
            kept.values |= {value: array for value, array in read if value in kept.segment.inputs}
        turn[each.number] += 1
    return [visit for (number, _), visit in visits.items() if number == visit.segment.first]


def _kernel_names(clusters: ClusterMap, step: ProgramStep) -> list[str] | None:
    kernels = clusters.kernels.get(step.shard)
    return None if kernels is None else [kernel.name for kernel in kernels]


def _add(call: _CallCost, visit: _Visit, ran: Sequence[Sequence[Dispatch]]) -> None:
    """A cluster's time starts where that of the one before it ends."""
    clock = min((each.start for dispatches in ran for each in dispatches), default=0.0)
    for number, (step, dispatches) in enumerate(
        zip(visit.segment.steps, ran, strict=True), visit.segment.first
    ):
        end = max([clock, *(each.end for each in dispatches)])
        call.clusters[number] += visit.times * (end - clock)
        call.runs[number] += visit.times
        clock = end
        for each, seconds in zip(dispatches, shares_of_time(dispatches), strict=True):
            call.kernels.setdefault((step.shard, each.kernel), []).extend(
                [(seconds, each.cpu_seconds)] * visit.times
            )


def _summed_up(workload: Workload, clusters: ClusterMap, calls: Sequence[_CallCost]) -> VariantProfile:
    ops: dict[int, Counter[str]] = {}
    for group in clusters.groups:
        ops.setdefault(group.cluster, Counter()).update(op for _, op in group.nodes)
    times = tuple(
        ClusterTime(
            cluster=number,
            shard=step.shard if step.piece else None,
            seconds=statistics.median(call.clusters[number] for call in calls),
            ops=dict(ops.get(number, Counter()).most_common()),
            runs=calls[0].runs[number],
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


def _kernel_times(clusters: ClusterMap, calls: Sequence[_CallCost]) -> Iterator[KernelTime]:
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
