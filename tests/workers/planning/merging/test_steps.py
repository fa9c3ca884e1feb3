import random

import networkx
import pytest

from workers.planning.merging.steps import direct_predecessors


@pytest.mark.parametrize("seed", range(10))
def test_keeps_the_edges_that_networkx_finds_needed(seed):
    chance, after = random.Random(seed), [()] * 30
    order = chance.sample(range(30), 30)
    for place, step in enumerate(order):
        after[step] = tuple(sorted(chance.sample(order[:place], min(place, chance.randrange(5)))))
    needed = networkx.transitive_reduction(networkx.DiGraph(dict(enumerate(after))))
    assert direct_predecessors(after) == [tuple(sorted(needed[step])) for step in range(30)]
