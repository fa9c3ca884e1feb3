"""Takes a variant's plan from the cache, or has it made."""

import asyncio
import importlib
from collections.abc import Callable, Mapping

from farm.building.plans.plan_place import PlanPlace
from farm.building.plans.stored_plan import FirstCut, MadePlan, StoredPlan
from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.events import ShardEnded, ShardsFound
from farm.manifest import Job, Pins
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.target import Target
from workers.messages.results import Compiled, Verdict

Accept = Callable[[FirstCut], bool]


async def find_plan(
    context: BuildContext,
    job: Job,
    skeleton: Skeleton,
    dims: Mapping[str, int],
    pins: Pins,
    target: Target,
    accept: Accept | None = None,
) -> MadePlan:
    """Raises PlanDeclined if `accept` says no to the first cut. A cached plan is not put to it."""
    key = keys.plan_key(skeleton.digest, job, dims, target, context.host, pins)
    place = PlanPlace(context, skeleton, key)
    async with context.making(key), context.variants.place():
        cached = None if job.options.dump_pass_ir else await _cached(context, await place.find())
        made = cached or await _plan(context, job, skeleton, dims, pins, target, accept)
        if not cached and context.compiling and made.is_repeatable:
            await context.put(await place.make(made.reliance), made.stored)
    if cached:
        nodes = {step.call.shard: len(step.nodes) for step in made.stored.plan.steps if step.is_compiled}
        context.listener(ShardsFound(job.name, len(nodes)))
        for digest, count in nodes.items():
            context.listener(ShardEnded(job.name, digest, count, "cached"))
    return made


async def _plan(
    context: BuildContext,
    job: Job,
    skeleton: Skeleton,
    dims: Mapping[str, int],
    pins: Pins,
    target: Target,
    accept: Accept | None,
) -> MadePlan:
    # Only now are onnx and the passes imported, and off the loop, which has Ray to attend to.
    await context.on_graph(lambda: importlib.import_module("farm.building.plans.planning"))
    from farm.building.plans.planning import plan_variant
    from farm.compiling.tasks import Tasks

    return await plan_variant(Tasks(context, job), skeleton, dims, pins, target, accept)


async def _cached(context: BuildContext, key: Key) -> MadePlan | None:
    """Reading all that the plan rests on keeps those entries from being pruned, and finds damaged ones."""
    stored = await context.get(key, StoredPlan)
    if stored is None:
        return None
    histories = stored.histories.values()
    compiled = await asyncio.gather(*(context.get(each.code_key.key(), Compiled) for each in histories))
    verdicts = await asyncio.gather(
        *(context.get(verdict.key(), Verdict) for each in histories for verdict in each.verdict_keys)
    )
    codes = {
        digest: each.code
        for digest, each in zip(stored.histories, compiled, strict=True)
        if each and each.code
    }
    return MadePlan(stored, codes) if len(codes) == len(histories) and None not in verdicts else None
