import networkx as nx
import pytest

from passes.analyses import Budget
from passes.analyses.reachability import Reachability
from passes.analyses.steps import StepGraph


@pytest.mark.parametrize("allowance", [None, 0, 1, 30, 150])
def test_exact_within_the_budget_and_cautious_beyond_it(random_problem, allowance):
    for seed in range(25):
        problem = random_problem(seed, most_steps=90)
        budget = Budget(allowance)
        reachability = Reachability(StepGraph(problem.steps, problem.sizes, problem.outputs), budget)
        for step in problem.graph:
            ancestors = nx.ancestors(problem.graph, step)
            known = {other for other in problem.graph if reachability.is_known_to_reach(other, step)}
            assert known <= ancestors
            assert reachability.ancestors_at_most(step) >= len(ancestors)
            if budget.can_continue():
                assert known == ancestors
                assert reachability.ancestors_at_most(step) == len(ancestors)
