"""The ladder of recipes, with a worker whose answers are scripted."""

import pytest

from farm.compiling.ladder import Ladder
from farm.dispatch import abilities
from farm.targets import baseline_target, resolve_target
from farm_runtime.engines.machine import why_not_runnable
from passes.shards import encapsulate
from tests.farm.compiling.scripted import Scripted, analysed
from tests.harness.building import OTHER_CPU
from tests.harness.fake_worker import fails
from workers import backend
from workers.messages.results import Result, SetupError, UnseenPath, Verdict

RUNGS = ["data-tiling", "default", "cautious"]
VERDICTS = ["refused", "crashed", "mismatch", "run_failed"]
NO_VERDICTS = ["timed_out", "out_of_memory", "interrupted", "internal"]
CANNOT_RUN = Verdict(unchecked="the worker cannot run it", cannot_run=True)


class Climber(Scripted):
    def settle(self, script=lambda request: None, target="host", *, can_expand=False, **options):
        model, shapes = analysed("g (float[2] x) => (float[2] y) { y = Relu(x) }")
        (use,) = encapsulate(model, shapes, [list(model.graph)])

        def work(tasks):
            ladder = Ladder(tasks.context, tasks, use.shard, {"Relu"}, lambda: can_expand)
            return ladder.settle(resolve_target(target))

        return self.run(work, script, **options)

    def asked(self, target="host"):
        return [request.recipe.name for request in self.requests if request.target.name == target]


@pytest.fixture
def gpus(monkeypatch):
    """The drivers that this machine seems to have."""
    drivers = set()

    def obstacle(target):
        return (
            why_not_runnable(target) if target.is_cpu else None if target.driver in drivers else "it has none"
        )

    monkeypatch.setattr(abilities, "why_not_runnable_here", obstacle)
    return drivers


@pytest.fixture
def ladder(tmp_path, gpus):
    return Climber(tmp_path)


def on(rungs, answer, target=None):
    """A script that gives this answer on these rungs, and passes the rest."""
    return lambda r: answer if r.recipe.name in rungs and target in (None, r.target.name) else None


def attempts(outcome):
    return [(attempt.recipe, attempt.kind) for attempt in outcome.attempts]


def with_kernels(monkeypatch, *targets):
    """These targets get a top rung that differs from the next only in its lowering."""
    usual = backend.ladder

    def rungs(target, *arguments, **options):
        rest = [rung for rung in usual(target, *arguments, **options) if not rung.kernels]
        top = rest[0].model_copy(update={"name": "kernels", "kernels": True})
        return [top, *rest] if target.name in targets else rest

    monkeypatch.setattr(backend, "ladder", rungs)


@pytest.mark.parametrize(
    ("rung", "in_lowering", "expected"),
    [("none", False, False), ("kernels", True, False), ("kernels", False, True)],
)
def test_code_is_second_best_only_if_faster_code_was_possible(
    ladder, monkeypatch, rung, in_lowering, expected
):
    with_kernels(monkeypatch, "host")
    assert ladder.settle(on([rung], fails("refused", in_lowering=in_lowering))).is_second_best == expected


def test_the_first_rung_that_passes_is_used_and_never_asked_for_again(ladder):
    first = ladder.settle()
    assert (ladder.asked(), first.attempts, first.is_repeatable) == (RUNGS[:1], (), True)
    assert ladder.settle() == first and not ladder.requests


@pytest.mark.parametrize("kind", VERDICTS)
def test_the_compilers_verdict_is_cached_and_needs_no_warning(ladder, kind):
    first = ladder.settle(on(RUNGS[:1], fails(kind)))
    assert (first.tried.recipe.name, attempts(first)) == ("default", [("data-tiling", kind)])
    assert first.is_repeatable and not ladder.warnings
    assert ladder.settle() == first and not ladder.requests


@pytest.mark.parametrize("step", ["compile", "check"])
@pytest.mark.parametrize("kind", NO_VERDICTS)
def test_any_other_failure_gives_one_warning_and_is_not_cached(ladder, kind, step):
    answer = fails(kind) if step == "compile" else Verdict(failure=fails(kind))
    first = ladder.settle(on(RUNGS, answer))
    assert first.tried.failure.kind == kind and not first.is_repeatable
    (warning,) = ladder.warnings
    assert f"scripted {kind}" in warning

    assert ladder.settle().tried.has_passed
    (request,) = ladder.requests
    assert (request.code is not None) == (step == "check")


