"""Drives Ray with the scheduler: follows nodes as they come and go, and runs a lost task again."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from farm.dispatch.connection import Connection, address_of_own_ray
from farm.dispatch.lines import Lines
from farm.dispatch.work import Done, NodesGoneError, OutOfMemoryError, Work
from farm.events import Listener, Notice, TaskEnded, TaskStarted
from farm.scheduling import Node, Placement, Scheduler
from farm_runtime.errors import FarmError
from workers.entry import TaskKind, envelope
from workers.messages.results import Result, describe_bug

MAX_ATTEMPTS = 4
CONNECT_SECONDS = 90.0
NO_SLOT_SECONDS = 600.0
"""Long enough for an autoscaler to bring up a first worker."""
_MAX_THREADS = 8
_CLEARLY_LONGER = 1.2
_SECONDS_TO_FOLLOW_UP = 0.001
_DEMAND_PRECISION = 0.1
_IN_LINE = "in line"
"""The turn of a task that waits for one node. It takes none of the scheduler's, which another node could use."""


@dataclass(eq=False)
class _Task:
    work: Work
    future: asyncio.Future[Done]
    jobs: dict[str, None] = field(default_factory=dict)
    attempts: int = 0
    turn: str = ""
    """The scheduler's slot that it holds. That decides when it runs, and the placement decides where."""
    lacked_memory: bool = False


@dataclass(eq=False)
class _Run:
    """A task that Ray has been given."""

    task: _Task
    node: Node
    slot: str
    deadline: asyncio.TimerHandle


def _share(node: Node, work: Work) -> float:
    return 1 if work.alone else 1 / len(node.slots)


