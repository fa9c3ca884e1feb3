import random

import pytest

from passes.shapes import ShapeAnalysis, bind_dims
from tests.passes.shapes.oracle import check_claims, check_folding, observe, random_feeds
from tests.passes.shapes.random_graphs import RandomGraph


def check(seed):
    """Returns the number of runs that were compared."""
    rng = random.Random(seed)
    bindings = [{name: rng.choice([1, 1, 2, 3, 4, 6]) for name in "abcd"} for _ in range(6)]
    bindings[0] = {name: rng.randint(2, 6) for name in "abcd"}
    graph = RandomGraph(rng, bindings[0], opset=rng.choice([12, 18])).grow(rng.randint(2, 8))
    if not graph.lines:
        return 0
    model, runs = graph.model(), []
    analysis = ShapeAnalysis(model)
    for sizes in bindings:
        feeds = random_feeds(model, sizes)
        try:
            [observed] = observe(model, [feeds])
        except Exception:  # the graph does not fit these sizes
            continue
        # docs/internals/passes.md says what is assumed of empty tensors.
        if all(observed[name].size for name in graph.ranks):
            check_claims(model, observed, analysis)
            runs.append(feeds)
            bound = graph.model()
            bind_dims(bound, sizes)
            check_claims(bound, observed)
            check_folding(bound, [feeds])
    analysis = check_folding(model, runs)
    for observed in observe(model, runs):
        check_claims(model, observed, analysis)
    return len(runs)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)])
def test_claims_and_folding_agree_with_onnxruntime(seeds):
    assert sum(map(check, seeds)) > 2 * len(seeds)
