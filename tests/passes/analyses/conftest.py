import random

import networkx as nx
import pytest

from passes.analyses import Step


class RandomProblem:
    """Random steps, with slow and plain answers to check the analyses against."""

    def __init__(self, seed, most_steps):
        rng = random.Random(seed)
        names = ["x", "y", "weight"]
        self.steps = []
        for index in range(rng.randint(1, most_steps)):
            pool = names[-5:] if rng.random() < 0.6 else names
            writes = tuple(f"t{index}.{k}" for k in range(rng.choice([0, 1, 1, 1, 1, 2])))
            reads = tuple(rng.choices(pool, k=rng.randint(0, 3)))
            self.steps.append(Step(reads, writes, scratch=rng.choice([0, 0, 0, 24])))
            names += writes
        # A few written tensors have no size, as those computed from weights alone may.
        sized = [name for name in names if name != "weight" and rng.random() < 0.9]
        self.sizes = {name: rng.choice([0, 1, 8, 8, 20, 64]) for name in sized}
        self.outputs = rng.sample(names, 2)

        writers = {name: index for index, step in enumerate(self.steps) for name in step.writes}
        self.graph = nx.DiGraph()
        self.graph.add_nodes_from(range(len(self.steps)))
        for index, step in enumerate(self.steps):
            self.graph.add_edges_from((writers[name], index) for name in step.reads if name in writers)

    def is_valid(self, order):
        return sorted(order) == list(self.graph) and all(
            order.index(producer) < order.index(consumer) for producer, consumer in self.graph.edges
        )

    def moments(self, order):
        """For each step in turn: the names that are live, and its scratch."""
        steps = [self.steps[index] for index in order]
        for time, step in enumerate(steps):
            needed = {*self.outputs, *step.writes, *(name for later in steps[time:] for name in later.reads)}
            unwritten = {name for later in steps[time + 1 :] for name in later.writes}
            yield {name for name in needed - unwritten if self.sizes.get(name)}, step.scratch

    def peak(self, order):
        return max(sum(self.sizes[name] for name in live) + scratch for live, scratch in self.moments(order))


@pytest.fixture
def random_problem():
    return RandomProblem
