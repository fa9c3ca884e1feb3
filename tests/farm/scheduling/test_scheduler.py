import gc
import math
import random

import pytest

from farm.scheduling import Assignment, Scheduler


def scheduler_with(slots, min_slots_per_job=1, **costs_by_job):
    """Slots are named "0", "1", ...; job a's tasks "a0", "a1", ..."""
    scheduler = Scheduler(min_slots_per_job)
    for slot in range(slots):
        scheduler.add_slot(str(slot))
    for job, costs in costs_by_job.items():
        scheduler.open_job(job)
        for index, cost in enumerate(costs):
            scheduler.submit(job, f"{job}{index}", cost)
    return scheduler


def jobs_by_slot(assignments):
    return "".join(assignment.task[0] for assignment in sorted(assignments, key=lambda a: int(a.slot)))


def run_to_the_end(scheduler):
    started = []
    while assignments := scheduler.assign():
        for assignment in assignments:
            started.append(assignment.task)
            scheduler.finish(assignment.slot)
    return started


def test_slots_serve_their_own_jobs():
    scheduler = scheduler_with(6, a=[1] * 20, b=[1] * 20, c=[1] * 20)
    assert jobs_by_slot(scheduler.assign()) == "aaabbc"


def test_a_shared_slot_goes_to_the_job_that_has_less_of_its_range():
    assert jobs_by_slot(scheduler_with(2, a=[1] * 20, b=[1] * 20).assign()) == "ab"


def test_the_minimum_widens_the_youngest_jobs_range():
    def young_jobs_slots(minimum):
        return jobs_by_slot(scheduler_with(6, minimum, a=[1] * 20, b=[], c=[1] * 20).assign()).count("c")

    assert (young_jobs_slots(1), young_jobs_slots(3)) == (1, 3)


def test_longest_first_and_then_first_come():
    assert run_to_the_end(scheduler_with(1, a=[1, 3, 2, 3])) == ["a1", "a3", "a2", "a0"]


def test_one_slot_finishes_the_oldest_job_first():
    assert run_to_the_end(scheduler_with(1, a=[1, 1], b=[9, 9])) == ["a0", "a1", "b0", "b1"]


def test_a_slot_with_no_work_of_its_own_steals_from_the_oldest_job():
    assert jobs_by_slot(scheduler_with(6, a=[1] * 20, b=[], c=[1] * 20).assign()) == "aaaaac"


def test_no_slot_steals_what_an_owner_can_run():
    assert scheduler_with(6, a=[], b=[], c=[1]).assign() == [Assignment("5", "c0")]


def test_ranges_follow_jobs_and_slots():
    scheduler = scheduler_with(3, a=[1] * 30, b=[1] * 30)

    def next_round():
        assignments = scheduler.assign()
        for assignment in assignments:
            scheduler.finish(assignment.slot)
        return jobs_by_slot(assignments)

    assert next_round() == "aab"
    for slot in "345":
        scheduler.add_slot(slot)
    assert next_round() == "aaaabb"
    scheduler.open_job("c")
    for index in range(30):
        scheduler.submit("c", f"c{index}", 1)
    assert next_round() == "aaabbc"
    scheduler.close_job("a")
    assert next_round() == "bbbbcc"
    for slot in "024":
        scheduler.remove_slot(slot)
    assert next_round() == "bbc"


def test_a_task_that_would_outlast_the_backlog_starts_at_once():
    scheduler = scheduler_with(2, a=[1] * 4, b=[1] * 4, c=[1] * 4, d=[50])
    assert "d0" in {assignment.task for assignment in scheduler.assign()}


def test_a_supply_of_long_tasks_starves_no_short_one():
    scheduler = scheduler_with(2, a=[1], b=[])
    started = []
    for wave in range(3):
        for index in range(2):
            scheduler.submit("b", f"b{wave}.{index}", 50)
        for assignment in scheduler.assign():
            started.append(assignment.task)
            scheduler.finish(assignment.slot)
    assert "a0" in started


def test_urgent_tasks_go_ahead_of_every_job_in_the_order_that_they_came():
    scheduler = scheduler_with(1, a=[9], b=[1])
    scheduler.submit("b", "plan", 0.1, is_urgent=True)
    scheduler.submit("a", "link", 0.2, is_urgent=True)
    assert run_to_the_end(scheduler) == ["plan", "link", "a0", "b0"]


