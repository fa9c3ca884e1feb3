"""Says why a node is where it is, and why a shard was compiled again."""

import fnmatch
import json
from collections import Counter
from functools import cached_property
from pathlib import Path

from farm.bundle.format import CLUSTERS, describe_variant, file_in, read_index
from farm.errors import UsageError, did_you_mean
from farm.report import ClusterMap, ClusterMaps, Report

_MEANINGS = {
    "boundary": "the types or shapes at its boundary",
    "graph": "its nodes, attributes or code-deciding constants",
    "opsets": "the opsets",
    "target": "the target",
    "flags": "the flags",
    "allowances": "the analyses' allowances",
    "compiler": "the compiler",
    "lowering": "the version of compile-farm's lowering",
}


def read_cluster_maps(bundle: Path) -> tuple[ClusterMap, ...]:
    try:
        return ClusterMaps.model_validate_json(file_in(bundle, CLUSTERS).read_bytes()).variants
    except (ValueError, OSError):
        raise UsageError(f"{bundle / CLUSTERS} is damaged; build the bundle again") from None


class MissExplainer:
    """Compares a shard's key with that of the shard that held the same nodes in the bundle's last build."""

    def __init__(self, earlier_bundle: Path | None) -> None:
        self._bundle = earlier_bundle

    @cached_property
    def _earlier(self) -> tuple[ClusterMap, ...]:
        try:
            return read_cluster_maps(self._bundle) if self._bundle else ()
        except UsageError:
            return ()

    def why(self, variant: str, clusters: ClusterMap, shard: str) -> str:
        if not self._earlier:
            return "it was not in the cache, and there is no earlier bundle to compare with"
        words = set(variant.split())
        earlier = max(self._earlier, key=lambda each: len(words & set(each.variant.split())))
        before = earlier.keys.get(shard) or earlier.keys.get(_holder(earlier, clusters, shard))
        if before is None:
            return "it was not in the cache, and the last build had no shard like it"
        now = clusters.keys[shard]
        changed = [name for name in _MEANINGS if before.get(name) != now.get(name)]
        if "graph" in changed and ("boundary" in changed or "opsets" in changed):
            changed.remove("graph")  # Its digest covers those too.
        if not changed:
            return "its key is unchanged, but the cache did not have it: another cache, or a pruned or damaged entry"
        return "changed since the last build: " + "; ".join(_change(name, before, now) for name in changed)


def _holder(earlier: ClusterMap, clusters: ClusterMap, shard: str) -> str:
    """The earlier shard with the most of this one's nodes or, if they were renamed, the one in its place."""
    groups = [group for group in clusters.groups if group.shard == shard]
    nodes = {node for group in groups for node in group.nodes}
    shared = Counter(
        group.shard for group in earlier.groups for node in group.nodes if group.shard and node in nodes
    )
    in_place = (group.shard for group in earlier.groups if group.cluster == groups[0].cluster and group.shard)
    return next(iter(dict(shared.most_common(1))), None) or next(in_place, "")


def _change(name: str, before: dict[str, str], now: dict[str, str]) -> str:
    if name in ("graph", "boundary"):
        return f"{name} ({_MEANINGS[name]})"
    old, new = before.get(name, ""), now.get(name, "")
    if name in ("flags", "target") and old:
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
        names = {name for clusters in maps for group in clusters.groups for name, _ in group.nodes}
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
        f"{describe_variant(variant.target, variant.dims)}:"
        f" shard {shard.digest[:12]} ({shard.nodes} nodes, used {shard.uses}x) "
        + (
            f"was compiled: {shard.recompiled_because}"
            if shard.origin == "compiled"
            else "came from the cache"
        )
        for variant in jobs[0].variants
        for shard in variant.shards
    ]
