import itertools
from contextlib import contextmanager

import networkx as nx
import pytest

from passes.analyses import ANALYSES, Allowances, Step, plan_memory

UNCAPPED = Allowances(sampling_rate=None)

# Two branches that each blow up and then shrink, given breadth first.
BRANCHES = [
    Step(("x", "weight"), ("wide_a",)),
    Step(("x",), ("wide_b",)),
    Step(("wide_a",), ("a",)),
    Step(("wide_b",), ("b",)),
    Step(("a", "b"), ("y",)),
]
SIZES = {"x": 4, "wide_a": 100, "wide_b": 100, "a": 2, "b": 2, "y": 1}


def exactly(**by_pass):
    return Allowances(sampling_rate=10**9, by_pass=by_pass)


def test_one_branch_is_finished_before_the_other_starts():
    plan = plan_memory(BRANCHES, SIZES, ["y"], Allowances())
    assert plan.order == (0, 2, 1, 3, 4)
    assert (plan.peak_bytes, plan.arena_bytes) == (106, 106)
    assert plan.live_at_peak == ("wide_a", "x", "a")
    assert plan.offsets["wide_a"] == plan.offsets["wide_b"]
    assert "weight" not in plan.offsets
    assert not any(spending.capped for spending in plan.spending)


def test_with_no_budget_the_order_stays_and_nothing_is_reused():
    plan = plan_memory(BRANCHES, SIZES, ["y"], exactly(**dict.fromkeys(ANALYSES, 0)))
    assert plan.order == (0, 1, 2, 3, 4)
    assert (plan.peak_bytes, plan.arena_bytes) == (204, sum(SIZES.values()))
    assert [(s.analysis, s.allowance, s.spent, s.capped) for s in plan.spending] == [
        (name, 0, 0, True) for name in ANALYSES
    ]


@pytest.mark.parametrize("allowance", [None, 0, 1, 20, 70, 300])
def test_a_plan_is_sound_at_any_budget(random_problem, allowance):
    # Each analysis is capped alone, and then all are together.
    for seed, capped in itertools.product(range(40), [*itertools.combinations(ANALYSES, 1), ANALYSES]):
        problem = random_problem(seed, most_steps=40)
        allowances = UNCAPPED if allowance is None else exactly(**dict.fromkeys(capped, allowance))
        plan = plan_memory(problem.steps, problem.sizes, problem.outputs, allowances)
        given = tuple(problem.graph)

        assert problem.is_valid(plan.order)
        assert plan.arena_bytes >= plan.peak_bytes == problem.peak(plan.order)
        assert plan.order == given or plan.peak_bytes < problem.peak(given)
        assert plan.order == given or not plan.spending[ANALYSES.index("memory_scheduling")].capped
        at_peak = []
        for live, scratch in problem.moments(plan.order):
            spans = sorted((plan.offsets[name], plan.offsets[name] + problem.sizes[name]) for name in live)
            ends = [0, *(end for _, end in spans)]
            starts = [*(start for start, _ in spans), plan.arena_bytes]
            gaps = [start - end for end, start in zip(ends, starts, strict=True)]
            assert min(gaps) >= 0 and max(gaps) >= scratch
            if sum(problem.sizes[name] for name in live) + scratch == plan.peak_bytes:
                at_peak.append(live)
        assert set(plan.live_at_peak) == at_peak[0]


@pytest.mark.parametrize("allowances", [UNCAPPED, exactly(reachability=6), exactly(reachability=0)])
def test_no_order_beats_a_peak_that_is_called_minimal(random_problem, allowances):
    proofs = 0
    for seed in range(300):
        problem = random_problem(seed, most_steps=6)
        plan = plan_memory(problem.steps, problem.sizes, problem.outputs, allowances)
        if plan.peak_is_minimal:
            proofs += 1
            assert plan.peak_bytes == min(map(problem.peak, nx.all_topological_sorts(problem.graph)))
    assert proofs > 50


def test_reachability_proves_that_a_residual_must_stay_live():
    steps = [Step((), ("r",)), Step(("r",), ("a",)), Step(("a",), ("b",)), Step(("b", "r"), ("y",))]
    sizes = {"r": 5, "a": 50, "b": 50, "y": 5}
    assert plan_memory(steps, sizes, ["y"], UNCAPPED).peak_is_minimal
    assert not plan_memory(steps, sizes, ["y"], exactly(reachability=0)).peak_is_minimal


def test_names_do_not_change_the_plan(random_problem):
    def rename(names):
        return tuple(name[::-1] for name in names)

    for seed in range(30):
        problem = random_problem(seed, most_steps=30)
        steps = [Step(rename(step.reads), rename(step.writes), step.scratch) for step in problem.steps]
        sizes = {name[::-1]: size for name, size in reversed(problem.sizes.items())}
        plan = plan_memory(problem.steps, problem.sizes, problem.outputs, UNCAPPED)
        renamed = plan_memory(steps, sizes, rename(problem.outputs), UNCAPPED)
        assert (renamed.order, renamed.peak_bytes) == (plan.order, plan.peak_bytes)


def test_deep_graphs_need_no_recursion():
    depth = 3000
    steps = [Step((), ("early",)), *(Step((f"t{i}",), (f"t{i + 1}",)) for i in range(depth))]
    steps.append(Step((f"t{depth}", "early"), ("y",)))
    plan = plan_memory(steps, {"early": 10, "t7": 100}, ["y"], Allowances())
    assert plan.peak_bytes == 100


def test_no_steps():
    assert plan_memory([], {}, [], Allowances()).arena_bytes == 0
    plan = plan_memory([], {"x": 8}, ["x"], Allowances())
    assert (plan.order, plan.peak_bytes, plan.arena_bytes, plan.live_at_peak) == ((), 8, 8, ("x",))


def test_omitted_operands_are_no_tensors():
    steps = [Step(("", "x"), ("a", "")), Step(("a",), ("", "y"))]
    assert plan_memory(steps, {"x": 1, "a": 2, "y": 4}, ["y"], Allowances()).peak_bytes == 6


def test_each_analysis_is_timed_once():
    timed_names = []

    @contextmanager
    def timed(name):
        yield
        timed_names.append(name)

    plan_memory(BRANCHES, SIZES, ["y"], Allowances(), timed)
    assert tuple(timed_names) == ANALYSES


@pytest.mark.parametrize(
    ("steps", "sizes", "message"),
    [
        ([Step(("a",), ()), Step((), ("a",))], {}, "step 0 reads 'a' before step 1 writes it"),
        ([Step(("a",), ("a",))], {}, "step 0 reads 'a' before step 0 writes it"),
        ([Step((), ("a",)), Step((), ("a",))], {}, "steps 0 and 1 both write 'a'"),
        ([Step((), ("a",))], {"a": -1}, "'a' has a negative size"),
        ([Step((), (), scratch=-1)], {}, "step 0 has a negative scratch"),
    ],
)
def test_bad_steps_are_refused(steps, sizes, message):
    with pytest.raises(ValueError, match=message):
        plan_memory(steps, sizes, [], Allowances())
