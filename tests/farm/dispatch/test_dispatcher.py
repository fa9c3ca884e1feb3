"""The dispatcher alone, on a fake Ray whose tasks end when a test says so."""

import asyncio
import random
import sys

import msgpack
import pytest

from farm.compiling.driver_context import DriverContext
from farm.dispatch import dispatcher as module
from farm.dispatch.dispatcher import MAX_ATTEMPTS, Dispatcher
from farm.dispatch.work import NodesGoneError, OutOfMemoryError, Work
from farm.events import Notice, TaskEnded, TaskStarted
from farm_runtime.errors import FarmError
from tests.harness.fake_ray import FakeRay, LostError
from workers.messages.results import Result


class Farm:
    def __init__(self, nodes):
        self.ray, self.events, self.started = FakeRay(self._serve, **nodes), [], []
        self.dispatcher = Dispatcher("head:6379", None, self.events.append)
        for job in ("first", "second"):
            self.dispatcher.open_job(job)
        self._answers, self.threads = {}, {}

    async def _serve(self, payload, node):
        message = msgpack.unpackb(payload)
        name = message["request"].decode()
        self.threads[name] = message["threads"]
        self.started.append((name, node))
        self._answers[name] = asyncio.get_running_loop().create_future()
        return await self._answers[name]

    def ask(self, name, job="first", cost=1, seconds=600, **more):
        work = Work(name, name, name.encode(), cost, seconds, **more)
        return asyncio.create_task(self.dispatcher.run(job, work))

    async def end(self, name, answer=None):
        await quiet()
        if isinstance(answer, Exception):
            self._answers[name].set_exception(answer)
        else:
            self._answers[name].set_result(answer or Result().pack())
        await quiet()

    @property
    def warnings(self):
        return " ".join(
            event.message for event in self.events if isinstance(event, Notice) and event.is_warning
        )


async def quiet():
    """Lets all run that is not waiting for a timer or for the test."""
    for _ in range(20):
        await asyncio.sleep(0)


def on_nodes(**nodes):
    def decorate(scenario):
        async def play():
            farm = Farm(nodes)
            with farm.ray.in_place():
                try:
                    await asyncio.wait_for(scenario(farm), 60)
                finally:
                    await farm.dispatcher.close()
            starts, ends = (
                sum(isinstance(e, kind) for e in farm.events) for kind in (TaskStarted, TaskEnded)
            )
            assert starts == ends and farm.ray.closed

        return lambda: asyncio.run(play())

    return decorate


@on_nodes(a=1)
async def test_equal_work_runs_once_and_is_counted_once(farm):
    asked = [farm.ask("shard", job) for job in ("first", "second")]
    await farm.end("shard")
    assert farm.started == [("shard", "a")]
    assert [(await each).claim() for each in asked] == [True, False]


@on_nodes(a=1)
async def test_a_slot_runs_one_task_at_a_time_and_the_backlog_is_withdrawn(farm):
    farm.ask("short", cost=1), farm.ask("long", cost=9)
    await quiet()
    assert (farm.started, farm.ray.backlogs) == ([("long", "a")], [2])
    await farm.end("long")
    await farm.end("short")
    assert farm.ray.backlogs == [2, 0]


@on_nodes(a=2)
async def test_urgent_work_goes_first_on_one_thread_and_takes_none_from_the_last_shard(farm):
    assert not farm.dispatcher.is_up
    farm.ask("shard"), farm.ask("plan", "second", cost=50, is_urgent=True)
    await quiet()
    assert farm.dispatcher.is_up and list(farm.threads.items()) == [("plan", 1), ("shard", 2)]
    await farm.end("plan")
    await farm.end("shard")


@on_nodes(a=2)
async def test_a_timing_has_its_host_to_itself(farm):
    farm.ask("before")
    await quiet()
    farm.ask("timing", alone=True, cost=2), farm.ask("after")
    for count, name in enumerate(["before", "timing", "after"], 1):
        await quiet()
        assert len(farm.started) == count
        await farm.end(name)


@on_nodes(a=1)
async def test_a_lost_task_runs_again_with_a_warning(farm):
    asked = farm.ask("shard")
    await farm.end("shard", LostError("it was killed"))
    await farm.end("shard")
    assert (await asked).result == Result() and "it was killed" in farm.warnings


