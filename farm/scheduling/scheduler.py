"""Match queued tasks to idle slots. The caller reports events, and starts what `assign` returns."""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

from farm.scheduling.ranges import scheduling_range

T = TypeVar("T")

# Costs are estimates, so a task is taken to outlast the backlog if it would at this many times its cost.
_ESTIMATE_MARGIN = 2


@dataclass(frozen=True)
class Assignment:
    slot: str
    task: str


@dataclass(eq=False)
class _Queued:
    name: str
    cost: float
    rank: tuple[float, int]
    """The greatest goes first: by cost, and then the earlier."""
    is_urgent: bool
    jobs: set[str] = field(default_factory=set)
    is_running: bool = False
    times_passed_over: int = 0


class _Sorted(Generic[T]):
    """Items with distinct keys, in order. Unlike a heap, it keeps no trace of one that was removed."""

    def __init__(self, key: Callable[[T], Any]) -> None:
        self._key = key
        self.items: list[T] = []

    def place_of(self, item: T) -> int:
        return bisect.bisect_left(self.items, self._key(item), key=self._key)

    def add(self, item: T) -> None:
        bisect.insort(self.items, item, key=self._key)

    def remove(self, item: T) -> None:
        del self.items[self.place_of(item)]


@dataclass(eq=False)
class _Job:
    arrival: int
    queue: _Sorted[_Queued] = field(default_factory=lambda: _Sorted(attrgetter("rank")))
    urgent: set[_Queued] = field(default_factory=set)
    running: set[_Queued] = field(default_factory=set)


@dataclass(eq=False)
class _Slot:
    name: str
    position: int
    task: _Queued | None = None


