import os
import random
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest

from passes.clustering import contraction
from passes.clustering.contraction import Contraction
from passes.graph.edges import operands
from tests.passes.clustering.cutting import (
    UNCOMPILABLE,
    assert_same_answers,
    mark,
    name_of,
    random_feeds,
    random_model,
    scrambled,
    uses_of,
)


def random_options(seed):
    rng = random.Random(seed)
    return {
        "min_cluster_size": rng.choice([1, 2, 4]),
        "max_cluster_size": rng.choice([3, 8, 500]),
        "scopes": rng.choice([{}, {"adds": ("Add",), "subs": ("Sub",)}]),
    }


def random_dag(rng, count):
    return [(a, b) for b in range(count) for a in range(b) if rng.random() < 3 / count]


@pytest.mark.parametrize("seed", range(40))
def test_contraction_refuses_exactly_the_merges_that_networkx_finds_cyclic(seed):
    rng = random.Random(seed)
    edges = random_dag(rng, 30)
    ours, oracle = Contraction(30, edges), nx.DiGraph(edges)
    for edge in rng.choices(edges, k=60):
        source, target = map(ours.find, edge)
        if source == target:
            continue
        is_safe = nx.is_directed_acyclic_graph(nx.contracted_nodes(oracle, source, target, self_loops=False))
        kept = ours.contract(source, target)
        assert (kept is not None) == is_safe
        if kept is not None:
            oracle = nx.contracted_nodes(oracle, kept, source + target - kept, self_loops=False)
        place = {vertex: i for i, vertex in enumerate(ours.in_order())}
        assert all(place[a] < place[b] for a, b in oracle.edges)


def assert_valid(model, clusters, options):
    home = {node: i for i, cluster in enumerate(clusters) for node in cluster.nodes}
    assert sum(len(cluster.nodes) for cluster in clusters) == len(home) == len(model.graph)
    edges = {(home[v.producer()], home[node]) for node in home for v in operands(node) if v.producer()}
    assert nx.is_directed_acyclic_graph(nx.DiGraph((a, b) for a, b in edges if a != b))
    assert all(a <= b for a, b in edges)
    for cluster in clusters:
        ops = [node.op_type for node in cluster.nodes if node.op_type != "Identity"]
        assert len(cluster.nodes) == 1 if cluster.reason else UNCOMPILABLE not in ops
        assert len(ops) <= options["max_cluster_size"]
        assert not (options["scopes"] and {"Add", "Sub"} <= set(ops))


@pytest.mark.parametrize("seed", range(60))
def test_clusters_cover_the_graph_within_their_limits_and_form_no_cycle(seed):
    model, options = random_model(seed, 80), random_options(seed)
    assert_valid(model, mark(model, **options), options)


@pytest.mark.parametrize("seed", range(10))
def test_a_search_that_runs_out_of_steps_is_still_safe(seed, monkeypatch):
    monkeypatch.setattr(contraction, "_STEPS_AT_FIRST", 0)
    monkeypatch.setattr(contraction, "_STEPS_PER_ATTEMPT", 1)
    model, options = random_model(seed, 80), random_options(seed)
    assert_valid(model, mark(model, **options), options)


@pytest.mark.parametrize("seed", range(25))
def test_the_cut_graph_computes_what_the_whole_does(seed):
    model = random_model(seed)
    assert_same_answers(model, uses_of(model, mark(model, **random_options(seed))), random_feeds(seed))


@pytest.mark.parametrize("seed", range(40))
def test_names_and_node_order_change_no_cluster_and_no_digest(seed):
    model, options = random_model(seed), random_options(seed)
    copy = scrambled(model, seed)
    ours, theirs = uses_of(model, mark(model, **options)), uses_of(copy, mark(copy, **options))
    assert [[name_of(node) for node in use.nodes] for use in ours] == [
        [node.metadata_props["was"] for node in use.nodes] for use in theirs
    ]
    assert [use.shard for use in ours] == [use.shard for use in theirs]
    assert not any(b"secret" in use.shard.graph for use in theirs)


def test_the_hash_seed_changes_no_digest():
    script = (
        "from tests.passes.clustering.cutting import *\n"
        "from tests.passes.clustering.stacks import transformer\n"
        "for model in [transformer(3, cache=True), *map(random_model, range(8))]:\n"
        "    print(*(use.shard.digest for use in uses_of(model, mark(model))))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    }
    assert [len(text.splitlines()) for text in printed] == [9]