@on_nodes(a=1)
async def test_a_task_that_loses_every_worker_fails_alone(farm):
    deadly, sound = farm.ask("deadly", cost=9), farm.ask("sound")
    for _ in range(MAX_ATTEMPTS):
        await farm.end("deadly", LostError("it was killed"))
    await farm.end("sound")
    with pytest.raises(FarmError, match=f"lost its worker {MAX_ATTEMPTS} times") as raised:
        await deadly
    assert await sound and not isinstance(raised.value, OutOfMemoryError)


@on_nodes(a=1)
async def test_workers_that_ray_ends_for_memory_are_told_apart(farm):
    asked = farm.ask("shard")
    for ticket in range(MAX_ATTEMPTS):
        await quiet()
        farm.ray.say(lost=ticket, reason="the node is low on memory", for_memory=True)
    with pytest.raises(OutOfMemoryError):
        await asked


@on_nodes(a=1)
async def test_a_silent_task_is_cancelled_and_its_late_answer_ignored(farm):
    with pytest.raises(FarmError, match="stopped answering"):
        await farm.ask("silent", seconds=0.01)
    assert farm.ray.cancelled == list(range(MAX_ATTEMPTS))
    asked = farm.ask("next")
    farm.ray.say(done=0, payload=Result(latencies=(1,)).pack())
    await farm.end("next")
    assert (await asked).result == Result()


@on_nodes(a=1)
async def test_work_follows_nodes_as_they_come_and_go(farm):
    asked = [farm.ask("long", cost=9), farm.ask("short")]
    await quiet()
    farm.ray.set_nodes(a=1, b=1)
    await farm.end("short")
    farm.ray.set_nodes(b=1)
    await farm.end("long")
    assert farm.started == [("long", "a"), ("short", "b"), ("long", "b")]
    assert [(await each).slot for each in asked] == ["b/0", "b/0"] and "a left" in farm.warnings


@on_nodes(a=1, b=1)
async def test_an_unfit_node_is_dropped_and_with_the_last_one_all_work_fails(farm):
    asked = farm.ask("shard")
    await farm.end("shard", Result(error="its disk is full").pack())
    await farm.end("shard", Result(error="it has another version").pack())
    assert sorted(node for _, node in farm.started) == ["a", "b"]
    for each in (asked, farm.ask("later")):
        with pytest.raises(FarmError, match=r"no worker can be used.*disk is full.*another version"):
            await each


@on_nodes(a=1)
async def test_a_closed_job_takes_along_only_what_no_other_wants(farm):
    farm.ask("running", cost=9), farm.ask("own"), farm.ask("shared")
    shared = farm.ask("shared", "second")
    await quiet()
    farm.dispatcher.close_job("first")
    await farm.end("running")
    await farm.end("shared")
    assert await shared and [name for name, _ in farm.started] == ["running", "shared"]


@on_nodes(a=1)
async def test_losing_ray_fails_running_and_waiting_work(farm):
    asked = [farm.ask("running"), farm.ask("waiting")]
    await quiet()
    farm.ray.say(fatal="its process ended")
    for each in asked:
        with pytest.raises(FarmError, match="cannot use Ray at head:6379: its process ended"):
            await each


@on_nodes(a=1)
async def test_an_answer_that_cannot_be_read_is_an_error_not_a_hang(farm):
    asked = farm.ask("shard")
    await farm.end("shard", b"\xc1")
    with pytest.raises(FarmError, match="internal error"):
        await asked


@on_nodes(a=0)
async def test_a_cluster_with_no_cpu_is_waited_for_but_not_for_ever(farm):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FarmError, match="had no worker"):
        patch.setattr(module, "NO_SLOT_SECONDS", 0.01)
        await farm.ask("shard")
    assert "waiting for one" in farm.warnings


async def joined(farm, **taken):
    farm.dispatcher.start()
    farm.ray.survey(**taken)
    await quiet()


@on_nodes(held=4, free=2)
async def test_work_goes_where_cpus_are_free_and_takes_no_threads_from_others(farm):
    await joined(farm, held=3)
    farm.ask("long", cost=99), farm.ask("second"), farm.ask("third")
    await quiet()
    assert farm.started == [("long", "held"), ("second", "free"), ("third", "free")]
    assert farm.threads["long"] == 1 and farm.ray.backlogs == []
    for name, _ in farm.started:
        await farm.end(name)


