"""Which earlier shard `farm explain` compares with, and what it says changed."""

import pytest

from farm.reporting.explain import MissExplainer
from farm.reporting.report import ClusterMap, ClusterMaps, NodeGroup
from farm_runtime.bundle.format import CLUSTERS

KEY = {"boundary": "b", "compiler": "3.14.0", "flags": '["--a"]', "opsets": '{"": 17}'}


def clusters(variant="host n=1", **shards):
    """Each shard is its nodes' one-letter names, and what its key has in place of KEY's."""
    groups = [
        NodeGroup(cluster=place, shard=shard, why="", nodes=tuple((name, "Add") for name in names))
        for place, (shard, (names, _)) in enumerate(shards.items())
    ]
    keys = {shard: {**KEY, "graph": shard, **own} for shard, (_, own) in shards.items()}
    return ClusterMap(variant=variant, groups=tuple(groups), keys=keys)


@pytest.mark.parametrize(
    ("now", "said"),
    [
        (clusters(new=("abc", {})), "build: graph (its nodes, attributes or code-deciding constants)"),
        (clusters(new=("abc", {"boundary": "c"})), "build: boundary (the types or shapes at its boundary)"),
        (clusters(new=("abc", {"opsets": '{"": 18}'})), 'build: opsets ({"": 17} became {"": 18})'),
        (clusters(first=("abc", {"compiler": "3.14.1"})), "build: compiler (3.14.0 became 3.14.1)"),
        (clusters(first=("abc", {"later": "1"})), "build: later (nothing became 1)"),
        (clusters(first=("abc", {})), "its key is unchanged"),
        (clusters(new=("cde", {})), "flags (--b became --a)"),
        (clusters(one=("w", {}), renamed=("xyz", {})), "flags (--b became --a)"),
        (clusters(one=("x", {}), two=("y", {}), added=("z", {})), "had no shard like it"),
        (clusters("vulkan n=1", first=("abc", {})), "build: compiler (old became 3.14.0)"),
    ],
)
def test_reasons(tmp_path, now, said):
    earlier = (
        clusters(first=("abc", {}), second=("def", {"flags": '["--b"]'})),
        clusters("vulkan n=1", first=("abc", {"compiler": "old"})),
    )
    (tmp_path / CLUSTERS).write_text(ClusterMaps(variants=earlier).model_dump_json())
    assert said in MissExplainer(tmp_path).why(now.variant, now, now.groups[-1].shard)
