"""A job with `precision=auto`: plans it at each precision, and gives each variant the mix that a search chose."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farm.building.job.writer import Contents, write_bundle
from farm.building.variants.describe import variant_report
from farm.building.variants.job_variants import PlannedVariant, plan_variants
from farm.compiling.context import BuildContext
from farm.manifest import Job
from farm.mixing.choices import Choices, shard_name
from farm.model.skeleton import Skeleton
from farm.model.source import Source
from farm.output.weights import WeightArchive
from farm.reporting.report import MixSearch, ShardReport
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.bundle.precision import PRECISIONS
from farm_runtime.errors import UsageError
from workers import backend


def require_searchable(jobs: Sequence[Job]) -> None:
    """Before any job starts. Samples can come after the manifest is read, so reading it cannot tell."""
    problems = []
    for job in jobs:
        lacks = [
            *["sample inputs like those that it will serve (--input FILE.npz, or inputs: FILE.npz)"]
            * (not job.inputs),
            *["an accuracy gate (such as expect: {max_relative_error: 1.5%})"]
            * (not job.expect.accuracy_gates),
        ]
        if job.options.precision == "auto" and lacks:
            place = f"{job.place}: " if job.place else ""
            problems.append(f'{place}job "{job.name}" has precision=auto, which needs {" and ".join(lacks)}')
    if problems:
        raise UsageError("\n".join(problems))


async def plan_choices(context: BuildContext, job: Job, skeleton: Skeleton) -> list[PlannedVariant]:
    """The exact variants, each with its `choices`. Until it has a mix, its report lists the shards of them all."""
    has_bfloats = any(map(backend.has_bfloats, job.targets))
    async with asyncio.TaskGroup() as group:
        tasks = {
            precision: group.create_task(
                plan_variants(
                    context,
                    replace(job, options=job.options.model_copy(update={"precision": precision})),
                    skeleton,
                )
            )
            for precision in PRECISIONS
            if precision != "bf16" or has_bfloats
        }
    planned = []
    for number, exact in enumerate(tasks["exact"].result()):
        own = {precision: task.result()[number] for precision, task in tasks.items()}
        shards: dict[object, ShardReport] = {}
        for precision, variant in own.items():
            for shard in variant.report.shards:
                named = shard.model_copy(update={"digest": shard_name(shard.digest, precision)})
                shards.setdefault(frozenset(shard.key.items()), named)
        report = exact.report.model_copy(update={"shards": tuple(shards.values())})
        choices = Choices({precision: variant.plan for precision, variant in own.items()})
        planned.append(replace(exact, report=report, choices=choices))
    return planned


def at_each_precision(planned: Sequence[PlannedVariant]) -> list[PlannedVariant]:
    return [replace(each, plan=plan) for each in planned for plan in _choices(each).plans.values()]


def identity_of(job: Job, skeleton: Skeleton, candidates: Contents) -> str:
    """Of all that a search goes by, besides the samples and the gates. It reads every weight."""
    digest = hashlib.sha256(f"{candidates.digest(job, skeleton.source.readers)} {skeleton.digest}".encode())
    for tensor in skeleton.weights:
        for chunk in tensor.chunks():
            digest.update(chunk)
    return digest.hexdigest()


def search(
    job: Job,
    model: Source,
    skeleton: Skeleton,
    planned: Sequence[PlannedVariant],
    candidates: Contents,
    numbers: Sequence[int],
) -> dict[int, MixSearch]:
    """For the variants at these places. `candidates` is the link of `at_each_precision`."""
    from farm.mixing.variants import search_variants

    def write(folder: Path) -> None:
        (folder / WEIGHTS).touch()
        write_bundle(folder, job, candidates, WeightArchive(skeleton.weights, ahead=False))

    linked = iter(candidates.variants)
    variants = [{precision: next(linked) for precision in _choices(each).plans} for each in planned]
    return search_variants(job, model, {n: (_choices(planned[n]), variants[n]) for n in numbers}, write)


def mixed(variant: PlannedVariant, search: MixSearch) -> PlannedVariant:
    choices = _choices(variant)
    plan = choices.plan(search.chosen or PRECISIONS[:1] * len(choices.blocks))
    notes = variant.report.model_dump(include={"cpu", "shared_dims", "static_because"})
    notes["mix"] = search.model_copy(update={"clusters": tuple(choices.blocks) if search.chosen else ()})
    report = variant_report(plan, variant.dims, variant.target).model_copy(update=notes)
    return PlannedVariant(variant.target, variant.dims, plan, report)


def _choices(variant: PlannedVariant) -> Choices:
    assert variant.choices is not None
    return variant.choices