@on_nodes(held=3, free=1)
async def test_one_task_stands_in_line_on_a_held_node_and_leaves_it_for_a_free_cpu(farm):
    await joined(farm, held=3)
    asked = [farm.ask(name, cost=cost) for name, cost in (("long", 3), ("middle", 2), ("short", 1))]
    await quiet()
    assert farm.started == [("long", "free"), ("short", "held")] and farm.ray.backlogs == [6]
    farm.ray.survey(waiting=[1], held=3)
    await farm.end("long")
    assert farm.ray.cancelled == [1] and farm.started[2:] == [("short", "free"), ("middle", "held")]
    await farm.end("short")
    farm.ray.survey(waiting=[3], held=3)
    await farm.end("middle")
    assert [(await each).slot for each in asked] == ["free/0"] * 3 and not farm.warnings


@on_nodes(a=1, b=1)
async def test_waiting_is_no_fault_of_the_task_however_long_and_often(farm):
    asked = farm.ask("shard", seconds=0.05)
    await quiet()
    for ticket in range(2 * MAX_ATTEMPTS):
        farm.ray.survey(waiting=[ticket], **{farm.started[-1][1]: 1})
        await quiet()
    farm.ray.survey(waiting=[2 * MAX_ATTEMPTS], a=1, b=1)
    farm.ray.say(stalled="2 of its 2 CPUs are in use")
    await asyncio.sleep(0.2)
    await farm.end("shard")
    assert await asked and len(farm.started) == 2 * MAX_ATTEMPTS + 1
    assert farm.warnings == "waiting for Ray at head:6379: 2 of its 2 CPUs are in use"


@on_nodes(shared=4, own=2)
async def test_a_timing_prefers_a_host_that_no_other_program_uses(farm):
    await joined(farm, shared=1)
    farm.ask("timing", alone=True, cost=9), farm.ask("one"), farm.ask("two")
    await quiet()
    assert farm.started == [("timing", "own"), ("one", "shared"), ("two", "shared")]
    for name, _ in farm.started:
        await farm.end(name)


@on_nodes(a=2, b=2)
async def test_the_steps_of_a_plan_stay_on_one_node_while_it_has_room(farm):
    for step in ("one", "two"):
        farm.ask(step, kind="plan", is_urgent=True)
        await farm.end(step)
        await asyncio.sleep(0.01)
    assert farm.started == [("one", "a"), ("two", "a")]


@on_nodes(a=1)
async def test_jobs_open_as_nodes_join_and_as_the_backlog_shrinks(farm):
    async def opened():
        await quiet(), await quiet()
        return sum(each.done() for each in entering)

    await joined(farm)
    context = DriverContext(None, farm.dispatcher, farm.events.append, compiling=True)
    entering = [asyncio.create_task(context.jobs.enter()) for _ in range(20)]
    assert await opened() == 4
    farm.ray.set_nodes(a=1, b=5)
    assert await opened() == 6
    for number in range(8):
        farm.ask(str(number), ("first", "second")[number % 2])
    assert await opened() == 6
    while running := [run.task.work.name for run in farm.dispatcher._runs.values()]:
        await farm.end(running[0])
    assert await opened() == 8


@on_nodes(a=1, b=1)
async def test_an_idle_node_leaves_without_a_warning(farm):
    await joined(farm)
    farm.ray.set_nodes(a=1)
    await quiet()
    assert farm.dispatcher.slots == 1 and not farm.warnings


@pytest.mark.parametrize("seed", range(10))
def test_whatever_nodes_and_other_programs_do_all_work_ends_and_timings_run_alone(seed):
    rng = random.Random(seed)

    async def scenario(farm):
        await joined(farm)
        asked = []
        for step in range(150):
            event = rng.choices(["ask", "end", "nodes", "survey"], [5, 4, 1, 2])[0]
            runs = farm.dispatcher._runs
            if event == "ask":
                kind = rng.choices([{}, {"alone": True}, {"is_urgent": True}], [6, 1, 2])[0]
                asked.append(farm.ask(str(step), cost=rng.random(), **kind))
            elif event == "end" and runs:
                await farm.end(rng.choice(list(runs.values())).task.work.name)
            elif event == "nodes":
                farm.ray.set_nodes(**{name: size for name, size in sizes.items() if rng.random() < 0.8})
            elif event == "survey":
                taken = {name: rng.randint(0, cores) for name, cores in farm.ray.nodes.items()}
                farm.ray.survey([ticket for ticket in runs if rng.random() < 0.3], **taken)
            await quiet()
            assert all(run.node.busy == 1 for run in runs.values() if run.task.work.alone)
        farm.ray.set_nodes(**sizes)
        await quiet()
        while runs:
            await farm.end(next(iter(runs.values())).task.work.name)
        assert all(each.done() for each in asked)
        assert all("lost its worker" in str(each.exception()) for each in asked if each.exception())

    sizes = {"a": 1, "b": 2, "c": 3}
    on_nodes(**sizes)(scenario)()