class Scheduler:
    """Shares slots among jobs by scheduling ranges. The same calls always give the same assignments.

    Slots, jobs and tasks are found by bisection, so a task costs about the same on a farm of any size.
    """

    def __init__(self, min_slots_per_job: int = 1) -> None:
        self._min_slots_per_job = min_slots_per_job
        self._slots: dict[str, _Slot] = {}
        self._idle: _Sorted[_Slot] = _Sorted(attrgetter("position"))
        self._jobs: dict[str, _Job] = {}
        self._by_age: _Sorted[_Job] = _Sorted(attrgetter("arrival"))
        self._needy: _Sorted[_Job] = _Sorted(attrgetter("arrival"))
        """The jobs whose queues are not empty."""
        self._tasks: dict[str, _Queued] = {}
        self._queue: _Sorted[_Queued] = _Sorted(attrgetter("rank"))
        self._urgent: OrderedDict[_Queued, None] = OrderedDict()
        self._queued_cost = 0.0
        self._arrivals = itertools.count()

    @property
    def backlog(self) -> int:
        """How many tasks wait for a slot."""
        return len(self._queue.items) + len(self._urgent)

    @property
    def idle_slots(self) -> int:
        return len(self._idle.items)

    def add_slot(self, slot: str) -> None:
        if slot in self._slots:
            raise ValueError(f"slot {slot!r} was already added")
        self._slots[slot] = added = _Slot(slot, len(self._slots))
        self._idle.add(added)

    def remove_slot(self, slot: str) -> str | None:
        """Forget the slot and the task that it was running, which is returned for the caller to resubmit."""
        task = self._slot(slot).task
        if task is not None:
            self.finish(slot)
        self._idle.remove(self._slots.pop(slot))
        for position, other in enumerate(self._slots.values()):
            other.position = position
        return None if task is None else task.name

    def open_job(self, job: str) -> None:
        """Add a job, younger than all that are open."""
        if job in self._jobs:
            raise ValueError(f"job {job!r} is already open")
        self._jobs[job] = opened = _Job(next(self._arrivals))
        self._by_age.add(opened)

    def close_job(self, job: str) -> None:
        """Forget the job, and its queued tasks that no other job wants. Running tasks keep their slots."""
        closed = self._job(job)
        del self._jobs[job]
        self._by_age.remove(closed)
        if closed.queue.items:
            self._needy.remove(closed)
        for task in (*closed.queue.items, *closed.urgent, *closed.running):
            task.jobs.remove(job)
            if not task.jobs and not task.is_running:
                self._dequeue(task)
                del self._tasks[task.name]

    def submit(self, job: str, task: str, cost: float, *, is_urgent: bool = False) -> None:
        """Say that `job` needs `task`. If that is queued or running already, it runs once, at its first cost.

        `cost` is an estimate of running time, in any one unit. Urgent tasks go ahead of all others,
        whatever their jobs, in the order in which they came.
        """
        owner = self._job(job)
        if not 0 <= cost < math.inf:
            raise ValueError(f"the cost of task {task!r} must be finite and not negative, but is {cost}")
        wanted = self._tasks.get(task)
        if wanted is None:
            wanted = self._tasks[task] = _Queued(task, cost, (cost, -next(self._arrivals)), is_urgent)
            if is_urgent:
                self._urgent[wanted] = None
            else:
                self._queue.add(wanted)
                self._queued_cost += cost
        if wanted.is_running:
            owner.running.add(wanted)
        elif wanted.is_urgent:
            owner.urgent.add(wanted)
        elif job not in wanted.jobs:
            if not owner.queue.items:
                self._needy.add(owner)
            owner.queue.add(wanted)
        wanted.jobs.add(job)

    def assign(self) -> list[Assignment]:
        """Start tasks until no slot is idle or no task is queued."""
        assignments, idle, needy = [], self._idle.items, self._needy.items
        while self._urgent and idle:
            assignments.append(self._start(idle[0], next(iter(self._urgent))))
        position = 0
        while owned := self._next_owned(position):
            slot, job = owned
            assignments.append(self._start(slot, self._next_task(job)))
            position = slot.position
        # Slots steal only now, so that none takes a task from under an idle slot of the task's own job.
        while idle and needy:
            assignments.append(self._start(idle[0], self._next_task(needy[0])))
        return assignments

    def finish(self, slot: str) -> None:
        """Free the slot and forget its task, whether that succeeded or failed."""
        freed = self._slot(slot)
        if freed.task is None:
            raise ValueError(f"slot {slot!r} is running nothing")
        for job in freed.task.jobs:
            self._jobs[job].running.remove(freed.task)
        del self._tasks[freed.task.name]
        freed.task = None
        self._idle.add(freed)

    def _next_owned(self, position: int) -> tuple[_Slot, _Job] | None:
        """The first idle slot from `position` on that is in the range of a job with queued tasks, and that job."""
        idle, needy = self._idle.items, self._needy.items
        while needy and (place := bisect.bisect_left(idle, position, key=attrgetter("position"))) < len(idle):
            slot = idle[place]
            first = bisect.bisect_right(needy, slot.position, key=lambda job: self._range(job).stop)
            if first == len(needy):
                break
            position = self._range(needy[first]).start
            if position <= slot.position:
                return slot, self._neediest_owner(slot, first)
        return None

    def _neediest_owner(self, slot: _Slot, first: int) -> _Job:
        """Of the slot's needy jobs, which start at `first`, the oldest of those that fill least of their range."""
        needy = self._needy.items
        neediest, least_filled = needy[first], math.inf
        for job in map(needy.__getitem__, range(first, len(needy))):
            own = self._range(job)
            if not least_filled or slot.position not in own:
                break
            if (filled := len(job.running) / len(own)) < least_filled:
                neediest, least_filled = job, filled
        return neediest

    def _range(self, job: _Job) -> range:
        older = self._by_age.place_of(job)
        return scheduling_range(older, len(self._jobs), len(self._slots), self._min_slots_per_job)

    def _next_task(self, job: _Job) -> _Queued:
        """The job's longest task, unless some longer one would otherwise be left running alone at the end.

        A task gives way only so often, or a steady supply of long tasks could starve it.
        """
        own, longest = job.queue.items[-1], self._queue.items[-1]
        other_slots = len(self._slots) - 1
        outlasts_backlog = _ESTIMATE_MARGIN * longest.cost * other_slots > self._queued_cost
        all_start_now = self.backlog <= self.idle_slots
        may_give_way = longest.cost > own.cost and own.times_passed_over < len(self._slots)
        if outlasts_backlog and may_give_way and not all_start_now:
            own.times_passed_over += 1
            return longest
        return own

    def _start(self, slot: _Slot, task: _Queued) -> Assignment:
        self._dequeue(task)
        task.is_running = True
        for job in task.jobs:
            self._jobs[job].running.add(task)
        slot.task = task
        self._idle.remove(slot)
        return Assignment(slot.name, task.name)

    def _dequeue(self, task: _Queued) -> None:
        if task.is_urgent:
            del self._urgent[task]
            for job in task.jobs:
                self._jobs[job].urgent.remove(task)
            return
        self._queue.remove(task)
        # An empty queue sheds the rounding errors of the running sum.
        self._queued_cost = self._queued_cost - task.cost if self._queue.items else 0.0
        for owner in map(self._jobs.__getitem__, task.jobs):
            owner.queue.remove(task)
            if not owner.queue.items:
                self._needy.remove(owner)

    def _job(self, job: str) -> _Job:
        if job not in self._jobs:
            raise ValueError(f"job {job!r} is not open")
        return self._jobs[job]

    def _slot(self, slot: str) -> _Slot:
        if slot not in self._slots:
            raise ValueError(f"there is no slot {slot!r}")
        return self._slots[slot]
