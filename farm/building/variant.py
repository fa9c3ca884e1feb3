"""Plans one variant: prepare the graph, cut it, have the workers settle each shard, merge the results."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial

from farm.building.history import history_of
from farm.building.stored_plan import MadePlan, StoredPlan
from farm.compiling.bisect import Bisection, SettledCluster
from farm.compiling.tasks import Tasks, allowances
from farm.events import Notice
from farm.manifest import Pins
from farm.model.reliance import Reliance
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.format import describe_variant
from farm_runtime.bundle.target import Target
from passes.clustering import ClusteringOptions
from passes.graph.control import is_control
from workers.planning.constant_folding import fold_constants
from workers.planning.cutting import cut
from workers.planning.failures import PlanningError, PlanningRunner
from workers.planning.last_resort import plan_whole
from workers.planning.merge import merge, require_runnable
from workers.planning.placed import Inside, Outside
from workers.planning.prepare import prepare


async def plan_variant(
    tasks: Tasks, skeleton: Skeleton, dims: Mapping[str, int], pins: Pins, target: Target
) -> MadePlan:
    """If a pass cannot handle the model, all of it is left to onnxruntime."""
    context, job = tasks.context, tasks.job
    try:
        return await _by_clusters(tasks, skeleton, dims, pins, target)
    except* PlanningError as failures:
        failure = _first(failures)
    if not job.options.fallback:
        raise failure
    plan = await context.on_graph(lambda: plan_whole(skeleton, job.brief, dims, pins, failure))
    name = describe_variant(target.name, dims, pins)
    context.listener(
        Notice(f"{job.name}: all of variant {name} runs on onnxruntime: {failure}", is_warning=True)
    )
    return MadePlan(StoredPlan(plan=plan, histories={}), {}, is_repeatable=False)


def _first(failures: BaseExceptionGroup[PlanningError]) -> PlanningError:
    first = failures.exceptions[0]
    return _first(first) if isinstance(first, BaseExceptionGroup) else first


async def _by_clusters(
    tasks: Tasks, skeleton: Skeleton, dims: Mapping[str, int], pins: Pins, target: Target
) -> MadePlan:
    context, job = tasks.context, tasks.job
    runner = PlanningRunner(dumping=job.options.dump_pass_ir)
    graph = await context.on_graph(lambda: prepare(skeleton, job.brief, dims, runner, pins))
    clustering = ClusteringOptions(
        **{f.name: getattr(job.options, f.name) for f in fields(ClusteringOptions)}
    )
    bisection = Bisection(tasks, graph, target, runner)
    while True:
        cuts = await context.on_graph(lambda: cut(graph, clustering, runner))
        settled = iter(await bisection.settle([each for each in cuts if isinstance(each, tuple)]))
        results = [part for each in cuts for part in (next(settled) if isinstance(each, tuple) else [each])]
        clusters = [part for part in results if isinstance(part, SettledCluster)]
        failed = {part.use.nodes[0]: why for part in clusters if (why := part.outcome.tried.failure)}
        to_enter = {
            node: f"it failed as a whole: {failure.describe()}"
            for node, failure in failed.items()
            if is_control(node) and node not in graph.to_enter
        }
        graph.to_enter |= to_enter
        if not (await context.on_graph(partial(fold_constants, graph, failed, runner)) or to_enter):
            break
    parts = [_placed(part, target) if isinstance(part, SettledCluster) else part for part in results]
    plan = await context.on_graph(lambda: merge(graph, parts, allowances(job.options), runner))
    if context.compiling:
        await context.on_graph(lambda: require_runnable(plan, runner))
    context.ledger.passes.merge(runner.timer.seconds)
    by_shard = {part.use.shard.digest: part for part in clusters}
    used = {step.call.shard: by_shard[step.call.shard] for step in plan.steps if step.is_compiled}
    return MadePlan(
        StoredPlan(
            plan=plan,
            histories={digest: history_of(part.use.shard, part.outcome) for digest, part in used.items()},
        ),
        {digest: code for digest, part in used.items() if (code := part.outcome.tried.code)},
        bisection.is_repeatable and not graph.reads.has_weights,
        {"driver": runner.dumps, **tasks.dumps} if job.options.dump_pass_ir else {},
        Reliance(values=tuple(sorted(graph.reads.values)), compared=tuple(sorted(graph.reads.compared))),
    )


def _placed(part: SettledCluster, target: Target) -> Inside | Outside:
    use, failure = part.use, part.outcome.tried.failure
    if failure is None:
        return Inside(
            use, part.outcome.tried.code, part.split_because.describe() if part.split_because else ""
        )
    node = use.nodes[0]
    if not (failure.reproducer and node.op_type.isalnum()):
        return Outside(node, failure.describe())
    name = f"{node.op_type}-{use.shard.digest[:12]}-{target.driver}"
    return Outside(node, failure.describe(), reproducer_name=name, reproducer=failure.reproducer)
