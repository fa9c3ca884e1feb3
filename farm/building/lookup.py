"""Takes a variant's plan from the cache, or has it made."""

import asyncio
from collections.abc import Mapping

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.events import ShardEnded, ShardsFound
from farm.manifest import Job
from farm.model.skeleton import Skeleton
from farm.planning.plan import PlanWithCode, VariantPlan
from farm_runtime.bundle.target import Target
from workers.host.late_sympy import import_with_late_sympy
from workers.messages.results import Compiled, Verdict


async def find_plan(
    context: BuildContext, job: Job, skeleton: Skeleton, dims: Mapping[str, int], target: Target
) -> PlanWithCode:
    key = keys.plan_key(skeleton.digest, job, dims, target, context.host)
    async with context.making(key), context.variants.place():
        if not job.options.dump_pass_ir and (planned := await _cached(context, job, key)):
            return planned
        # Only now are onnx and the passes imported, and off the loop, which has Ray to attend to.
        await context.on_graph(lambda: import_with_late_sympy("farm.building.variant"))
        from farm.building.variant import plan_variant
        from farm.compiling.tasks import Tasks

        planned = await plan_variant(Tasks(context, job), skeleton, dims, target)
        if context.compiling and planned.is_repeatable:
            await context.put(key, planned.plan)
    return planned


async def _cached(context: BuildContext, job: Job, key: Key) -> PlanWithCode | None:
    """Reading all that the plan rests on keeps those entries from being pruned, and finds damaged ones."""
    plan = await context.get(key, VariantPlan)
    if plan is None:
        return None
    compiled = await asyncio.gather(*(context.get(stored.key(), Compiled) for stored in plan.codes.values()))
    verdicts = await asyncio.gather(*(context.get(stored.key(), Verdict) for stored in plan.verdicts))
    pieces = {each.code.piece.prefix: each.code.piece for each in compiled if each and each.code}
    if len(pieces) < len(plan.codes) or None in verdicts:
        return None
    context.listener(ShardsFound(job.name, len(plan.report.shards)))
    for shard in plan.report.shards:
        context.listener(ShardEnded(job.name, shard.digest, shard.nodes, "cached"))
    return PlanWithCode(plan, pieces)
