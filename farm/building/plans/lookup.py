"""Takes a variant's plan from the cache, or has it made."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Mapping

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.memo import Lookup, Memo
from farm.events import ShardEnded, ShardsFound
from farm.manifest import Job, Pins
from farm.model.reliance import Reliance
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.target import Target
from workers.messages.results import Compiled, Verdict
from workers.planning.plan import FirstCut, Plan


async def find_plan(
    context: BuildContext,
    job: Job,
    skeleton: Skeleton,
    dims: Mapping[str, int],
    pins: Pins,
    target: Target,
    accept: Callable[[FirstCut], bool] | None = None,
) -> Plan:
    """Raises PlanDeclined if `accept` says no to the first cut. A cached plan is not put to it."""
    is_cached = True

    async def make() -> Plan:
        nonlocal is_cached
        is_cached = False
        async with context.variants.place():
            # Only now are onnx and the passes imported, and off the loop, which has Ray to attend to.
            await context.step("plan", lambda: importlib.import_module("farm.building.plans.planning"))
            from farm.building.plans.planning import plan_variant
            from farm.compiling.tasks import Tasks

            return await plan_variant(Tasks(context, job), skeleton, dims, pins, target, accept)

    key = keys.plan_key(skeleton.digest, job, dims, target, context.host, pins)
    plan = await context.memo.one(
        _PlanLookup(key, skeleton, lambda: context.can_run(target)), make, afresh=job.options.dump_pass_ir
    )
    if is_cached:
        shards = plan.compiled_shards()
        context.listener(ShardsFound(job.name, len(shards)))
        for digest, notes in shards.items():
            context.listener(ShardEnded(job.name, digest, len(notes.nodes), "cached"))
    return plan


class _PlanLookup(Lookup[Plan]):
    """A plan's whole key covers the constants that the plan rests on, and no weight.

    Which constants those are is known only once the model has been planned. So the skeleton's own key leads to an
    entry that lists them, and their values complete the key. If other values make a plan rest on more constants,
    the completed key leads to a further list.

    A plan whose code a CPU stood in for has a key of its own, and serves only while no node can run the target.
    """

    def __init__(self, key: Key, skeleton: Skeleton, can_run: Callable[[], Awaitable[bool]]) -> None:
        super().__init__(key, Plan, lambda plan: plan.may_be_cached)
        self._tensors, self._whole_key, self._covered = skeleton.weights, key, Reliance()
        self._can_run = can_run

    async def find(self, memo: Memo) -> Plan | None:
        plan, stood_in = await self._follow_lists(memo)
        if plan is None and stood_in and not await self._can_run():
            plan = stood_in
        return plan and await _with_codes(plan, memo)

    async def keep(self, memo: Memo, result: Plan) -> None:
        await self._follow_lists(memo)
        list_key, reliance = (
            keys.reliance_key(self._whole_key),
            Reliance(values=result.read, compared=result.compared),
        )
        if self._cover(reliance):
            await memo.write(list_key, reliance)
        had_stand_in = any(each.is_verdict_of_host for each in result.histories.values())
        await memo.write(self._stand_in_key if had_stand_in else self._whole_key, result)

    @property
    def _stand_in_key(self) -> Key:
        return Key("plan", {**self._whole_key.ingredients, "checked": "on a stand-in"})

    async def _follow_lists(self, memo: Memo) -> tuple[Plan | None, Plan | None]:
        """Gives the plans at the end. They are asked for with each list, since every wait may cross a network."""
        while True:
            listed, plan, stood_in = await asyncio.gather(
                memo.read(keys.reliance_key(self._whole_key), Reliance),
                memo.read(self._whole_key, Plan),
                memo.read(self._stand_in_key, Plan),
            )
            if not (listed and listed.fits(self._tensors) and self._cover(listed)):
                return plan, stood_in

    def _cover(self, more: Reliance) -> bool:
        """Returns whether the key had to change."""
        covered = self._covered | more
        if covered == self._covered:
            return False
        self._covered = covered
        self._whole_key = Key("plan", {**self.key.ingredients, "constants": covered.digest(self._tensors)})
        return True


async def _with_codes(plan: Plan, memo: Memo) -> Plan | None:
    """Reading all that the plan rests on keeps those entries from being pruned, and finds damaged ones."""
    histories = plan.histories.values()
    compiled = await asyncio.gather(*(memo.read(Key("code", each.code_key), Compiled) for each in histories))
    verdicts = await asyncio.gather(
        *(memo.read(Key("verdict", key), Verdict) for each in histories for key in each.verdict_keys)
    )
    codes = {digest: each and each.code for digest, each in zip(plan.histories, compiled, strict=True)}
    return plan.model_copy(update={"codes": codes}) if all(codes.values()) and all(verdicts) else None
