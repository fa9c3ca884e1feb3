"""Plans one variant: prepare the graph, mark it, settle each shard, merge the results."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import onnx_ir as ir

from farm.compiling.bisect import Bisection, SettledCluster
from farm.compiling.tasks import Tasks
from farm.manifest.options import Options
from farm.model.skeleton import Skeleton
from farm.planning.constant_folding import fold_constants
from farm.planning.merge import merge
from farm.planning.plan import PlanWithCode
from farm.planning.prepare import VariantGraph, prepare
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError
from passes.clustering import Cluster, ClusteringOptions, GraphError, clusters_of, mark_for_compilation, marks
from passes.runner import PassRunner
from workers.iree_backend.support import refusal


async def plan_variant(
    tasks: Tasks, skeleton: Skeleton, dims: Mapping[str, int], target: Target
) -> PlanWithCode:
    context, job = tasks.context, tasks.job
    runner = PassRunner(dumping=job.options.dump_pass_ir)
    prepared = await context.on_graph(lambda: prepare(skeleton, job, dims, runner))
    bisection = Bisection(tasks, prepared, target, runner)
    while True:
        clusters = await context.on_graph(lambda: _mark(prepared, skeleton, job.options, runner))
        settled = iter(
            await bisection.settle([cluster.nodes for cluster in clusters if cluster.reason is None])
        )
        parts = [part for each in clusters for part in (next(settled) if each.reason is None else [each])]
        failed = [
            part.use.nodes[0]
            for part in parts
            if isinstance(part, SettledCluster) and part.outcome.tried.failure
        ]
        if not await context.on_graph(lambda: _fold(prepared, failed, runner)):  # noqa: B023
            break
    plan, pieces = await context.on_graph(lambda: merge(prepared, parts, dims, target, tasks, runner))
    context.ledger.passes.merge(runner.timer.seconds)
    dumps = {"driver": runner.dumps, **tasks.dumps} if job.options.dump_pass_ir else {}
    return PlanWithCode(plan, pieces, bisection.is_repeatable and not prepared.weights_read, dumps)


def _mark(prepared: VariantGraph, skeleton: Skeleton, options: Options, runner: PassRunner) -> list[Cluster]:
    chosen = {field.name: getattr(options, field.name) for field in fields(ClusteringOptions)}
    clustering = ClusteringOptions(**chosen)
    while True:
        model, shapes = prepared.model, prepared.shapes
        with runner.running("mark_for_compilation", model):
            for node in model.graph:
                # One that folding left gives an output its name. It is no reason to involve onnxruntime.
                if node.op_type == "Identity":
                    node.metadata_props.setdefault(marks.FORCE, "true")
            try:
                mark_for_compilation(model, shapes, lambda node: refusal(node, shapes), clustering)  # noqa: B023
            except GraphError as error:
                raise UsageError(f"{skeleton.source.name}: not a valid model: {error}") from None
            clusters = clusters_of(model)
        refused = [each.nodes[0] for each in clusters if each.reason and refusal(each.nodes[0], shapes)]
        if not _fold(prepared, refused, runner):
            return clusters


def _fold(prepared: VariantGraph, outside: Sequence[ir.Node], runner: PassRunner) -> bool:
    if not outside:
        return False
    with runner.running("fold_constants", prepared.model):
        return fold_constants(prepared, outside)
