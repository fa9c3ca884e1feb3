"""A report in a few lines. `tuned` names the jobs whose `tuning` option asks to see flags."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from farm.output.debug_files import REPRODUCERS
from farm.output.publishing import PAGE
from farm.reporting.report import (
    ExportReport,
    JobReport,
    MixSearch,
    Report,
    ShardReport,
    VariantReport,
    why_failed,
)
from farm.reporting.text import counted, duration, listed_counts, size
from farm.stores.address import Address
from farm_runtime.bundle.format import describe_variant

if TYPE_CHECKING:
    from farm.output.cleaning import Cleaned

_SLOWEST = 5
_MOST_LINES = 5
_FEW_CHOICES = 4
_LONGEST_REASON = 160


def build_summary(report: Report, folder: Path | Address, tuned: Collection[str] = ()) -> Iterator[str]:
    for job in report.jobs:
        state = "up to date" if job.unchanged else "built"
        yield f"{job.name}: {state}, {folder / job.name}" if job.status == "ok" else _failed(job)
        if job.narrowed_mode:
            yield f"  its files have mode {job.narrowed_mode}, to be no more open than the model"
        if job.export:
            yield f"  {_export(job.export)}"
        for variant in job.variants:
            yield from _variant(variant)
            yield from _caveats(variant)
            yield from _measured(variant)
            for shard in variant.shards if job.name in tuned else ():
                yield f"    {_shard(shard)}"
                yield from _flags(shard)
        if any(fallback.reproducer for variant in job.variants for fallback in variant.fallbacks):
            yield f"  reproducers: {folder / REPRODUCERS / job.name}"
    failed = sum(job.status != "ok" for job in report.jobs)
    yield (
        (f"{failed:,} of {counted(len(report.jobs), 'job')} failed; " if failed else "")
        + f"{counted(report.compiles, 'shard')} compiled, {report.cache_hits:,} from the cache,"
        + f" in {duration(report.end - report.start)}"
    )
    if report.driver.was_limit:
        yield _driver_as_limit(report)
    if slowest := Counter(report.pass_times).most_common(_SLOWEST):
        yield "slowest passes: " + ", ".join(f"{name} {duration(seconds)}" for name, seconds in slowest)
    yield f"report: {folder / PAGE}"


def plan_summary(report: Report, tuned: Collection[str] = ()) -> Iterator[str]:
    pending = {}
    for job in report.jobs:
        yield job.name if job.status == "ok" else _failed(job)
        for variant in job.variants:
            yield from _variant(variant)
            yield from _measured(variant)
            for shard in variant.shards:
                if shard.origin == "pending":
                    pending[shard.digest, shard.key.get("target")] = shard.compile_seconds
                    yield f"    {_shard(shard)}, to compile, about {duration(shard.compile_seconds)}"
                else:
                    yield f"    {_shard(shard)}, cached"
                if job.name in tuned:
                    yield from _flags(shard)
    work = f"; an estimated {duration(sum(pending.values()))} of work for one core" if pending else ""
    yield f"{counted(len(pending), 'shard')} to compile, {report.cache_hits:,} in the cache{work}"


def clean_summary(folders: Iterable["Cleaned"], *, dry_run: bool) -> Iterator[str]:
    verb, is_clean = "would remove" if dry_run else "removed", True
    for each in folders:
        is_clean &= not each.files
        if not each.files:
            yield f"left {each.folder} alone: it is a link to a bundle elsewhere"
        elif each.stays:
            yield f"{verb} {counted(each.files, 'file')} from {each.folder} ({size(each.bytes)}); your own stay there"
        else:
            yield f"{verb} {each.folder} ({size(each.bytes)})"
    if is_clean:
        yield "nothing to remove"


def _export(export: ExportReport) -> str:
    if export.relative_error is None:
        return "no export: the graph is from the cache, and the weights from the checkpoint"
    again = "" if export.is_traced else "; a fine-tune of it must be exported too"
    return f"exported by {export.exporter}, with a relative error of {export.relative_error:.2g} against PyTorch{again}"


def _driver_as_limit(report: Report) -> str:
    driver = report.driver
    if driver.private_jobs:
        advice = (
            f"it did {counted(driver.private_jobs, 'job')} itself, to keep their weights on this machine."
            " With the option share_weights=true, workers do whole jobs"
        )
    elif driver.relayed_bytes:
        advice = (
            f"{size(driver.relayed_bytes)} went through it. Workers reach models and an output by themselves"
            " in a shared folder or an object store"
        )
    else:
        advice = "split the manifest among several builds"
    return f"the driver was the limit, with {duration(driver.cpu_seconds)} of CPU time: {advice}"


def _failed(job: JobReport) -> str:
    return f"{job.name}: failed: {_brief(why_failed(job))}"


def _variant(variant: VariantReport) -> Iterator[str]:
    target = f"host ({variant.cpu})" if variant.target == "host" else variant.target
    outside = {0: "none falls back", 1: "1 falls back"}.get(variant.fallback_nodes)
    yield (
        f"  {describe_variant(target, variant.dims, variant.pins)}: {counted(variant.nodes, 'node')},"
        f" {counted(variant.clusters, 'cluster')}, {variant.distinct_clusters:,} distinct;"
        f" {outside or f'{variant.fallback_nodes:,} fall back'}"
    )
    causes = [each for each in variant.fallbacks if each.is_cause]
    reasons = {each.op: each.reason for each in reversed(causes)}
    ops = Counter(each.op for each in causes).most_common()
    yield from _first_few([f"on onnxruntime: {count:,} {op} ({_brief(reasons[op])})" for op, count in ops])
    if neighbours := Counter(each.op for each in variant.fallbacks if not each.is_cause):
        listed = listed_counts(neighbours)
        if causes:
            yield f"    and with them: {listed}"
        else:
            yield f"    on onnxruntime: {listed} ({_brief(variant.fallbacks[0].reason)})"


def _caveats(variant: VariantReport) -> Iterator[str]:
    """What a successful build does not promise."""
    shards = variant.shards
    unchecked = Counter(shard.unchecked_reason or "" for shard in shards if shard.check == "unchecked")
    yield from _first_few(
        [f"unchecked: {counted(n, 'shard')} ({_brief(why)})" for why, n in unchecked.items()]
    )
    for precision, word in (("bf16", "bfloat16"), ("int8", "int8")):
        if narrowed := [shard for shard in shards if shard.precision == precision]:
            errors = [shard.relative_error for shard in narrowed if shard.relative_error is not None]
            measured = f", each off by up to {max(errors):.2%} in the check" if errors else ""
            yield f"    {word} products in {counted(len(narrowed), 'shard')}{measured}"
    if variant.mix:
        yield f"    auto: {_mix(variant.mix)}"
    if on_host := sum(shard.check == "passed_on_host" for shard in shards):
        yield (
            f"    the code for {variant.target} has not run:"
            f" {counted(on_host, 'shard')} passed the check only as built for a CPU"
        )
    spending = [*variant.memory.analyses, *(spent for shard in shards for spent in shard.analyses)]
    if capped := Counter(spent.analysis for spent in spending if spent.capped):
        yield "    capped analyses: " + ", ".join(f"{name} ({count}x)" for name, count in capped.items())
    ruled = variant.verified if variant.verified and not variant.verified.by_gates else None
    if ruled:
        yield f"    {'agrees with' if ruled.ok else 'differs from'} onnxruntime: {ruled.detail}"
    if variant.accuracy and (variant.accuracy.reference or not ruled):
        yield f"    {variant.accuracy.detail}"


def _mix(mix: MixSearch) -> str:
    if mix.skipped:
        return f"every cluster is exact, because {mix.skipped}"
    tried = f"{len(mix.trials):,} mixes tried on {counted(mix.samples, 'sample')}"
    clusters, lossy = (
        counted(len(mix.chosen), "cluster"),
        Counter(each for each in mix.chosen if each != "exact"),
    )
    if not lossy:
        finer = "; a smaller max_cluster_size gives finer mixes" * (len(mix.chosen) < _FEW_CHOICES)
        return f"exact, since no faster mix of its {clusters} keeps the gates with a margin ({tried}){finer}"
    chosen = next(each.seconds for each in mix.trials if each.precisions == mix.chosen)
    exact = next(each.seconds for each in mix.trials if set(each.precisions) == {"exact"})
    counts = " and ".join(f"{count:,} in {name}" for name, count in sorted(lossy.items()))
    return (
        f"of {clusters} with a choice, {counts}, for about {chosen / exact:.2f} of the exact time ({tried})"
    )


def _measured(variant: VariantReport) -> Iterator[str]:
    if latency := variant.latency:
        theirs = latency.onnxruntime_seconds
        peer = f", and on onnxruntime {duration(theirs)}" if theirs else ""
        yield f"    a call takes {duration(latency.seconds)}{peer}"
    yield from (f"    {gate}" for gate in variant.gates)


def _shard(shard: ShardReport) -> str:
    return f"shard {shard.digest[:12]}: {counted(shard.nodes, 'node')}, used {shard.uses:,}x"


def _flags(shard: ShardReport) -> Iterator[str]:
    """The chosen flags in full, and each alternative by how it differs from them."""
    chosen = next((each for each in shard.candidates if each.recipe == shard.recipe), None)
    own = chosen.flags if chosen else shard.flags
    yield f"      chosen: {shard.recipe}{_latency(chosen.latency if chosen else None)}: {' '.join(shard.flags)}"
    for other in shard.candidates:
        if other is not chosen:
            changes = {
                "with": [flag for flag in other.flags if flag not in own],
                "without": [flag for flag in own if flag not in other.flags],
            }
            difference = ", ".join(f"{word} {' '.join(flags)}" for word, flags in changes.items() if flags)
            yield f"      alternative: {other.recipe}{_latency(other.latency)}{difference and ': '}{difference}"
    for attempt in shard.attempts:
        yield f"      failed: {attempt.recipe}: {_brief(attempt.message)}"


def _latency(seconds: float | None) -> str:
    return "" if seconds is None else f", {duration(seconds)} a call"


def _first_few(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"    {line}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"    and {len(lines) - _MOST_LINES} more, in the report"


def _brief(reason: str) -> str:
    line = reason.partition("\n")[0]
    return line if len(line) <= _LONGEST_REASON else f"{line[: _LONGEST_REASON - 3]}..."
