"""Tells of a planned variant: its part of the report, and where each node went."""

from collections import Counter
from collections.abc import Iterator, Mapping

from farm.reporting.report import (
    ClusterMap,
    ClusterReport,
    Fallback,
    LiveTensor,
    Memory,
    NodeGroup,
    ShardReport,
    VariantReport,
    pack_members,
)
from farm_runtime.bundle.precision import PRECISIONS
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.bundle.target import Target
from workers.planning.plan import Peak, PlacedNode, Plan, StepNotes


def variant_report(plan: Plan, dims: Mapping[str, int], target: Target) -> VariantReport:
    uses = Counter(step.shard for step in plan.program.steps if step.is_compiled)
    outside = [node for step, notes in plan.steps() if not step.is_compiled for node in _counted(notes)]
    graph = tuple(
        ClusterReport(
            shard=step.shard if step.is_compiled else None,
            nodes=len(_counted(notes)),
            after=notes.after,
            directly_after=notes.directly_after,
        )
        for step, notes in plan.steps()
    )
    return VariantReport(
        target=target.name,
        dims=dict(dims),
        pins=plan.program.pins(),
        nodes=sum(cluster.nodes for cluster in graph),
        fallback_nodes=len(outside),
        clusters=uses.total(),
        distinct_clusters=len(uses),
        shards=tuple(
            _shard(plan, digest, notes, uses[digest], target)
            for digest, notes in plan.compiled_shards().items()
        ),
        fallbacks=tuple(
            Fallback(
                node=node.name,
                op=node.op,
                reason=node.why,
                reproducer=node.reproducer,
                is_cause=node.is_cause,
            )
            for node in outside
        ),
        graph=graph,
        memory=_memory(plan.peak),
        members=pack_members([[(node.name, node.op) for node in _counted(notes)] for notes in plan.notes]),
    )


def cluster_map(plan: Plan, report: VariantReport) -> ClusterMap:
    return ClusterMap(
        groups=tuple(group for number, step in enumerate(plan.steps()) for group in _groups(number, *step)),
        keys={shard.digest: shard.key for shard in report.shards},
        kernels={shard.digest: shard.kernels for shard in report.shards},
        precision=max((shard.precision for shard in report.shards), key=PRECISIONS.index, default="exact"),
    )


def _counted(notes: StepNotes) -> list[PlacedNode]:
    return [node for node in notes.nodes if node.op not in ("Constant", "Identity")]


def _shard(plan: Plan, digest: str, notes: StepNotes, uses: int, target: Target) -> ShardReport:
    history, code = plan.histories[digest], plan.codes.get(digest)
    verdict, on_host = history.verdict, history.is_verdict_of_host
    # Code that the check could not compare along every path has failed, and is in no plan.
    unchecked = verdict.unchecked if verdict else "the check is off" if code else "not compiled yet"
    return ShardReport(
        digest=digest,
        nodes=len(_counted(notes)),
        uses=uses,
        ops=dict(Counter(node.op for node in notes.nodes).most_common()),
        origin="cached" if code else "pending",
        recipe=history.recipe,
        flags=(*target.flags, *history.flags),
        key=history.code_key,
        attempts=history.attempts,
        candidates=history.candidates,
        check="unchecked" if unchecked else "passed_on_host" if on_host else "passed",
        checked_on=verdict.node if verdict else None,
        unchecked_reason=unchecked,
        precision=code.precision if code else "exact",
        relative_error=verdict.narrowing_error if verdict else None,
        compile_seconds=code.seconds if code else history.estimated_seconds,
        peak_bytes=code.inferred.peak_bytes if code else None,
        arena_bytes=code.inferred.arena_bytes if code else None,
        allocated_bytes=code.allocated_bytes if code else None,
        analyses=code.inferred.spending if code else (),
        kernels=code.kernels if code else (),
    )


def _memory(peak: Peak) -> Memory:
    return Memory(
        estimated_peak_bytes=peak.estimated_bytes,
        allocated_bytes=peak.allocated_bytes,
        live_at_peak=tuple(LiveTensor(name=name, bytes=size) for name, size in peak.largest),
        analyses=peak.spending,
    )


def _groups(number: int, step: ProgramStep, notes: StepNotes) -> Iterator[NodeGroup]:
    by_reason: dict[str, list[int]] = {}
    for place, node in enumerate(notes.nodes):
        by_reason.setdefault(node.why, []).append(place)
    for why, places in by_reason.items():
        yield NodeGroup(
            cluster=number,
            shard=step.shard if step.is_compiled else None,
            why=why,
            nodes=tuple((notes.nodes[place].name, notes.nodes[place].op) for place in places),
            places=tuple(places),
        )
