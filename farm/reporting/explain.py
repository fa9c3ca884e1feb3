"""Says why a node is where it is, and why a shard was compiled again."""

import fnmatch
import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from farm.reporting.report import ClusterMap, ClusterMaps, Report
from farm_runtime.bundle.format import CLUSTERS, file_in, read_index
from farm_runtime.errors import UsageError, did_you_mean

_DIGESTS = {
    "boundary": "the types or shapes at its boundary",
    "graph": "its nodes, attributes or code-deciding constants",
}
"""What the ingredients stand for whose values tell a reader nothing."""


def read_cluster_maps(bundle: Path) -> tuple[ClusterMap, ...]:
    try:
        return ClusterMaps.model_validate_json(file_in(bundle, CLUSTERS).read_bytes()).variants
    except (ValueError, OSError):
        raise UsageError(f"{bundle / CLUSTERS} is damaged; build the bundle again") from None


class MissExplainer:
    """Compares a shard's key with that of the shard that held the same nodes in the bundle's last build."""

    def __init__(self, earlier_bundle: Path | None) -> None:
        self._bundle = earlier_bundle
        self._ancestors: dict[str, dict[str, dict[str, str] | None]] = {}

    @cached_property
    def _earlier(self) -> tuple[ClusterMap, ...]:
        try:
            # A reader pauses for a bundle that is not there, in case a build is swapping it in.
            return read_cluster_maps(self._bundle) if self._bundle and self._bundle.exists() else ()
        except UsageError:
            return ()

    def why(self, variant: str, clusters: ClusterMap, shard: str) -> str:
        if not self._earlier:
            return "it was not in the cache, and there is no earlier bundle to compare with"
        if variant not in self._ancestors:
            earlier = {each.variant: each for each in self._earlier}
            nearest = earlier[nearest_variant(variant, earlier)]
            self._ancestors[variant] = ancestor_keys(nearest, clusters)
        before, now = self._ancestors[variant].get(shard), clusters.keys[shard]
        if before is None:
            return "it was not in the cache, and the last build had no shard like it"
        if not (changed := key_changes(before, now)):
            return (
                "its key is unchanged: this cache never had it or has lost it,"
                " or `tuning` or `dump_pass_ir` asked for a compile"
            )
        return f"changed since the last build: {changed}"


def nearest_variant(variant: str, others: Iterable[str]) -> str:
    """The one that shares most of its target, dims and pins."""
    words = set(variant.split())
    return max(others, key=lambda other: (other == variant, len(words & set(other.split()))))


def ancestor_keys(earlier: ClusterMap, clusters: ClusterMap) -> dict[str, dict[str, str] | None]:
    """For each shard, the earlier key of itself, of the shard with most of its nodes, or of the one in its place."""
    holders = {node: group.shard for group in earlier.groups for node in group.nodes}
    by_place = {group.cluster: group.shard for group in earlier.groups}
    votes: dict[str, Counter[str | None]] = {}
    for group in clusters.groups:
        if group.shard:
            own = votes.setdefault(group.shard, Counter({by_place.get(group.cluster): 0}))
            own.update(holders[node] for node in group.nodes if node in holders)
    return {
        shard: earlier.keys.get(shard) or earlier.keys.get(own.most_common(1)[0][0] or "")
        for shard, own in votes.items()
    }


def key_changes(before: dict[str, str], now: dict[str, str]) -> str:
    """Empty if there are none."""
    changed = [name for name in sorted({*before, *now}) if before.get(name) != now.get(name)]
    if "graph" in changed and ("boundary" in changed or "opsets" in changed):
        changed.remove("graph")  # Its digest covers those too.
    return "; ".join(_change(name, before, now) for name in changed)


def _change(name: str, before: dict[str, str], now: dict[str, str]) -> str:
    if name in _DIGESTS:
        return f"{name} ({_DIGESTS[name]})"
    old, new = before.get(name, "nothing"), now.get(name, "nothing")
    if name in ("flags", "target") and name in before and name in now:
        was, is_now = json.loads(old), json.loads(new)
        old = " ".join(flag[:80] for flag in was if flag not in is_now) or "nothing"
        new = " ".join(flag[:80] for flag in is_now if flag not in was) or "nothing"
    return f"{name} ({old} became {new})"


def explain_nodes(bundle: Path, pattern: str) -> list[str]:
    """One line for each node whose name or op matches, in each variant."""
    read_index(bundle)
    maps = read_cluster_maps(bundle)
    lines = [
        f'{clusters.variant}: "{name}" ({op}) is '
        + (f"in cluster {group.cluster}, shard {group.shard[:12]}" if group.shard else "outside compilation")
        + f": {group.why}"
        for clusters in maps
        for group in clusters.groups
        for name, op in group.nodes
        if pattern in (name, op) or fnmatch.fnmatchcase(name, pattern)
    ]
    if not lines:
        names = {
            word for clusters in maps for group in clusters.groups for node in group.nodes for word in node
        }
        raise UsageError(
            f'no node "{pattern}" is left to compute: it was folded away, or is misspelt{did_you_mean(pattern, names)}'
        )
    return lines


def explain_misses(bundle: Path) -> list[str]:
    """One line for each shard of the job, from the report beside its bundle."""
    name, path = read_index(bundle).name, bundle.resolve().parent / "report.json"
    try:
        jobs = [job for job in Report.model_validate_json(path.read_bytes()).jobs if job.name == name]
    except (ValueError, OSError):
        jobs = []
    if not jobs:
        raise UsageError(f'{path} does not tell of a build of "{name}"; name a node to explain instead')
    return [
        f"{variant}:"
        f" shard {shard.digest[:12]} ({shard.nodes:,} node{'s' * (shard.nodes != 1)}, used {shard.uses:,}x) "
        + (
            f"was compiled: {shard.recompiled_because}"
            if shard.origin == "compiled"
            else "came from the cache"
        )
        for variant in jobs[0].variants
        for shard in variant.shards
    ]
