"""Chooses the variants to measure, and the inputs for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.verifying.arrays import read_samples
from farm.verifying.samples import candidate_feeds
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.errors import FarmError, UsageError, did_you_mean
from farm_runtime.serving.choice import by_preference, for_target, no_fit, why_not_here
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.feeds import why_unfit

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    variant: Variant
    feeds: Feeds

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}


def workloads(
    files: BundleFiles, sample: str | Path | None, dims: Mapping[str, int], target: str | None
) -> list[Workload]:
    """One for each variant that can run here, has these dims, and is the one that a session would choose."""
    if sample and dims:
        raise UsageError("give either --input or --dim: the input's arrays already decide every dim")
    runnable = by_preference(_runnable(for_target(files.index.variants, target)))
    given = read_samples(runnable[0].program, [sample])[0] if sample else None
    found = []
    for variant in _with_dims(runnable, dims):
        feeds = _generated(files, variant, dims) if given is None else given
        if _serves(variant, runnable, feeds):
            found.append(Workload(variant, feeds))
    if not found:
        raise no_fit(runnable, feeds)
    return found


def workload_of(files: BundleFiles, variant: Variant, samples: Sequence[Feeds]) -> Workload:
    """The first sample that a session gives to this variant, or else generated inputs that it would."""
    rivals = by_preference(files.index.variants)
    feeds = next((each for each in samples if _serves(variant, rivals, each)), None)
    if feeds is None:
        candidates = (each for each in candidate_feeds(variant.program) if _serves(variant, rivals, each))
        feeds = _first_that_runs(files, variant, candidates, "give sample inputs")
    return Workload(variant, feeds)


def _serves(variant: Variant, by_rank: Sequence[Variant], feeds: Feeds) -> bool:
    rivals = (each for each in by_rank if each.target.name == variant.target.name)
    return next((each for each in rivals if not why_unfit(each.program, feeds)), None) is variant


def _runnable(variants: Sequence[Variant]) -> list[Variant]:
    if runnable := [variant for variant in variants if not why_not_here(variant)]:
        return runnable
    raise UsageError(f"variant {variants[0]} cannot run here, because {why_not_here(variants[0])}")


def _with_dims(variants: Sequence[Variant], dims: Mapping[str, int]) -> list[Variant]:
    known = {name for variant in variants for name in (*variant.dims, *_dynamic_dims(variant))}
    for name in dims:
        if name not in known:
            raise UsageError(f'--dim: the bundle has no dim "{name}"{did_you_mean(name, known)}')
    if fitting := [
        each for each in variants if all(each.dims.get(n, size) == size for n, size in dims.items())
    ]:
        return fitting
    raise UsageError("\n".join(["no variant has these dims. The bundle has:", *(f"  {v}" for v in variants)]))


def _dynamic_dims(variant: Variant) -> set[str]:
    return {dim for port in variant.program.inputs for dim in port.shape or () if isinstance(dim, str)}


def _generated(files: BundleFiles, variant: Variant, dims: Mapping[str, int]) -> Feeds:
    """Sizes that are left open may have to fit each other, which only a run shows."""
    candidates = candidate_feeds(variant.program, dims)
    if _dynamic_dims(variant) <= dims.keys():
        return next(candidates)
    return _first_that_runs(files, variant, candidates, "give --input or --dim")


def _first_that_runs(files: BundleFiles, variant: Variant, candidates: Iterable[Feeds], advice: str) -> Feeds:
    executor, refusal = Executor(files, variant), None
    for feeds in candidates:
        try:
            executor.run(feeds)
            return feeds
        except FarmError as error:
            refusal = refusal or error
    cause = refusal or "a session gives them to other variants"
    raise UsageError(f"variant {variant} takes none of the generated inputs; {advice}: {cause}")