def test_a_task_costs_about_the_same_on_a_farm_of_any_size():
    def lines_for_each_task(nodes, jobs_at_once):
        lines = 0

        def count(frame, *_):
            nonlocal lines
            lines += 1
            return count if frame.f_globals["__name__"].startswith("farm.") else None

        async def play():
            dispatcher, numbers = Dispatcher("head:6379", None, lambda _: None), iter(range(2 * jobs_at_once))

            async def serve(*_):
                return Result().pack()

            async def run_jobs():
                for job in map(str, numbers):
                    dispatcher.open_job(job)
                    await dispatcher.run(job, Work(job, "", b"", 1, 600, is_urgent=True))
                    shards = [Work(f"{job}/{n}", "", b"", n + 1, 600) for n in range(4)]
                    await asyncio.gather(*(dispatcher.run(job, shard) for shard in shards))
                    dispatcher.close_job(job)

            with FakeRay(serve, **{f"node{n}": 8 for n in range(nodes)}).in_place():
                await asyncio.gather(*(run_jobs() for _ in range(jobs_at_once)))
                await dispatcher.close()

        sys.settrace(count)
        try:
            asyncio.run(play())
        finally:
            sys.settrace(None)
        return lines / jobs_at_once

    assert lines_for_each_task(16, 256) < 1.4 * lines_for_each_task(1, 16)


@on_nodes(a=1, b=1)
async def test_work_for_one_node_waits_for_it_and_holds_up_no_other(farm):
    await joined(farm)
    for name in ("one", "two"):
        farm.ask(name, nodes=frozenset("b"))
    farm.ask("anywhere"), farm.ask("later")
    await farm.end("anywhere")
    assert farm.started == [("one", "b"), ("anywhere", "a"), ("later", "a")]
    farm.ask("last")
    await farm.end("one")
    assert farm.started[3:] == [("two", "b")]
    for name in ("two", "later", "last"):
        await farm.end(name)


@on_nodes(a=1, b=1, c=1)
async def test_work_for_some_nodes_follows_them_until_none_is_left(farm):
    await joined(farm)
    asked = farm.ask("one", nodes=frozenset("bc"))
    for left in ({"a": 1, "c": 1}, {"a": 1}):
        await quiet()
        farm.ray.set_nodes(**left)
    with pytest.raises(NodesGoneError):
        await asked
    assert farm.started == [("one", "b"), ("one", "c")]


@on_nodes(a=1)
async def test_a_lent_slot_runs_nothing_until_it_comes_back_even_from_a_borrower_that_gave_up(farm):
    loans = [asyncio.get_running_loop().create_future() for _ in range(2)]
    first = await farm.ask("first", lent_until=loans[0], is_urgent=True)
    second = farm.ask("second", lent_until=loans[1], nodes=frozenset("a"))
    farm.ask("shard")
    await quiet()
    assert first.slot == "a/0" and not farm.started and not second.done()
    second.cancel(), loans[1].cancel(), loans[0].set_result(None)
    await farm.end("shard")
    assert farm.started == [("shard", "a")]


@on_nodes(head=0)
async def test_an_autoscaler_hears_of_jobs_that_wait_for_a_first_node(farm):
    assert await farm.dispatcher.nodes() == []
    farm.dispatcher.foresee(30)
    waiting = asyncio.create_task(farm.dispatcher.nodes(waits_for_one=True))
    await quiet()
    assert farm.ray.backlogs == [30] and not waiting.done()
    farm.ray.set_nodes(head=0, a=2)
    assert [node.id for node in await waiting] == ["a"]
