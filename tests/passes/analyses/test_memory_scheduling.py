from passes.analyses import Budget, Step
from passes.analyses.memory_scheduling import depth_first_order, list_order, post_order, schedule
from passes.analyses.reachability import Reachability
from passes.analyses.steps import StepGraph


def test_each_heuristic_is_valid_and_the_best_is_chosen(random_problem):
    sole_winners = set()
    for seed in range(200):
        problem = random_problem(seed, most_steps=25)
        flow = StepGraph(problem.steps, problem.sizes, problem.outputs)
        reachability = Reachability(flow, Budget())
        orders = {
            "given": list(range(len(flow))),
            "list": list_order(flow),
            "depth-first": depth_first_order(flow, reachability),
            "post-order": post_order(flow),
        }
        assert all(map(problem.is_valid, orders.values()))
        peaks = {name: problem.peak(order) for name, order in orders.items()}
        winners = [name for name, peak in peaks.items() if peak == min(peaks.values())]
        assert list(schedule(flow, reachability, Budget()).order) == orders[winners[0]]
        if len(winners) == 1:
            sole_winners.update(winners)
    assert sole_winners == {"given", "list", "depth-first", "post-order"}


def test_depth_first_starts_with_the_operand_that_has_most_ancestors():
    steps = [
        Step((), ("a",)),
        Step(("a",), ("deep",)),
        Step((), ("shallow",)),
        Step(("shallow", "deep"), ("y",)),
    ]
    flow = StepGraph(steps, {}, ["y"])
    assert post_order(flow) == [2, 0, 1, 3]
    assert depth_first_order(flow, Reachability(flow, Budget())) == [0, 1, 2, 3]


def test_list_order_prefers_a_step_once_it_becomes_the_last_reader():
    steps = [Step(("big",), ("a",)), Step((), ("b",)), Step(("big",), ("c",))]
    flow = StepGraph(steps, {"big": 100, "a": 1, "b": 2, "c": 3}, ["a", "b", "c"])
    assert list_order(flow) == [0, 2, 1]
