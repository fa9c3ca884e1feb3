"""Gets a plan for each variant of a job, and says what this build did for it."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from farm.building.plans.lookup import find_plan
from farm.building.variants.describe import cluster_map, variant_report
from farm.building.variants.families import NeedsStatic, VariantFamily, families_of
from farm.compiling.context import BuildContext
from farm.compiling.ledger import Ledger, shard_id
from farm.manifest import Job
from farm.mixing.choices import Choices
from farm.model.skeleton import Skeleton
from farm.reporting.explain import MissExplainer
from farm.reporting.report import ClusterMap, VariantReport
from farm_runtime.bundle.target import Target
from workers import backend
from workers.planning.plan import Plan

_LISTED = 5


@dataclass(frozen=True)
class PlannedVariant:
    target: Target
    dims: dict[str, int]
    plan: Plan
    report: VariantReport
    """As any build would give it."""
    choices: Choices | None = None
    """With `precision=auto`, until it has its mix."""

    @cached_property
    def clusters(self) -> ClusterMap:
        return cluster_map(self.plan, self.report)


async def plan_variants(context: BuildContext, job: Job, skeleton: Skeleton) -> list[PlannedVariant]:
    """By target, and then in the order of the job's bindings."""
    tasks: dict[tuple[int, int], asyncio.Task[PlannedVariant]] = {}

    async def variant(
        target: Target, family: VariantFamily, place: int, shared: Plan | NeedsStatic | None
    ) -> PlannedVariant:
        dims = family.members[place]
        note: dict[str, object]
        if isinstance(shared, Plan):
            made, note = shared, {"shared_dims": family.varying}
        else:
            made = await find_plan(context, job, skeleton, dims, family.pins, target)
            note = {"static_because": shared and shared.why}
        report = variant_report(made, dims, target).model_copy(update=note | {"cpu": target.cpu})
        return PlannedVariant(target, dict(dims), made, report)

    async def plan(number: int, target: Target, family: VariantFamily) -> None:
        plans = await _shared_plans(context, job, skeleton, target, family)
        for place, shared in zip(family.members, plans, strict=True):
            tasks[number, place] = group.create_task(variant(target, family, place, shared))

    async with asyncio.TaskGroup() as group:
        for (number, target), family in itertools.product(enumerate(job.targets), families_of(job)):
            group.create_task(plan(number, target, family))
    return [tasks[place].result() for place in sorted(tasks)]


async def _shared_plans(
    context: BuildContext, job: Job, skeleton: Skeleton, target: Target, family: VariantFamily
) -> Sequence[Plan | NeedsStatic | None]:
    if not family.varying:
        return [None] * len(family.members)
    from farm.building.variants.sharing import Sharing

    return await Sharing(context, job, skeleton, target, family).plans()


def as_of_this_build(
    ledger: Ledger,
    variants: Sequence[VariantReport],
    clusters: Sequence[ClusterMap],
    earlier_bundle: Path | None,
) -> tuple[VariantReport, ...]:
    """A plan is the same whoever made it. This adds which shards were compiled, and why.

    `clusters` has the map of each variant, or is empty if there is no earlier bundle to compare with.
    """
    explainer, reports = MissExplainer(earlier_bundle if clusters else None), []
    for number, variant in enumerate(variants):
        shards, own = [], clusters[number] if clusters else ClusterMap(groups=(), keys={})
        for shard in variant.shards:
            if shard.origin == "cached":
                ledger.used.add(shard_id(shard.key))
            if shard_id(shard.key) in ledger.compiled:
                why = explainer.why(str(variant), own, shard.digest)
                shard = shard.model_copy(update={"origin": "compiled", "recompiled_because": why})
            shards.append(shard)
        reports.append(variant.model_copy(update={"shards": tuple(shards)}))
    return tuple(reports)


def warnings_of(job: Job, planned: Sequence[PlannedVariant], *, is_built: bool) -> Iterator[str]:
    for each in planned:
        yield from _if_mostly_fallback(job, each.report)
        yield from _if_padding_stays(job, each)
        if is_built:
            yield from _if_not_narrowed(job, each)


def _if_mostly_fallback(job: Job, variant: VariantReport) -> Iterator[str]:
    if not job.options.fallback or 2 * variant.fallback_nodes <= variant.nodes:
        return
    causes = [each for each in variant.fallbacks if each.is_cause]
    if not causes:  # The last resort, which has given its own warning.
        return
    ops = [op for op, _ in Counter(each.op for each in causes).most_common()]
    reason = next(each.reason for each in causes if each.op == ops[0]).partition("\n")[0]
    others = f", and of {', '.join(ops[1:_LISTED])}{', ...' * (len(ops) > _LISTED)}" if ops[1:] else ""
    yield (
        f"{job.name}: in variant {variant}, {variant.fallback_nodes:,} of {variant.nodes:,} nodes run on"
        f" onnxruntime, because of {ops[0]} ({reason}){others}"
    )


def _if_not_narrowed(job: Job, variant: PlannedVariant) -> Iterator[str]:
    precision, target = job.options.precision, variant.target
    if precision in ("bf16", "int8") and all(shard.precision == "exact" for shard in variant.report.shards):
        why = "no product was compiled with it"
        if precision == "bf16" and not backend.has_bfloats(target):
            why = "its target lacks bfloat16"
        elif not (job.options.data_tiling and backend.has_kernels(target)):
            why = "it needs the farm's own kernels, and so data_tiling and a CPU with AVX2 or NEON"
        yield f"{job.name}: precision={precision} changes nothing in variant {variant.report}, because {why}"


def _if_padding_stays(job: Job, variant: PlannedVariant) -> Iterator[str]:
    padding, report, is_cpu = variant.plan.program.padding, variant.report, variant.target.is_cpu
    if padding and not (is_cpu and padding.trims):
        why = (report.static_because or "its length is fixed") if is_cpu else "it is for a GPU"
        yield f"{job.name}: padding saves no time in variant {report}, because {why}"