@pytest.mark.parametrize("target", ["host", OTHER_CPU])
@pytest.mark.parametrize("kind", ["timed_out", "out_of_memory", "internal"])
def test_trouble_in_the_check_gets_no_other_flags(ladder, monkeypatch, kind, target):
    with_kernels(monkeypatch, "host", OTHER_CPU)
    outcome = ladder.settle(lambda _: Verdict(failure=fails(kind)), target, can_expand=True)
    assert (outcome.tried.failure.kind, ladder.asked()) == (kind, ["kernels"])


@pytest.mark.parametrize(("limit", "rungs"), [(None, RUNGS[:1] * 2), ("1GiB", RUNGS[:2])])
def test_a_task_that_outgrows_its_share_runs_again_unless_the_limit_is_the_users(ladder, limit, rungs):
    answers = iter([fails("out_of_memory"), None])
    outcome = ladder.settle(lambda _: next(answers), slots=2, shard_memory_limit=limit)
    assert outcome.tried.has_passed and ladder.asked() == rungs


def test_a_rung_reached_through_a_time_out_is_not_for_later_builds(ladder):
    outcome = ladder.settle(on(RUNGS[:1], fails("timed_out")))
    assert outcome.tried.has_passed and not outcome.is_repeatable and ladder.warnings


def test_an_interrupted_task_is_run_once_more(ladder):
    answers = iter([fails("interrupted"), None])
    outcome = ladder.settle(lambda _: next(answers))
    assert (ladder.asked(), outcome.attempts, outcome.is_repeatable) == (RUNGS[:1] * 2, (), True)


def test_a_bad_set_up_is_an_error_and_is_not_cached(ladder):
    with pytest.raises(SetupError, match="no such flag"):
        ladder.settle(lambda _: Result(bad_setup="no such flag"))
    assert ladder.asked() == RUNGS[:1]
    assert ladder.settle().tried.has_passed


@pytest.mark.parametrize(("retries", "rungs"), [(0, 1), (1, 2), (9, 3)])
def test_max_retries_limits_the_descent(ladder, retries, rungs):
    assert ladder.settle(on(RUNGS, fails("crashed")), max_retries=retries).tried.failure
    assert ladder.asked() == RUNGS[:rungs]


def test_a_failure_in_the_lowering_skips_the_other_flags_but_not_expansion(ladder):
    outcome = ladder.settle(on(RUNGS, fails("refused", in_lowering=True)), can_expand=True)
    assert ladder.asked() == ["data-tiling", "data-tiling, expanded"]
    assert outcome.tried.has_passed and attempts(outcome) == [("data-tiling", "refused")]


def test_an_unseen_path_is_cached_and_unchecked_is_not(ladder):
    assert not ladder.settle(lambda _: Verdict(unchecked="no input fits")).is_repeatable
    unseen = Verdict(unseen=(UnseenPath(node=0, what="the else branch of If"),))
    assert ladder.settle(lambda _: unseen).is_repeatable and ladder.requests
    assert ladder.settle(target=OTHER_CPU).tried.failure and not ladder.asked()


@pytest.mark.parametrize("target", ["host", OTHER_CPU])
@pytest.mark.parametrize(
    "verdict",
    [
        Verdict(unchecked="no input fits", refused_at=0),
        Verdict(unseen=(UnseenPath(node=0, what="a branch"),)),
    ],
)
def test_code_that_was_not_wholly_compared_fails_at_once(ladder, verdict, target):
    failure = ladder.settle(lambda _: verdict, target, can_expand=True).tried.failure
    assert (failure.kind, failure.culprit, ladder.asked()) == ("unchecked", 0, RUNGS[:1])


def test_code_that_no_worker_can_run_fails(ladder):
    assert ladder.settle(lambda _: CANNOT_RUN).tried.failure.kind == "unchecked"


def test_a_plan_asks_no_worker_and_knows_what_failed_before(ladder):
    ladder.settle(on(RUNGS[:1], fails("mismatch")), max_retries=0)
    planned = ladder.settle(target=OTHER_CPU, compiling=False)
    assert (planned.tried.recipe.name, planned.tried.code, ladder.requests) == ("default", None, [])


@pytest.mark.parametrize("kind", ["mismatch", "crashed", "timed_out"])
@pytest.mark.parametrize(
    ("target", "bad", "good"),
    [
        (OTHER_CPU, RUNGS[:1], "default"),
        (OTHER_CPU, RUNGS[:2], "cautious"),
        ("cuda-sm_80", ["default"], "cautious"),
        ("cuda-sm_80", RUNGS[:1], "default"),
    ],
)
def test_a_target_is_built_as_the_stand_in_that_passed(ladder, target, bad, good, kind):
    outcome = ladder.settle(on(bad, fails(kind), "host"), target)
    assert (outcome.tried.recipe.name, outcome.on_host, outcome.tried.has_passed) == (good, True, True)
    assert ladder.asked()[-1] == ladder.asked(target)[-1] == good