class Dispatcher:
    """Starts Ray only when asked to, or when the first task arrives."""

    def __init__(
        self,
        address: str | None,
        slots: int | None,
        listener: Listener,
        *,
        verbose: bool = False,
        ahead: Connection | None = None,
    ) -> None:
        """`ahead` is a connection with these settings that the caller has already made."""
        self._ahead = ahead
        self._address = None if address == "local" else address or address_of_own_ray()
        self._local_slots, self._listener, self._verbose = slots, listener, verbose
        self._scheduler, self._placement = Scheduler(), Placement()
        self._connection: Connection | None = None
        self._listening: asyncio.Task[None] | None = None
        self._tasks: dict[str, _Task] = {}
        self._wanted_by: dict[str, set[_Task]] = {}
        self._with_shards: set[str] = set()
        """The open jobs that have asked for work that is not urgent."""
        self._planned_on: dict[str, Node] = {}
        """By job, the node of its last step of planning."""
        self._outstanding = 0.0
        """The cost of the tasks that are not urgent."""
        self._turns: list[str] = []
        self._due: deque[_Task] = deque()
        """These have their turn, and no node yet."""
        self._reserved: dict[Node, _Task] = {}
        """Each waits until it has its node to itself."""
        self._lines: dict[Node, deque[_Task]] = {}
        """These can run nowhere else."""
        self._runs: dict[int, _Run] = {}
        self._questions: dict[int, asyncio.Future[Result]] = {}
        self._waiting: dict[int, None] = {}
        """The runs that Ray has not begun, though it has had time to."""
        self._refused: dict[str, str] = {}
        self._patience: asyncio.TimerHandle | None = None
        self._tickets, self._turn_numbers = itertools.count(), itertools.count()
        self._demand = self._foreseen = 0
        self.is_started = self._is_answered = self._will_assign = False
        self._fatal: str | None = None
        self._has_changed = asyncio.Event()
        self.lines = Lines(lambda **message: self.prepare().send(**message))
        self.on_hunger: list[Callable[[], None]] = []
        """Each is called when `jobs_wanted` may have risen."""
        self.slots_by_host: dict[str, int] = {}
        """Of every host that was ever there."""

    @property
    def slots(self) -> int:
        return len(self._turns)

    @property
    def is_up(self) -> bool:
        """Ray has answered, and has a slot that can be used."""
        return bool(self._turns)

    @property
    def present(self) -> Mapping[str, Node]:
        return self._placement.nodes

    @property
    def jobs_wanted(self) -> int:
        """How many open jobs keep about one task queued for each slot. One with no shards yet counts as a task.

        If a job opened only as another ended, a batch would move in waves, with idle slots between them.
        """
        return len(self._with_shards) + max(self.slots - self._scheduler.backlog, 0)

    @property
    def is_private(self) -> bool:
        return self._address is None

    def open_job(self, job: str) -> None:
        self._scheduler.open_job(job)
        self._wanted_by[job] = set()

    def close_job(self, job: str) -> None:
        self._scheduler.close_job(job)
        self._planned_on.pop(job, None)
        self._with_shards.discard(job)
        for task in self._wanted_by.pop(job):
            del task.jobs[job]
            if not task.jobs and (task.future.done() or not task.turn):
                self._forget(task)

    def prepare(self) -> Connection:
        """Work may be coming: joins the cluster, or pays for a private Ray's imports without starting it."""
        if self._connection is None:
            self._connection = self._ahead or Connection(
                self._address, self._local_slots, verbose=self._verbose
            )
            self._listening = asyncio.create_task(self._listen(self._connection))
        return self._connection

    def start(self) -> None:
        if self.is_started:
            return
        self.is_started, connection = True, self.prepare()
        self._listener(Notice(f"joining Ray at {self._address}" if self._address else "starting a local Ray"))
        if self.is_private:
            connection.start_private_ray()
        if not self.is_up and self._patience is None:
            self._give_up_after(CONNECT_SECONDS, f"no answer from {self._ray} in {CONNECT_SECONDS:g} s")

    async def close(self) -> None:
        for timer in filter(None, (self._patience, *(run.deadline for run in self._runs.values()))):
            timer.cancel()
        if self._listening is not None and self._connection is not None:
            self._listening.cancel()
            await self._connection.close()

    async def nodes(self, *, waits_for_one: bool = False) -> list[Node]:
        """There are none if Ray cannot be used."""
        self.start()
        while not (self._fatal or (self.is_up if waits_for_one else self._is_answered)):
            self._has_changed.clear()
            await self._has_changed.wait()
        return list(self.present.values())

    def foresee(self, jobs: int) -> None:
        """This many could each use a slot, though only a few are open at once. An autoscaler hears of them."""
        self._foreseen = jobs
        self._assign_soon()

    def ask(self, node: Node, kind: TaskKind, request: bytes) -> asyncio.Future[Result]:
        """A task so short that it takes no slot. If it is lost, its result is empty."""
        self._questions[ticket := next(self._tickets)] = answer = asyncio.get_running_loop().create_future()
        payload = envelope(request, 1, 1 / len(node.slots), 0, kind)
        self.prepare().send(run=ticket, node=node.id, payload=payload, is_free=True)
        return answer

    async def run(self, job: str, work: Work) -> Done:
        if self._fatal:
            raise FarmError(self._fatal)
        self.start()
        loop = asyncio.get_running_loop()
        if (task := self._tasks.get(work.name)) is None:
            task = self._tasks[work.name] = _Task(work, loop.create_future())
            self._outstanding += 0 if work.is_urgent else work.cost
        task.jobs[job] = None
        self._wanted_by[job].add(task)
        if not work.is_urgent:
            self._with_shards.add(job)
        if not task.future.done():
            self._submit(task, [job])
        self._assign_soon()  # Not now: the scheduler should see all the shards that are found together.
        try:
            return await asyncio.shield(task.future)
        finally:
            # Only now, so that other jobs find the result here until this one is about to store it.
            if task.future.done() and self._tasks.get(work.name) is task:
                self._forget(task)

    def _submit(self, task: _Task, jobs: Iterable[str]) -> None:
        work = task.work
        if not work.nodes:
            for job in jobs:
                self._scheduler.submit(job, work.name, work.cost, is_urgent=work.is_urgent)
        elif not task.turn:
            if nodes := [self.present[id_] for id_ in sorted(work.nodes) if id_ in self.present]:
                node = min(nodes, key=lambda each: len(self._lines.get(each, ())) - each.room)
                self._lines.setdefault(node, deque()).append(task)
                task.turn = _IN_LINE
            else:
                self._fail(task, NodesGoneError(f"{work.label}: its worker has left"))

    def _end_turn(self, task: _Task) -> None:
        if task.turn != _IN_LINE:
            self._scheduler.finish(task.turn)

    def _assign_soon(self) -> None:
        if not self._will_assign:
            self._will_assign = True
            asyncio.get_running_loop().call_soon(self._assign)

    def _forget(self, task: _Task) -> None:
        del self._tasks[task.work.name]
        for job in task.jobs:
            self._wanted_by[job].remove(task)
        spared = 0 if task.work.is_urgent else task.work.cost
        self._outstanding = self._outstanding - spared if self._tasks else 0.0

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
                if not self._will_assign:
                    self._assign()
        except Exception as error:  # Nothing awaits this, so every job would wait for ever.
            self._fail_all(f"internal error in talking to {self._ray}: {describe_bug(error)}")

    def _hear(self, message: dict[str, Any]) -> None:
        if "nodes" in message:
            self._waiting = {ticket: None for ticket in message["waiting"] if ticket in self._runs}
            self._update_nodes(message["nodes"])
            self._is_answered = True
        elif "heard" in message:
            self.lines.heard(message["heard"])
        elif "cut" in message:
            self.lines.cut(message["cut"], message["reason"])
        elif "stalled" in message:
            self._listener(Notice(f"waiting for {self._ray}: {message['stalled']}", is_warning=True))
        elif "done" in message:
            result = Result.unpack(message["payload"])
            self._settle(message["done"], result, unfit=result.error)
        elif "unfit" in message:
            self._settle(message["unfit"], unfit=message["reason"])
        else:
            self._settle(message["lost"], lost=message["reason"], for_memory=message.get("for_memory", False))

    def _update_nodes(self, listed: list[dict[str, Any]]) -> None:
        alive = {node["id"]: node for node in listed if node["cores"] and node["id"] not in self._refused}
        nodes = self._placement.nodes
        left = [node for node in nodes.values() if node.id not in alive]
        joined = [listing for id_, listing in alive.items() if id_ not in nodes]
        for node in left:
            if node.busy:
                notice = f"worker {node.host} left; its shards go to the others"
                self._listener(Notice(notice, is_warning=True))
            self._drop(node, lost=f"{node.host} left the cluster")
        for listing in joined:
            node = self._placement.add(listing["id"], listing["host"], listing["cores"])
            for _ in node.slots:
                self._turns.append(f"turn {next(self._turn_numbers)}")
                self._scheduler.add_slot(self._turns[-1])
            present = sum(len(other.slots) for other in nodes.values() if other.host == node.host)
            self.slots_by_host[node.host] = max(self.slots_by_host.get(node.host, 0), present)
        for id_, listing in alive.items():
            self._placement.set_taken(nodes[id_], listing["taken"])
        if left or joined or not self._is_answered:
            self._watch_for_slots()

    def _watch_for_slots(self) -> None:
        if self._patience is not None:
            self._patience.cancel()
        self._has_changed.set()
        if self.is_up:
            return
        if self._refused:
            self._fail_all(f"no worker can be used: {'; '.join(self._refused.values())}")
        else:
            self._listener(Notice(f"{self._ray} has no worker with a CPU; waiting for one", is_warning=True))
            self._give_up_after(NO_SLOT_SECONDS, f"{self._ray} had no worker for {NO_SLOT_SECONDS:g} s")

    def _give_up_after(self, seconds: float, reason: str) -> None:
        self._patience = asyncio.get_running_loop().call_later(seconds, self._fail_all, reason)

    def _assign(self) -> None:
        self._will_assign = False
        if self._fatal or self._connection is None or not self._is_answered:
            return
        for node, line in list(self._lines.items()):
            while line and self._placement.is_open(node):
                self._place(line.popleft(), node)
            if not line:
                del self._lines[node]
        for assignment in self._scheduler.assign():
            task = self._tasks[assignment.task]
            task.turn = assignment.slot
            (self._due.appendleft if task.work.is_urgent else self._due.append)(task)
        # What waits on a busy node has had its turn the longest.
        for ticket in [ticket for ticket in self._waiting if not self._runs[ticket].task.work.nodes]:
            if free := self._placement.with_room():
                task = self._recall(ticket).task
                task.attempts -= 1
                self._place(task, free)
        while self._due and (free := self._placement.with_room()):
            self._place(self._due.popleft(), free)
        # Unless it has a task in Ray's own queue, a build never gets a CPU from a program that always has one.
        while self._due and not self._due[-1].work.alone and (full := self._placement.with_empty_line()):
            self._launch(self._due.pop(), full)
        if self._due and not self._runs and (full := self._placement.with_empty_line()):
            self._launch(self._due.popleft(), full)
        if self._scheduler.backlog < self.slots:
            for call in self.on_hunger:
                call()
        if not self.is_private:
            self._tell_demand(self._connection)

    def _tell_demand(self, connection: Connection) -> None:
        """The autoscaler hears of the cores wanted in all, other programs' too, and only while there are too few."""
        ours = self.slots - self._scheduler.idle_slots + self._scheduler.backlog
        wanted = self._placement.taken + max(ours, self._foreseen)
        demand = wanted if wanted > self.slots else 0
        if abs(demand - self._demand) > _DEMAND_PRECISION * self._demand:
            self._demand = demand
            connection.send(backlog=demand)

    def _place(self, task: _Task, node: Node) -> None:
        if task.work.kind == "plan":
            for job in task.jobs:
                node = self._planned_on[job] = self._placement.with_room(self._planned_on.get(job)) or node
        if task.work.alone and (node := node if task.work.nodes else self._placement.quietest()).busy:
            self._placement.reserve(node, True)
            self._reserved[node] = task
        else:
            self._launch(task, node)

    def _launch(self, task: _Task, node: Node) -> None:
        assert self._connection is not None
        ticket, work = next(self._tickets), task.work
        task.attempts += 1
        if work.alone:
            self._placement.reserve(node, True)
        self._runs[ticket] = run = _Run(
            task, node, self._placement.occupy(node), self._deadline(ticket, work)
        )
        if work.lent_until is None:
            threads = self._threads(node, work)
            payload = envelope(work.request, threads, _share(node, work), work.step_seconds, work.kind)
            self._connection.send(run=ticket, node=node.id, payload=payload)
        else:
            task.future.set_result(Done(Result(), node, run.slot, _share(node, work)))
            self._tell_of_loan(node, 1)
            work.lent_until.add_done_callback(lambda _: self._take_back(ticket))
        self._listener(TaskStarted(next(iter(task.jobs), ""), run.slot, work.label))

    def _tell_of_loan(self, node: Node, change: int) -> None:
        if not self.is_private:
            self.prepare().send(lent=change, node=node.id)

    def _take_back(self, ticket: int) -> None:
        if ticket in self._runs:
            task = self._stop(ticket).task
            self._end_turn(task)
            if self._tasks.get(task.work.name) is task:
                self._forget(task)
            self._assign_soon()

    def _threads(self, node: Node, work: Work) -> int:
        """One thread each is the least work in all. A shard that will end last may use what falls idle."""
        ours = max(len(node.slots) - node.taken, 1)
        if work.alone:
            return ours
        ends_last = not work.is_urgent and work.cost * self.slots >= _CLEARLY_LONGER * self._outstanding
        return min(ours, _MAX_THREADS) if ends_last else 1

    def _deadline(self, ticket: int, work: Work) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(work.seconds, self._abandon, ticket)

    def _abandon(self, ticket: int) -> None:
        if ticket in self._waiting:  # It has had no worker to lose.
            self._runs[ticket].deadline = self._deadline(ticket, self._runs[ticket].task.work)
            return
        self._lose(self._recall(ticket), "it stopped answering")
        self._assign()

    def _recall(self, ticket: int) -> _Run:
        assert self._connection is not None
        self._connection.send(cancel=ticket)
        return self._stop(ticket)

    def _settle(
        self,
        ticket: int,
        result: Result | None = None,
        *,
        lost: str | None = None,
        unfit: str | None = None,
        for_memory: bool = False,
    ) -> None:
        if ticket in self._questions:
            self._questions.pop(ticket).set_result(result or Result())
        if ticket not in self._runs:  # A late answer from a worker that was given up.
            return
        if unfit:
            node = self._runs[ticket].node
            self._refused[node.id] = f"worker {node.host} is refused: {unfit}"
            self._listener(Notice(self._refused[node.id], is_warning=True))
            self._drop(node, lost=None)
            self._watch_for_slots()
            return
        run = self._stop(ticket)
        if result is None:
            self._lose(run, lost, for_memory=for_memory)
            return
        self._end_turn(run.task)
        run.task.future.set_result(Done(result, run.node, run.slot, _share(run.node, run.task.work)))
        if run.task.work.kind == "plan" and not self._will_assign:
            # Its next step follows at once, and is cheapest on the worker that still has the graph.
            self._will_assign = True
            asyncio.get_running_loop().call_later(_SECONDS_TO_FOLLOW_UP, self._assign)
        if not run.task.jobs:
            self._forget(run.task)

    def _lose(self, run: _Run, reason: str | None, *, for_memory: bool = False) -> None:
        task = run.task
        task.lacked_memory = for_memory
        if task.jobs and task.attempts < MAX_ATTEMPTS:
            notice = f"{task.work.label} lost its worker on {run.node.host}, and runs again: {reason}"
            self._listener(Notice(notice, is_warning=True))
        self._retry(task, reason)

    def _stop(self, ticket: int) -> _Run:
        run = self._runs.pop(ticket)
        self._waiting.pop(ticket, None)
        run.deadline.cancel()
        if run.task.work.lent_until:
            self._tell_of_loan(run.node, -1)
        self._placement.vacate(run.node, run.slot)
        self._listener(TaskEnded(run.slot))
        if not run.node.busy and run.node in self._reserved:
            self._launch(self._reserved.pop(run.node), run.node)
        elif run.node.is_reserved and not run.node.busy:
            self._placement.reserve(run.node, False)
        return run

    def _drop(self, node: Node, lost: str | None) -> None:
        """`lost` is None if its tasks were not to blame."""
        # The tasks that have only a turn give it up, since there are about to be fewer.
        again = [*self._due, *self._lines.pop(node, ()), *filter(None, [self._reserved.pop(node, None)])]
        self._due.clear()
        for ticket in [ticket for ticket, run in self._runs.items() if run.node is node]:
            is_blameless = lost is None or ticket in self._waiting
            again.append(self._stop(ticket).task)
            again[-1].attempts -= is_blameless
        self._placement.remove(node)
        self.lines.cut(node.id, lost or self._fatal or "its worker is refused")
        for task in again:
            self._retry(task, lost)
        held = {task.turn for task in (*self._reserved.values(), *(run.task for run in self._runs.values()))}
        spare = [turn for turn in self._turns if turn not in held][-len(node.slots) :]
        for turn in spare:
            self._scheduler.remove_slot(turn)
            self._turns.remove(turn)

    def _retry(self, task: _Task, lost: str | None) -> None:
        self._end_turn(task)
        task.turn = ""
        if task.future.done():  # A slot that was lent.
            return
        if task.jobs and task.attempts < MAX_ATTEMPTS:
            self._submit(task, task.jobs)
        else:
            reason = f"{task.work.label} lost its worker {task.attempts} times; the last time: {lost}"
            self._fail(task, OutOfMemoryError(reason) if task.lacked_memory else FarmError(reason))

    def _fail(self, task: _Task, error: FarmError) -> None:
        self._forget(task)
        task.future.set_exception(error)
        task.future.exception()  # Or asyncio would complain of one that no job waits for any more.

    def _fail_all(self, reason: str) -> None:
        self._fatal = reason
        self._has_changed.set()
        while self._questions:
            self._questions.popitem()[1].set_result(Result())
        for node in list(self._placement.nodes.values()):
            self._drop(node, lost=None)
        for task in [task for task in self._tasks.values() if not task.future.done()]:
            self._fail(task, FarmError(reason))
