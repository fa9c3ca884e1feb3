"""Tuning, with a worker whose kernels take the times that a test gives them."""

import asyncio

import pytest

from farm.compiling.tuning import Tuning
from farm.targets import resolve_target
from passes.shards import encapsulate
from tests.farm.compiling.scripted import Scripted, analysed
from tests.harness.fake_worker import fails, ops, recipe_of
from workers.messages.requests import Recipe
from workers.messages.results import Result

UNTUNED = Recipe(name="kernels", flags=(), kernels=True)
# Here an op stands for a kernel. None is its untuned choice.
SECONDS = {
    "Abs": {None: 10, "wide": 12, "tall": 7, "deep": 8},
    "Neg": {None: 10, "wide": 5, "tall": 9},
    "Exp": {None: 10, "wide": 9.9},
}


def timed(request, whole=lambda recipe, seconds: seconds):
    recipes = list(map(recipe_of, request.rivals))
    kernels = [
        {op: SECONDS[op][each.choices.get(op)] for op in ops(request) if op in SECONDS} for each in recipes
    ]
    if request.by_kernel:
        return Result(kernel_seconds=kernels)
    return Result(
        latencies=[whole(each, 1 + sum(own.values())) for each, own in zip(recipes, kernels, strict=True)]
    )


def honest(request):
    return timed(request) if request.rivals else None


class Tuner(Scripted):
    def tune(self, *chains, script=honest, target="host"):
        """Tunes one shard for each chain of ops, all at once, and gives the winners' recipes."""
        resolved = resolve_target(target)

        async def one(tasks, chain):
            body = " ".join(f"v{n + 1} = {op}({'v0, ' * (op == 'MatMul')}v{n})" for n, op in enumerate(chain))
            model, shapes = analysed(f"g (float[2,2] v0) => (float[2,2] v{len(chain)}) {{ {body} }}")
            (use,) = encapsulate(model, shapes, [list(model.graph)])
            untuned = await tasks.compile(use.shard, resolved, UNTUNED, check=True)
            self.tuning = tuning = Tuning(tasks, use.shard, set(chain), resolved, untuned)
            winner, self.candidates = await tuning.best()
            assert winner.has_passed
            return winner.recipe

        def tunable(request):
            return {op: tuple(filter(None, SECONDS[op])) for op in ops(request) if op in SECONDS}

        return self.run(
            lambda tasks: asyncio.gather(*(one(tasks, each) for each in chains)), script, tunable=tunable
        )

    def searched(self):
        """The kernels whose choices were timed, once for each search."""
        searches = [request for request in self.requests if request.by_kernel]
        return sorted(
            op for each in searches for op in {op for code in each.rivals for op in recipe_of(code).choices}
        )


@pytest.fixture
def tuner(tmp_path):
    return Tuner(tmp_path)


def test_each_kernel_gets_its_own_best_choice_if_that_is_clearly_better(tuner):
    (winner,) = tuner.tune(["Abs", "Neg", "Exp"])
    assert winner.choices == {"Abs": "tall", "Neg": "wide"}
    assert [each.latency for each in tuner.candidates if each.recipe in ("kernels", winner.name)] == [31, 23]
    # The untuned code, a round for each choice of the kernel that has most, and the winners together.
    assert sum(not request.rivals for request in tuner.requests) == len(tuner.tuning.listed()) + 1 == 5


def test_the_same_shard_is_never_tuned_again(tuner):
    first, candidates = tuner.tune(["Abs", "Neg"]), tuner.candidates
    assert (tuner.tune(["Abs", "Neg"]), tuner.candidates, tuner.requests) == (first, candidates, [])


def test_another_shard_gains_from_the_kernels_that_are_known(tuner):
    tuner.tune(["Abs", "Exp"])
    (winner,) = tuner.tune(["Neg", "Sin", "Abs", "Exp"])
    assert (winner.choices, tuner.searched()) == ({"Abs": "tall", "Neg": "wide"}, ["Neg"])


def test_but_not_on_another_cpu(tuner):
    tuner.tune(["Abs"], target="x86-64-v3")
    tuner.tune(["Abs"], target="x86-64-v4")
    assert tuner.searched() == ["Abs"]


def test_shards_that_are_tuned_at_once_search_a_shared_kernel_once(tuner):
    winners = tuner.tune(["Abs", "Neg"], ["Neg", "Abs"], ["Neg", "Exp"])
    assert tuner.searched() == ["Abs", "Exp", "Neg"]
    assert [winner.choices["Neg"] for winner in winners] == ["wide"] * 3


def test_a_choice_that_fails_the_check_never_wins(tuner):
    (winner,) = tuner.tune(
        ["Abs"], script=lambda r: fails("mismatch") if "tall" in r.recipe.choices.values() else honest(r)
    )
    assert winner.choices == {"Abs": "deep"} and tuner.tuning.is_repeatable


def test_winners_that_are_wrong_in_another_shard_are_not_used_there(tuner):
    tuner.tune(["Abs"])
    (winner,) = tuner.tune(
        ["Abs", "Sin"], script=lambda r: fails("mismatch") if r.recipe.choices else honest(r)
    )
    assert winner == UNTUNED


def test_winners_that_slow_the_whole_shard_are_not_used(tuner):
    def script(request):
        return (
            timed(request, lambda recipe, seconds: seconds + 20 * bool(recipe.choices))
            if request.rivals
            else None
        )

    assert tuner.tune(["Abs", "Neg"], script=script) == [UNTUNED]


@pytest.mark.parametrize(
    "trouble",
    [
        lambda r: "tall" in r.recipe.choices.values() and fails("timed_out"),
        lambda r: r.rivals and r.failed(fails("internal")),
    ],
    ids=["a compile", "the timing"],
)
def test_a_search_that_was_cut_short_is_not_cached(tuner, trouble):
    tuner.tune(["Abs"], script=lambda request: trouble(request) or honest(request))
    assert tuner.warnings and not tuner.tuning.is_repeatable
    assert tuner.tune(["Abs"])[0].choices == {"Abs": "tall"}


def test_products_that_no_kernel_fits_try_other_flags_and_other_shards_nothing(tuner):
    def script(request):
        return (
            timed(request, lambda recipe, seconds: seconds / (1 + (recipe.name == "large-tiles")))
            if request.rivals
            else None
        )

    assert tuner.tune(["MatMul"], script=script)[0].name == "large-tiles"
    assert (tuner.tune(["Sin"]), len(tuner.requests)) == ([UNTUNED], 1)
