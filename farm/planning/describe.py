"""Tells of a planned variant: its part of the report, and where each node went."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from farm.compiling.bisect import SettledCluster
from farm.compiling.tasks import estimated_seconds
from farm.planning.placed import Placement, label
from farm.reporting.report import (
    ClusterMap,
    ClusterReport,
    Fallback,
    Memory,
    NodeGroup,
    ShardReport,
    VariantReport,
)
from farm_runtime.bundle.target import Target
from passes.clustering import marks


def describe(
    placed: Sequence[Placement], memory: Memory, dims: Mapping[str, int], target: Target
) -> tuple[VariantReport, ClusterMap, dict[str, bytes]]:
    """Also returns the files of the reproducers."""
    parts = [each.part for each in placed if each.part]
    uses = Counter(part.use.shard.digest for part in parts)
    shards = {part.use.shard.digest: part for part in parts}
    outside = [item for each in placed for item in each.outside if _counts(item.node)]
    folders = {
        item.shard: f"{item.node.op_type}-{item.shard[:12]}-{target.driver}"
        for item in outside
        if item.reproducer and item.node.op_type.isalnum()
    }
    made_by = {value: number for number, each in enumerate(placed) for value in each.use.outputs}
    report = VariantReport(
        target=target.name,
        dims=dict(dims),
        nodes=sum(part.use.shard.nodes for part in parts) + len(outside),
        fallback_nodes=len(outside),
        clusters=len(parts),
        distinct_clusters=len(shards),
        shards=tuple(_shard(part, uses[digest], target) for digest, part in shards.items()),
        fallbacks=tuple(
            Fallback(
                node=label(item.node),
                op=item.node.op_type,
                reason=item.reason,
                reproducer=folders.get(item.shard),
            )
            for item in outside
        ),
        graph=tuple(
            ClusterReport(
                shard=each.use.shard.digest if each.part else None,
                nodes=each.use.shard.nodes,
                after=tuple(sorted({made_by[value] for value in each.use.inputs if value in made_by})),
            )
            for each in placed
        ),
        memory=memory,
    )
    clusters = ClusterMap(
        groups=tuple(group for number, each in enumerate(placed) for group in _groups(number, each)),
        keys={shard.digest: shard.key for shard in report.shards},
    )
    files = {
        f"{folders[item.shard]}/{name}": content
        for item in outside
        if item.shard in folders
        for name, content in item.reproducer.items()
    }
    return report, clusters, files


def _counts(node: ir.Node) -> bool:
    return node.op_type not in ("Constant", "Identity")


def _shard(part: SettledCluster, uses: int, target: Target) -> ShardReport:
    outcome, shard = part.outcome, part.use.shard
    tried, code = outcome.tried, outcome.tried.code
    unchecked = (
        tried.verdict.unchecked if tried.verdict else "the check is off" if code else "not compiled yet"
    )
    return ShardReport(
        digest=shard.digest,
        nodes=shard.nodes,
        uses=uses,
        ops=dict(Counter(node.op_type for node in part.use.nodes).most_common()),
        origin="cached" if code else "pending",
        recipe=tried.recipe.name,
        flags=(*target.flags, *tried.recipe.flags),
        key=dict(tried.key.ingredients),
        attempts=outcome.attempts,
        candidates=outcome.candidates,
        check="unchecked" if unchecked else "passed_on_host" if outcome.on_host else "passed",
        unchecked_reason=unchecked,
        compile_seconds=code.seconds if code else estimated_seconds(shard),
        peak_bytes=code.inferred.peak_bytes if code else None,
        allocated_bytes=code.allocated_bytes if code else None,
        analyses=code.inferred.spending if code else (),
        kernels=code.kernels if code else (),
    )


def _groups(number: int, placed: Placement) -> list[NodeGroup]:
    reasons = {item.node: item.reason for item in placed.outside}
    if placed.part:
        cause = placed.part.split_because
        split = f"; cut from a larger cluster, because {cause.describe()}" if cause else ""
        reasons = {node: node.metadata_props.get(marks.WHY, "") + split for node in placed.use.nodes}
    by_reason: dict[str, list[tuple[str, str]]] = {}
    for node, reason in reasons.items():
        by_reason.setdefault(reason, []).append((label(node), node.op_type))
    shard = placed.use.shard.digest if placed.part else None
    return [
        NodeGroup(cluster=number, shard=shard, why=why, nodes=tuple(nodes))
        for why, nodes in by_reason.items()
    ]