def test_a_task_that_several_jobs_want_runs_once():
    scheduler = scheduler_with(2, a=[], b=[], c=[])
    for job in "aab":
        scheduler.submit(job, "shared", 1)
    assert scheduler.backlog == 1
    (assignment,) = scheduler.assign()
    scheduler.submit("c", "shared", 1)
    assert scheduler.assign() == []
    scheduler.finish(assignment.slot)
    assert (scheduler.backlog, scheduler.idle_slots, scheduler.assign()) == (0, 2, [])


def test_closing_a_job_drops_only_what_no_other_wants():
    scheduler = scheduler_with(1, a=[1, 1], b=[])
    scheduler.submit("b", "a1", 1)
    scheduler.close_job("a")
    assert run_to_the_end(scheduler) == ["a1"]


def test_a_lost_task_runs_again_only_if_it_is_resubmitted():
    scheduler = scheduler_with(1, a=[1])
    scheduler.assign()
    assert scheduler.remove_slot("0") == "a0"
    scheduler.add_slot("new")
    assert scheduler.assign() == []
    scheduler.submit("a", "a0", 1)
    assert scheduler.assign() == [Assignment("new", "a0")]


def test_finished_jobs_leave_nothing_behind():
    scheduler = scheduler_with(2)

    def objects_held():
        seen, pending = {}, [scheduler]
        while pending:
            item = pending.pop()
            if id(item) not in seen and not isinstance(item, type):
                seen[id(item)] = item
                pending += gc.get_referents(item)
        return len(seen)

    def run_jobs(numbers):
        for job in map(str, numbers):
            scheduler.open_job(job)
            for index in range(5):
                scheduler.submit(job, f"{job}/{index}", index)
            first, second = scheduler.assign()
            scheduler.finish(first.slot)
            scheduler.close_job(job)
            scheduler.finish(second.slot)

    run_jobs(range(3))
    before = objects_held()
    run_jobs(range(3, 200))
    assert objects_held() <= before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.add_slot("0"), "already added"),
        (lambda s: s.remove_slot("9"), "no slot '9'"),
        (lambda s: s.finish("0"), "running nothing"),
        (lambda s: s.open_job("a"), "already open"),
        (lambda s: s.close_job("z"), "not open"),
        (lambda s: s.submit("z", "t", 1), "not open"),
        (lambda s: s.submit("a", "t", -1), "not negative"),
        (lambda s: s.submit("a", "t", math.nan), "finite"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(call, message):
    scheduler = scheduler_with(1, a=[1])
    with pytest.raises(ValueError, match=message):
        call(scheduler)
    assert run_to_the_end(scheduler) == ["a0"]


@pytest.mark.parametrize("seed", range(30))
def test_random_events_lose_no_task_and_idle_no_slot(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(rng.randint(0, 3))
    slots, jobs, queued = {}, set(), {}
    for _ in range(600):
        slot, job, task = f"s{rng.randrange(6)}", f"j{rng.randrange(5)}", f"t{rng.randrange(40)}"
        event = rng.choices(["slot", "job", "submit", "finish", "assign"], [1, 1, 8, 4, 3])[0]
        if event == "slot" and slot in slots:
            assert scheduler.remove_slot(slot) == slots.pop(slot)
        elif event == "slot":
            scheduler.add_slot(slot)
            slots[slot] = None
        elif event == "job" and job in jobs:
            scheduler.close_job(job)
            jobs.remove(job)
            queued = {name: wanting - {job} for name, wanting in queued.items() if wanting != {job}}
        elif event == "job":
            scheduler.open_job(job)
            jobs.add(job)
        elif event == "submit" and job in jobs:
            scheduler.submit(job, task, rng.choice([0, 0.1, 1, 1, 30]), is_urgent=rng.random() < 0.2)
            if task not in slots.values():
                queued.setdefault(task, set()).add(job)
        elif event == "finish" and slots.get(slot):
            scheduler.finish(slot)
            slots[slot] = None
        elif event == "assign":
            for assignment in scheduler.assign():
                assert slots[assignment.slot] is None and queued.pop(assignment.task)
                slots[assignment.slot] = assignment.task
            assert not queued or all(slots.values())
        assert (scheduler.backlog, scheduler.idle_slots) == (len(queued), list(slots.values()).count(None))
