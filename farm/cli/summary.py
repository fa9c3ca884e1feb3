"""A report in a few lines."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from farm.bundle.format import describe_variant
from farm.cli.text import counted
from farm.report import Report, VariantReport

_SLOWEST = 5


def build_summary(report: Report, folder: Path) -> Iterator[str]:
    for job in report.jobs:
        state = "up to date" if job.unchanged else "built"
        yield f"{job.name}: {state}, {folder / job.name}" if job.status == "ok" else f"{job.name}: failed"
        for variant in job.variants:
            yield from _variant(variant)
    yield (
        f"{counted(report.compiles, 'shard')} compiled, {report.cache_hits} from the cache,"
        f" in {report.end - report.start:.1f} s"
    )
    slowest = Counter(report.pass_times).most_common(_SLOWEST)
    yield "slowest passes: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in slowest)


def plan_summary(report: Report) -> Iterator[str]:
    pending = {}
    for job in report.jobs:
        yield job.name if job.status == "ok" else f"{job.name}: failed"
        for variant in job.variants:
            yield from _variant(variant)
            for shard in variant.shards:
                state = (
                    "cached"
                    if shard.origin == "cached"
                    else f"to compile, about {shard.compile_seconds:.1f} s"
                )
                yield f"    shard {shard.digest[:12]}: {counted(shard.nodes, 'node')}, used {shard.uses}x, {state}"
                if shard.origin == "pending":
                    pending[shard.digest, variant.target] = shard.compile_seconds
    yield (
        f"{counted(len(pending), 'shard')} to compile, {report.cache_hits} in the cache;"
        f" an estimated {sum(pending.values()):.1f} s of work for one core"
    )


def _variant(variant: VariantReport) -> Iterator[str]:
    target = f"host ({variant.cpu})" if variant.target == "host" else variant.target
    yield (
        f"  {describe_variant(target, variant.dims)}: {counted(variant.nodes, 'node')} in"
        f" {counted(variant.clusters, 'cluster')}, {variant.distinct_clusters} distinct;"
        f" {variant.fallback_nodes} fall back"
    )
    if variant.fallbacks:
        ops = Counter(fallback.op for fallback in variant.fallbacks).most_common()
        yield "    on onnxruntime: " + ", ".join(f"{count} {op}" for op, count in ops)
    if variant.verified:
        yield f"    {'agrees with' if variant.verified.ok else 'differs from'} onnxruntime: {variant.verified.detail}"
