"""Drives Ray with the scheduler: follows nodes as they come and go, and runs a lost task again."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from farm.dispatch.connection import Connection, address_of_own_ray
from farm.events import Listener, Notice, TaskEnded, TaskStarted
from farm.scheduling import Scheduler
from farm_runtime.errors import FarmError
from workers.entry import TaskKind, envelope
from workers.messages.results import Result, describe_bug

MAX_ATTEMPTS = 4
CONNECT_SECONDS = 90.0
NO_SLOT_SECONDS = 600.0
"""Long enough for an autoscaler to bring up a first worker."""
_MAX_THREADS = 8
_CLEARLY_LONGER = 1.2


class OutOfMemoryError(FarmError):
    """Ray ended the task's worker for lack of memory, each time that it ran."""


@dataclass(frozen=True)
class Work:
    name: str
    """Equal work has one name, and runs once however many jobs ask for it."""
    label: str
    request: bytes
    cost: float
    seconds: float
    """After this long, its worker counts as lost."""
    step_seconds: float = 0
    """A worker that stands still for longer than this is ended, on its own host."""
    alone: bool = False
    """Nothing else may run on its host meanwhile."""
    kind: TaskKind = "shard"
    is_urgent: bool = False
    """Short, and other work waits for it. It goes ahead of all that is not urgent, on one thread."""


@dataclass
class Done:
    result: Result
    slot: str
    _is_claimed: bool = False

    def claim(self) -> bool:
        """True for just one of the jobs that shared the work, so that it is counted once."""
        is_first, self._is_claimed = not self._is_claimed, True
        return is_first


@dataclass(eq=False)
class _Task:
    work: Work
    future: asyncio.Future[Done]
    jobs: dict[str, None] = field(default_factory=dict)
    attempts: int = 0
    slot: str = ""
    lacked_memory: bool = False


@dataclass(eq=False)
class _Node:
    id: str
    host: str
    slots: list[str]
    waiting: deque[_Task] = field(default_factory=deque)
    running: dict[int, _Task] = field(default_factory=dict)


