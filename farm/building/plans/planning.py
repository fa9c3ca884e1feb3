"""Has one variant planned, and finds out for the planner what becomes of each shard that it cuts."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields

from farm.building.plans.declined import PlanDeclined
from farm.building.plans.history import first_cut_of, history_of, outcome_of
from farm.building.plans.planners import DriverPlanner, WorkerPlanner
from farm.compiling.ladder import Ladder, LadderResult
from farm.compiling.ledger import shard_id
from farm.compiling.tasks import Tasks, allowances
from farm.events import Notice, ShardEnded, ShardsFound
from farm.manifest import Pins
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.format import describe_variant
from farm_runtime.bundle.target import Target
from passes.clustering import ClusteringOptions
from passes.shards import Shard
from workers import backend
from workers.planning.last_resort import plan_whole
from workers.planning.plan import FirstCut, Plan
from workers.planning.protocol.failures import PlanningError
from workers.planning.protocol.messages import Outcome, PlanOrder, WantedShard, WantedShards


async def plan_variant(
    tasks: Tasks,
    skeleton: Skeleton,
    dims: Mapping[str, int],
    pins: Pins,
    target: Target,
    accept: Callable[[FirstCut], bool] | None = None,
) -> Plan:
    """If a pass cannot handle the model, all of it is left to onnxruntime."""
    context, job = tasks.context, tasks.job
    try:
        return await _Planning(tasks, skeleton, _order(tasks, dims, pins, target), target, accept).run()
    except PlanningError as error:
        failure = error
    if accept is not None:
        raise PlanDeclined from failure
    if not job.options.fallback:
        raise failure
    plan = await context.step("plan", lambda: plan_whole(skeleton, job.brief, dims, pins, failure))
    name = describe_variant(target.name, dims, pins)
    context.listener(
        Notice(f"{job.name}: all of variant {name} runs on onnxruntime: {failure}", is_warning=True)
    )
    return plan


def _order(tasks: Tasks, dims: Mapping[str, int], pins: Pins, target: Target) -> PlanOrder:
    options = tasks.options
    return PlanOrder(
        job=tasks.job.brief,
        dims=dict(dims),
        pins=dict(pins),
        clustering=ClusteringOptions(**{f.name: getattr(options, f.name) for f in fields(ClusteringOptions)}),
        allowances=allowances(options),
        device=target.driver,
        has_kernels=options.data_tiling and backend.has_kernels(target),
        loads_fallback=tasks.context.compiling,
        dump=options.dump_pass_ir,
    )


@dataclass
class _Planning:
    tasks: Tasks
    skeleton: Skeleton
    order: PlanOrder
    target: Target
    accept: Callable[[FirstCut], bool] | None
    _settling: dict[str, asyncio.Task[tuple[Shard, LadderResult]]] = field(default_factory=dict)
    _outcomes: dict[str, Outcome] = field(default_factory=dict)
    _first_cut: FirstCut | None = None

    async def run(self) -> Plan:
        context, job, skeleton = self.tasks.context, self.tasks.job, self.skeleton
        plan = None
        try:
            if context.farms_out("plan") and not (skeleton.may_hold_weights or self.order.dump):
                plan = await self._follow(WorkerPlanner(context, job, skeleton, self.order, self.target))
            plan = plan or await self._follow(DriverPlanner(context, skeleton, self.order))
        finally:
            for task in self._settling.values():
                task.cancel()
            await asyncio.gather(*self._settling.values(), return_exceptions=True)
        assert plan is not None
        return self._completed(plan)

    async def _follow(self, planner: DriverPlanner | WorkerPlanner) -> Plan | None:
        """None if the planner had to give up."""
        while isinstance(reached := await planner.step(dict(self._outcomes)), WantedShards):
            if self._first_cut is None:
                self._first_cut = first_cut_of(reached)
                if self.accept and not self.accept(self._first_cut):
                    raise PlanDeclined
            await self._settle(reached.shards, until_a_failure=planner.is_cheap_to_step)
        return reached

    async def _settle(self, wanted: Sequence[WantedShard], *, until_a_failure: bool) -> None:
        """The parts of a shard that failed need not wait for the others."""
        if new := [each for each in wanted if each.shard.digest not in self._settling]:
            self.tasks.context.listener(ShardsFound(self.tasks.job.name, len(new)))
            self._settling |= {each.shard.digest: asyncio.create_task(self._climb(each)) for each in new}
        for settled in asyncio.as_completed([self._settling[each.shard.digest] for each in wanted]):
            _, result = await settled
            if result.tried.failure and until_a_failure:
                return

    async def _climb(self, wanted: WantedShard) -> tuple[Shard, LadderResult]:
        context, shard = self.tasks.context, wanted.shard
        ladder = Ladder(context, self.tasks, shard, wanted.ops, lambda: wanted.can_expand)
        result = await ladder.settle(self.target)
        failure = result.tried.failure
        self._outcomes[shard.digest] = outcome_of(shard, result.tried)
        was_compiled = shard_id(result.tried.key.ingredients) in context.ledger.compiled
        ending = failure.kind if failure else "compiled" if was_compiled else "cached"
        context.listener(ShardEnded(self.tasks.job.name, shard.digest, shard.nodes, ending))
        return shard, result

    def _completed(self, plan: Plan) -> Plan:
        settled = {digest: task.result() for digest, task in self._settling.items()}
        used = {digest: settled[digest] for digest in plan.compiled_shards()}
        return plan.model_copy(
            update={
                "first_cut": self._first_cut,
                "histories": {digest: history_of(*each) for digest, each in used.items()},
                "codes": {
                    digest: code for digest, (_, result) in used.items() if (code := result.tried.code)
                },
                "may_be_cached": plan.may_be_cached
                and all(result.is_repeatable for _, result in settled.values()),
                "dumps": {**plan.dumps, **self.tasks.dumps} if self.order.dump else {},
            }
        )
