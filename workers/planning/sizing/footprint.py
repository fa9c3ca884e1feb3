"""Merges the steps' own peaks of memory into a variant's. It needs no graph, so it serves for any sizes."""

from collections.abc import Mapping, Sequence

from passes.analyses import Step
from passes.analyses.liveness import Liveness
from passes.analyses.steps import StepGraph
from workers.messages.results import Figures
from workers.planning.plan import Footprint, Peak, StepTensors

_LISTED_TENSORS = 10


def peak_of(footprint: Footprint, figures: Sequence[Figures | None]) -> Peak:
    """`figures` has each step's own, or None for one that has no code."""
    sizes = known_sizes(footprint)

    def liveness(peaks: Sequence[int | None]) -> tuple[Liveness, StepGraph]:
        steps = [step_of(each, peak, sizes) for each, peak in zip(footprint.steps, peaks, strict=True)]
        flow = StepGraph(steps, sizes, footprint.kept)
        return Liveness(flow, range(len(steps))), flow

    estimates = [each.peak_bytes if each else 0 for each in figures]
    allocations = [each.allocated_bytes if each else 0 for each in figures]
    (estimate, flow), (allocated, _) = liveness(estimates), liveness(allocations)
    live = {
        flow.names[tensor]: flow.sizes[tensor] for tensor in estimate.live_at_peak() if flow.sizes[tensor]
    }
    live |= _inside_at_peak(footprint.steps, figures, live)
    is_static = len(sizes) == len(footprint.sizes)
    return Peak(
        estimated_bytes=estimate.peak_bytes if is_static and None not in estimates else None,
        allocated_bytes=allocated.peak_bytes if is_static and None not in allocations else None,
        largest=tuple(sorted(live.items(), key=lambda item: -item[1])[:_LISTED_TENSORS]),
    )


def known_sizes(footprint: Footprint) -> dict[str, int]:
    return {name: size for name, size in footprint.sizes.items() if isinstance(size, int)}


def step_of(tensors: StepTensors, peak: int | None, sizes: Mapping[str, int]) -> Step:
    """All of a step's own peak but its results is scratch."""
    results = sum(sizes.get(name, 0) for name in tensors.writes)
    return Step(tensors.reads, tensors.writes, max((peak or 0) - results, 0))


def _inside_at_peak(
    steps: Sequence[StepTensors], figures: Sequence[Figures | None], live: Mapping[str, int]
) -> dict[str, int]:
    """The tensors inside the cluster that runs at the peak: the last one whose results are live then."""
    for step, own in zip(reversed(steps), reversed(figures), strict=True):
        if own and not live.keys().isdisjoint(step.writes):
            return {step.inside[place]: size for place, size in own.live_at_peak}
    return {}
