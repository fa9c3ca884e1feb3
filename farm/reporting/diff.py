"""What changed between the reports of two builds, and whether it is for the worse."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, get_args

from farm.reporting.explain import ancestor_keys, key_changes, nearest_variant
from farm.reporting.report import (
    FORMAT,
    ClusterMap,
    JobReport,
    Latency,
    NodeGroup,
    Report,
    VariantReport,
    unpack_members,
    why_failed,
)
from farm.reporting.text import counted, duration, listed_counts, listed_shapes, share, size
from farm.stores.address import place_of
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

Verdict = Literal["worse", "better", "note", "same"]
Subject = Literal["job", "variant", "gate", "fallback", "check", "accuracy", "memory", "latency", "shards"]
_ORDER = get_args(Verdict)
_UNCHANGED_KEY = "the key is the same, so the cache lacked it or an option asked for a compile"
_ROUNDING = 1e-4
"""Relative errors that differ by less differ only in how they were rounded."""
_Finding = tuple[Verdict, str]


class Change(Record):
    verdict: Verdict
    job: str
    variant: str
    """Empty if it is about the whole job."""
    subject: Subject
    detail: str


class Diff(Record):
    changes: tuple[Change, ...]
    """The worse ones first."""

    @property
    def is_worse(self) -> bool:
        return any(change.verdict == "worse" for change in self.changes)


def read_report(name: str | Path) -> Report:
    """`name` is a `report.json`, or the output folder that holds one."""
    path = place_of(name)
    path = path / "report.json" if path.is_dir() else path
    try:
        # A shell's redirection on Windows writes UTF-16.
        text = (content := path.read_bytes()).decode(json.detect_encoding(content))
        stored = json.loads(text)
        if isinstance(stored, dict) and {"format", "version", "jobs"} <= stored.keys():
            if stored["format"] != FORMAT:
                raise UsageError(f"{path}: this release reads only reports of format {FORMAT}")
            return Report.model_validate(stored)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise UsageError(f"{path} is not a build's report.json, or is a damaged one")


def diff_reports(old: Report, new: Report, threshold: float) -> Diff:
    """Memory and latency that move by less than `threshold`, as a share, are neither worse nor better."""
    before, now = ({job.name: job for job in report.jobs} for report in (old, new))
    changes = [
        change
        for name in now | before
        for change in _job_changes(name, before.get(name), now.get(name), threshold)
    ]
    return Diff(changes=tuple(sorted(changes, key=lambda change: _ORDER.index(change.verdict))))


def _job_changes(
    name: str, old: JobReport | None, new: JobReport | None, threshold: float
) -> Iterator[Change]:
    for verdict, detail in _status(old, new):
        yield Change(verdict=verdict, job=name, variant="", subject="job", detail=detail)
    if not (old and new and old.variants and new.variants):
        return
    before, now = ({str(variant): variant for variant in job.variants} for job in (old, new))
    for variant in now | before:
        for subject, found in _findings(before, now, variant, threshold).items():
            for verdict, detail in found:
                yield Change(verdict=verdict, job=name, variant=variant, subject=subject, detail=detail)


def _findings(
    before: Mapping[str, VariantReport], now: Mapping[str, VariantReport], variant: str, threshold: float
) -> dict[Subject, Iterable[_Finding]]:
    if variant not in now:
        return {"variant": [("note", "it is no longer built")]}
    if variant not in before:
        nearest = before[nearest_variant(variant, before)]
        return {"variant": [("note", "it is new")], "shards": _shards(nearest, now[variant])}
    pair = before[variant], now[variant]
    return {
        "gate": _gates(*pair),
        "fallback": _fallback(*pair),
        "check": _checks(*pair),
        "accuracy": _accuracy(*pair, threshold),
        "memory": _memory(*pair, threshold),
        "latency": _latency(*pair, threshold),
        "shards": _shards(*pair),
    }


def _status(old: JobReport | None, new: JobReport | None) -> Iterator[_Finding]:
    if new is None:
        yield "note", "it is no longer built"
    elif new.status == "ok":
        if old is None or old.status != "ok":
            yield ("better", "it builds again") if old else ("note", "it is new")
    elif old is not None and old.status != "ok":
        yield "note", f"it still fails: {why_failed(new)}"
    else:
        yield "worse", f"it {'now fails' if old else 'is new, and fails'}: {why_failed(new)}"


def _gates(old: VariantReport, new: VariantReport) -> Iterator[_Finding]:
    missed = {gate.gate for gate in old.gates if not gate.passed}
    for gate in new.gates:
        if gate.passed == (gate.gate in missed):
            yield "better" if gate.passed else "worse", f"it now {gate}"


def _fallback(old: VariantReport, new: VariantReport) -> Iterator[_Finding]:
    before, now = (Counter(each.op for each in variant.fallbacks) for variant in (old, new))
    if before == now:
        return
    more, fewer = now - before, before - now
    parts = [f"nodes on onnxruntime went from {old.fallback_nodes:,} to {new.fallback_nodes:,}"]
    if more:
        known = {each.node for each in old.fallbacks}
        added = (each for each in new.fallbacks if each.op in more)
        first = min(added, key=lambda each: (each.node in known, not each.is_cause))
        why = first.reason.partition("\n")[0]
        parts.append(f'more: {listed_counts(more)}, such as "{first.node}" ({why})')
    if fewer:
        parts.append(f"fewer: {listed_counts(fewer)}")
    yield _by_sign(new.fallback_nodes - old.fallback_nodes), "; ".join(parts)


def _checks(old: VariantReport, new: VariantReport) -> Iterator[_Finding]:
    if any(shard.origin == "pending" for shard in (*old.shards, *new.shards)):
        return
    before, now = (
        sum(
            shard.nodes * shard.uses
            for shard in variant.shards
            if shard.check in ("unchecked", "partly_checked")
        )
        for variant in (old, new)
    )
    if before != now:
        yield (
            _by_sign(now - before),
            f"nodes in shards that are not fully checked went from {before:,} to {now:,}",
        )


def _accuracy(old: VariantReport, new: VariantReport, threshold: float) -> Iterator[_Finding]:
    """Only a note, since the samples or the reference may have changed too."""
    before, now = (variant.accuracy.relative_error if variant.accuracy else None for variant in (old, new))
    if before is not None and now is not None and abs(now - before) > max(threshold * before, _ROUNDING):
        yield "note", f"the relative error went from {share(before)} to {share(now)}"


def _memory(old: VariantReport, new: VariantReport, threshold: float) -> Iterator[_Finding]:
    """An estimate is never compared with an allocation."""
    for field, what in (("allocated_bytes", "peak"), ("estimated_peak_bytes", "estimated peak")):
        before, now = getattr(old.memory, field), getattr(new.memory, field)
        if before is not None and now is not None:
            if before != now:
                verdict = _by_sign(now - before) if abs(now - before) > threshold * before else "note"
                yield verdict, f"the {what} of activations {_went(before, now, size)}"
            return


def _latency(old: VariantReport, new: VariantReport, threshold: float) -> Iterator[_Finding]:
    before, now = old.latency, new.latency
    if before is None or now is None:
        if timed := before or now:
            yield "note", f"only the {'new' if now else 'old'} build timed it, at {duration(timed.seconds)}"
        return
    went = f"a call {_went(before.seconds, now.seconds, duration)}"
    if unlike := _unlike(before, now):
        yield "note", f"{went}, which is not judged, because {unlike}"
        return
    noise = max(threshold * before.seconds, before.spread_seconds + now.spread_seconds)
    if abs(rise := now.seconds - before.seconds) <= noise:
        yield "same", f"{went}, within the noise of {duration(noise)}"
        return
    verdict, detail = _by_sign(rise), f"{went}, beyond the noise of {duration(noise)}"
    if before.onnxruntime_seconds and now.onnxruntime_seconds:
        detail += f"; onnxruntime {_went(before.onnxruntime_seconds, now.onnxruntime_seconds, duration)}"
        # Where the model has changed, onnxruntime's time tells of the model as well as of the machine.
        own_rise = now.seconds * before.onnxruntime_seconds / now.onnxruntime_seconds - before.seconds
        if _work(old) == _work(new) and math.copysign(1, rise) * own_rise <= noise:
            verdict, detail = "note", f"{detail} on the same graph, so the machine's speed explains it"
    yield verdict, detail


def _unlike(old: Latency, new: Latency) -> str | None:
    if old.cpu != new.cpu:
        return f"the CPU went from {old.cpu} to {new.cpu}"
    if old.threads != new.threads:
        return f"the threads went from {old.threads} to {new.threads}"
    if changed := {
        name: dims for name, dims in new.input_shapes.items() if old.input_shapes.get(name) != dims
    }:
        return f"the inputs are now {listed_shapes(changed)}"
    return None


def _work(variant: VariantReport) -> object:
    return {shard.digest: shard.uses for shard in variant.shards}, [each.op for each in variant.fallbacks]


def _shards(old: VariantReport, new: VariantReport) -> Iterator[_Finding]:
    """From the two reports alone, since a build in a fresh folder has no earlier bundle to compare with."""
    known = {shard.digest: shard.key for shard in old.shards}
    touched = [each for each in new.shards if each.origin != "cached" or known.get(each.digest) != each.key]
    ancestors = ancestor_keys(_cluster_map(old), _cluster_map(new)) if touched else {}
    groups: dict[tuple[str, str], list[float]] = {}
    for shard in touched:
        before = ancestors.get(shard.digest)
        changed = "" if before is None else key_changes(before, shard.key)
        why = (
            f"changed: {changed}"
            if changed
            else _UNCHANGED_KEY
            if before
            else "the old build had none like it"
        )
        groups.setdefault((shard.origin, why), []).append(shard.compile_seconds)
    for (origin, why), seconds in groups.items():
        what = {
            "compiled": f"compiled, in {duration(sum(seconds))}",
            "cached": "new, from the cache",
            "pending": "to compile",
        }
        yield "note", f"{counted(len(seconds), 'shard')} {what[origin]}; {why}"


def _cluster_map(variant: VariantReport) -> ClusterMap:
    members = unpack_members(variant.members)
    groups = (
        NodeGroup(
            cluster=place, shard=cluster.shard, why="", nodes=members[place] if place < len(members) else ()
        )
        for place, cluster in enumerate(variant.graph)
    )
    return ClusterMap(groups=tuple(groups), keys={shard.digest: shard.key for shard in variant.shards})


def _by_sign(rise: float) -> Verdict:
    return "worse" if rise > 0 else "better" if rise < 0 else "note"


def _went(before: float, now: float, shown: Callable[[float], str]) -> str:
    return f"went from {shown(before)} to {shown(now)}" + (f" ({now / before - 1:+.1%})" if before else "")