class Dispatcher:
    """Starts Ray only when asked to, or when the first task arrives."""

    def __init__(
        self, address: str | None, slots: int | None, listener: Listener, *, verbose: bool = False
    ) -> None:
        self._address = None if address == "local" else address or address_of_own_ray()
        self._local_slots, self._listener, self._verbose = slots, listener, verbose
        self._scheduler = Scheduler()
        self._connection: Connection | None = None
        self._listening: asyncio.Task[None] | None = None
        self._tasks: dict[str, _Task] = {}
        self._nodes: dict[str, _Node] = {}
        self._node_of: dict[str, _Node] = {}
        self._refused: dict[str, str] = {}
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        self._patience: asyncio.TimerHandle | None = None
        self._tickets = itertools.count()
        self._demand = 0
        self._is_started = self._is_answered = False
        self._fatal: str | None = None
        self.slots_by_host: dict[str, int] = {}
        """Of every host that was ever there."""

    @property
    def slots(self) -> int:
        return len(self._node_of)

    @property
    def is_up(self) -> bool:
        """Ray has answered, and has a slot that can be used."""
        return bool(self._node_of)

    @property
    def is_private(self) -> bool:
        return self._address is None

    def open_job(self, job: str) -> None:
        self._scheduler.open_job(job)

    def close_job(self, job: str) -> None:
        self._scheduler.close_job(job)
        for name, task in list(self._tasks.items()):
            task.jobs.pop(job, None)
            if not task.jobs and (task.future.done() or not task.slot):
                del self._tasks[name]

    def prepare(self) -> Connection:
        """Work may be coming: joins the cluster, or pays for a private Ray's imports without starting it."""
        if self._connection is None:
            self._connection = Connection(self._address, self._local_slots, verbose=self._verbose)
            self._listening = asyncio.create_task(self._listen(self._connection))
        return self._connection

    def start(self) -> None:
        if self._is_started:
            return
        self._is_started, connection = True, self.prepare()
        self._listener(Notice(f"joining Ray at {self._address}" if self._address else "starting a local Ray"))
        if self.is_private:
            connection.start_private_ray()
        if not self._nodes and self._patience is None:
            self._give_up_after(CONNECT_SECONDS, f"no answer from {self._ray} in {CONNECT_SECONDS:g} s")

    async def close(self) -> None:
        for timer in filter(None, (self._patience, *self._deadlines.values())):
            timer.cancel()
        if self._listening is not None and self._connection is not None:
            self._listening.cancel()
            await self._connection.close()

    async def run(self, job: str, work: Work) -> Done:
        if self._fatal:
            raise FarmError(self._fatal)
        self.start()
        loop = asyncio.get_running_loop()
        task = self._tasks.setdefault(work.name, _Task(work, loop.create_future()))
        task.jobs[job] = None
        if not task.future.done():
            self._scheduler.submit(job, work.name, work.cost, is_urgent=work.is_urgent)
        # Soon, not now: the scheduler should see all the shards that are found together.
        loop.call_soon(self._assign)
        try:
            return await asyncio.shield(task.future)
        finally:
            # Only now, so that other jobs find the result here until this one is about to store it.
            if task.future.done() and self._tasks.get(work.name) is task:
                del self._tasks[work.name]

    @property
    def _ray(self) -> str:
        return f"Ray at {self._address}" if self._address else "the local Ray"

    async def _listen(self, connection: Connection) -> None:
        try:
            async for message in connection.messages():
                if "fatal" in message:
                    self._fail_all(f"cannot use {self._ray}: {message['fatal']}")
                    return
                self._hear(message)
                self._assign()
        except Exception as error:  # Nothing awaits this, so every job would wait for ever.
            self._fail_all(f"internal error in talking to {self._ray}: {describe_bug(error)}")

    def _hear(self, message: dict[str, Any]) -> None:
        if "nodes" in message:
            self._is_answered = True
            self._update_nodes(message["nodes"])
        elif "done" in message:
            result = Result.unpack(message["payload"])
            self._settle(message["done"], result, unfit=result.error)
        elif "unfit" in message:
            self._settle(message["unfit"], unfit=message["reason"])
        else:
            self._settle(message["lost"], lost=message["reason"], for_memory=message.get("for_memory", False))

    def _update_nodes(self, listed: list[dict[str, Any]]) -> None:
        alive = {node["id"]: node for node in listed if node["cores"] and node["id"] not in self._refused}
        for node in [node for node in self._nodes.values() if node.id not in alive]:
            self._listener(Notice(f"worker {node.host} left; its shards go to the others", is_warning=True))
            self._drop(node, lost=f"{node.host} left the cluster")
        for id_, listing in alive.items():
            if id_ not in self._nodes:
                host = listing["host"]
                names = (f"{host}/{number}" for number in itertools.count())
                slots = list(itertools.islice((n for n in names if n not in self._node_of), listing["cores"]))
                self._nodes[id_] = node = _Node(id_, host, slots)
                for slot in slots:
                    self._node_of[slot] = node
                    self._scheduler.add_slot(slot)
                present = sum(len(other.slots) for other in self._nodes.values() if other.host == host)
                self.slots_by_host[host] = max(self.slots_by_host.get(host, 0), present)
        self._watch_for_slots()

    def _watch_for_slots(self) -> None:
        if self._patience is not None:
            self._patience.cancel()
        if self._nodes:
            return
        if self._refused:
            self._fail_all(f"no worker can be used: {'; '.join(self._refused.values())}")
        else:
            self._listener(Notice(f"{self._ray} has no worker with a CPU; waiting for one", is_warning=True))
            self._give_up_after(NO_SLOT_SECONDS, f"{self._ray} had no worker for {NO_SLOT_SECONDS:g} s")

    def _give_up_after(self, seconds: float, reason: str) -> None:
        self._patience = asyncio.get_running_loop().call_later(seconds, self._fail_all, reason)

    def _assign(self) -> None:
        if self._fatal or self._connection is None or not self._is_answered:
            return
        for assignment in self._scheduler.assign():
            task = self._tasks[assignment.task]
            task.slot = assignment.slot
            self._node_of[task.slot].waiting.append(task)
        for node in self._nodes.values():
            while node.waiting and not (
                node.running and any(task.work.alone for task in (node.waiting[0], *node.running.values()))
            ):
                self._launch(self._connection, node, node.waiting.popleft())
        # The autoscaler hears of the cores wanted in all, and only while there are too few.
        demand = self.slots + self._scheduler.backlog if self._scheduler.backlog else 0
        if demand != self._demand:
            self._demand = demand
            self._connection.send(backlog=demand)

    def _launch(self, connection: Connection, node: _Node, task: _Task) -> None:
        ticket = next(self._tickets)
        node.running[ticket] = task
        task.attempts += 1
        payload = envelope(
            task.work.request, self._threads(node, task.work), task.work.step_seconds, task.work.kind
        )
        connection.send(run=ticket, node=node.id, payload=payload)
        self._deadlines[ticket] = asyncio.get_running_loop().call_later(
            task.work.seconds, self._abandon, ticket
        )
        self._listener(TaskStarted(next(iter(task.jobs), ""), task.slot, task.work.label))

    def _threads(self, node: _Node, work: Work) -> int:
        """One thread each is the least work in all. A shard that will end last may use what falls idle."""
        if work.alone:
            return len(node.slots)
        if work.is_urgent:
            return 1
        outstanding = sum(task.work.cost for task in self._tasks.values() if not task.work.is_urgent)
        ends_last = work.cost * self.slots >= _CLEARLY_LONGER * outstanding
        return min(len(node.slots), _MAX_THREADS) if ends_last else 1

    def _abandon(self, ticket: int) -> None:
        assert self._connection is not None
        self._connection.send(cancel=ticket)
        self._settle(ticket, lost="it stopped answering")
        self._assign()

    def _settle(
        self,
        ticket: int,
        result: Result | None = None,
        *,
        lost: str | None = None,
        unfit: str | None = None,
        for_memory: bool = False,
    ) -> None:
        node = next((node for node in self._nodes.values() if ticket in node.running), None)
        if node is None:  # A late answer from a worker that was given up.
            return
        if unfit:
            self._refused[node.id] = f"worker {node.host} is refused: {unfit}"
            self._listener(Notice(self._refused[node.id], is_warning=True))
            self._drop(node, lost=None)
            self._watch_for_slots()
            return
        task = self._stop(node, ticket)
        self._scheduler.finish(task.slot)
        if result is None:
            task.lacked_memory = for_memory
            if task.jobs and task.attempts < MAX_ATTEMPTS:
                notice = f"{task.work.label} lost its worker on {node.host}, and runs again: {lost}"
                self._listener(Notice(notice, is_warning=True))
            self._retry(task, lost)
        else:
            task.future.set_result(Done(result, task.slot))
            if not task.jobs:
                del self._tasks[task.work.name]

    def _stop(self, node: _Node, ticket: int) -> _Task:
        self._deadlines.pop(ticket).cancel()
        self._listener(TaskEnded(node.running[ticket].slot))
        return node.running.pop(ticket)

    def _drop(self, node: _Node, lost: str | None) -> None:
        del self._nodes[node.id]
        for slot in node.slots:
            del self._node_of[slot]
            self._scheduler.remove_slot(slot)
        for task in [*(self._stop(node, ticket) for ticket in list(node.running)), *node.waiting]:
            self._retry(task, lost)

    def _retry(self, task: _Task, lost: str | None) -> None:
        """`lost` is None if the task was not to blame."""
        task.slot = ""
        if lost is None:
            task.attempts = max(task.attempts - 1, 0)
        if task.jobs and task.attempts < MAX_ATTEMPTS:
            for job in task.jobs:
                self._scheduler.submit(job, task.work.name, task.work.cost, is_urgent=task.work.is_urgent)
        else:
            reason = f"{task.work.label} lost its worker {task.attempts} times; the last time: {lost}"
            self._fail(task, OutOfMemoryError(reason) if task.lacked_memory else FarmError(reason))

    def _fail(self, task: _Task, error: FarmError) -> None:
        del self._tasks[task.work.name]
        task.future.set_exception(error)
        task.future.exception()  # Or asyncio would complain of one that no job waits for any more.

    def _fail_all(self, reason: str) -> None:
        self._fatal = reason
        for node in list(self._nodes.values()):
            self._drop(node, lost=None)
        for task in [task for task in self._tasks.values() if not task.future.done()]:
            self._fail(task, FarmError(reason))