def test_the_rung_that_a_target_drops_to_needs_a_stand_in_too(ladder):
    def script(request):
        return on(RUNGS[:1], fails("crashed"), OTHER_CPU)(request) or on(["default"], fails("mismatch"))(
            request
        )

    outcome = ladder.settle(script, OTHER_CPU)
    assert attempts(outcome) == [("data-tiling", "crashed"), ("default", "mismatch")]
    assert outcome.tried.recipe.name == "cautious"


def test_a_target_is_expanded_when_only_that_passes_on_the_host(ladder):
    outcome = ladder.settle(on(RUNGS, fails("mismatch"), "host"), OTHER_CPU, can_expand=True)
    assert outcome.tried.recipe.expand and outcome.tried.has_passed


def test_code_that_no_stand_in_vouches_for_fails(ladder):
    outcome = ladder.settle(on(RUNGS, fails("mismatch"), "host"), OTHER_CPU)
    assert "in a build for this machine's CPU" in outcome.tried.failure.message


@pytest.mark.parametrize("target", ["host", OTHER_CPU])
def test_a_worker_with_an_older_cpu_checks_the_same_rung_on_the_baseline(ladder, target):
    def script(request):
        return CANNOT_RUN if request.target.name == "host" else on(RUNGS[:1], fails("mismatch"))(request)

    outcome = ladder.settle(script, target)
    assert (outcome.tried.recipe.name, outcome.on_host, outcome.tried.has_passed) == ("default", True, True)
    assert ladder.asked(baseline_target().name) == RUNGS[:2]


@pytest.mark.parametrize("kind", ["refused", "internal", "timed_out"])
def test_any_failure_of_the_kernels_goes_on_and_costs_no_retry(ladder, monkeypatch, kind):
    with_kernels(monkeypatch, "host")
    outcome = ladder.settle(on(["kernels"], fails(kind, in_lowering=True)), max_retries=0)
    assert outcome.tried.has_passed and outcome.tried.recipe.name == "data-tiling"
    assert attempts(outcome) == [("kernels", kind)]


@pytest.mark.parametrize(
    ("having", "wrong", "used"),
    [
        (["host", OTHER_CPU], [], "kernels"),
        (["host", OTHER_CPU], ["kernels"], "data-tiling"),
        ([OTHER_CPU], [], "data-tiling"),
        (["host"], [], "data-tiling"),
    ],
)
def test_only_kernels_vouch_for_kernels(ladder, monkeypatch, having, wrong, used):
    with_kernels(monkeypatch, *having)
    outcome = ladder.settle(on(wrong, fails("mismatch")), OTHER_CPU)
    assert outcome.tried.has_passed and outcome.tried.recipe.name == ladder.asked()[-1] == used


def test_a_gpu_s_verdict_needs_no_stand_in_even_where_there_is_no_gpu(ladder, gpus):
    gpus.add("cuda")
    first = ladder.settle(on(["default"], fails("mismatch")), "cuda-sm_80")
    assert (first.tried.recipe.name, first.on_host, ladder.asked()) == ("cautious", False, [])
    gpus.clear()
    assert ladder.settle(target="cuda-sm_80") == first and not ladder.requests


def test_code_that_a_stand_in_vouched_for_is_checked_once_there_is_a_gpu(ladder, gpus):
    assert ladder.settle(target="cuda-sm_80").on_host
    gpus.add("cuda")
    assert not ladder.settle(target="cuda-sm_80").on_host
    assert [(each.target.name, bool(each.code), each.check) for each in ladder.requests] == [
        ("cuda-sm_80", True, True)
    ]


def test_a_failure_that_may_be_the_gpu_s_gets_other_flags_and_is_not_cached(ladder, gpus):
    gpus.add("vulkan")
    first = ladder.settle(on(["default"], fails("mismatch", may_be_the_gpus=True)), "vulkan")
    assert (first.tried.recipe.name, first.is_repeatable, len(ladder.warnings)) == ("cautious", False, 1)
    assert ladder.settle(target="vulkan").tried.recipe.name == "default"


def test_a_gpu_that_is_lost_gets_a_stand_in_for_this_build_alone(ladder, gpus):
    gpus.add("vulkan")
    outcome = ladder.settle(on(RUNGS, CANNOT_RUN, "vulkan"), "vulkan")
    assert (outcome.on_host, outcome.tried.has_passed, outcome.is_repeatable) == (True, True, False)
    assert ladder.asked() == ["default"]
