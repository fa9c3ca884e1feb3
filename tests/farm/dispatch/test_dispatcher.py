"""The dispatcher alone, on a fake Ray whose tasks end when a test says so."""

import asyncio

import msgpack
import pytest

from farm.dispatch import dispatcher as module
from farm.dispatch.dispatcher import MAX_ATTEMPTS, Dispatcher, OutOfMemoryError, Work
from farm.events import Notice, TaskEnded, TaskStarted
from farm_runtime.errors import FarmError
from tests.fake_ray import FakeRay, LostError
from workers.messages.results import Result


class Farm:
    def __init__(self, nodes):
        self.ray, self.events, self.started = FakeRay(self._serve, **nodes), [], []
        self.dispatcher = Dispatcher(None, None, self.events.append)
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
        with pytest.raises(FarmError, match="cannot use the local Ray: its process ended"):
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
