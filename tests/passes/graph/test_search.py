import random

import networkx
import pytest

from passes.graph.search import sources_first


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_that_of_a_depth_first_search(seed):
    rng = random.Random(seed)
    sources = {node: rng.sample(range(30), rng.randrange(4)) for node in range(30)}
    graph, cycles = networkx.DiGraph(sources), []
    order = list(sources_first([0], sources.__getitem__, cycles.append))
    assert order == list(networkx.dfs_postorder_nodes(graph, 0))
    assert bool(cycles) != networkx.is_directed_acyclic_graph(graph.subgraph(order))
    assert all(cycle[0] == cycle[-1] and networkx.is_path(graph, cycle[::-1]) for cycle in cycles)


def test_a_deep_graph_needs_no_recursion():
    assert list(sources_first([50_000], lambda node: range(max(node - 1, 0), node))) == list(range(50_001))
