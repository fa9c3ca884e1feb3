import pytest

from passes.analyses import ANALYSES, Allowances, Budget


def test_spending_exactly_the_rest_exhausts_for_good():
    budget = Budget(10)
    assert budget.deduct(9)
    assert not budget.deduct(1)
    assert not budget.deduct(-5)
    assert not budget.can_continue()


def test_asking_and_costs_below_one_spend_nothing():
    budget = Budget(1)
    assert budget.can_continue() and budget.deduct(0) and budget.deduct(-3)
    assert budget.spent == 0


def test_a_budget_of_zero_starts_exhausted():
    assert not Budget(0).can_continue()
    assert not Budget(0).deduct(0)


def test_spent_stops_at_the_allowance():
    budget = Budget(10)
    assert not budget.deduct(25)
    assert budget.spent == 10


def test_an_unlimited_budget_still_counts():
    budget = Budget()
    assert budget.deduct(10**30)
    assert budget.spent == 10**30


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="negative"):
        Budget(-1)


@pytest.mark.parametrize(
    ("rate", "by_pass", "expected"),
    [
        (None, {"reachability": 5}, None),
        (0, {"reachability": 5}, None),
        (-2, {"reachability": 5}, None),
        (10, {"buffer_assignment": 5}, None),
        (10, {"reachability": -1}, None),
        (10, {"reachability": 5}, 100),
        (10, {"reachability": 500}, 500),
        (2000, {"reachability": 0}, 0),
    ],
)
def test_the_allowance_is_a_floor(rate, by_pass, expected):
    assert Allowances(rate, by_pass).budget("reachability", nodes=1009).allowance == expected


@pytest.mark.parametrize("analysis", ANALYSES)
def test_the_defaults_cap(analysis):
    assert Allowances().budget(analysis, nodes=100).allowance is not None
