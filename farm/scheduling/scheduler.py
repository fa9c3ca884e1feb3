"""Match queued tasks to idle slots. The caller reports events, and starts what `assign` returns."""

import bisect
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from farm.scheduling.ranges import scheduling_ranges

# Costs are estimates, so a task is taken to outlast the backlog if it would at this many times its cost.
_ESTIMATE_MARGIN = 2


@dataclass(frozen=True)
class Assignment:
    slot: str
    task: str


@dataclass(eq=False)
class _Task:
    name: str
    cost: float
    arrival: int
    is_urgent: bool
    jobs: set[str] = field(default_factory=set)
    is_running: bool = False
    times_passed_over: int = 0


class _Queue:
    """Tasks by cost, then by arrival. Unlike a heap, it keeps no trace of a task that was removed."""

    def __init__(self) -> None:
        self.tasks: list[_Task] = []

    @staticmethod
    def _rank(task: _Task) -> tuple[float, int]:
        return task.cost, -task.arrival

    def add(self, task: _Task) -> None:
        bisect.insort(self.tasks, task, key=self._rank)

    def remove(self, task: _Task) -> None:
        del self.tasks[bisect.bisect_left(self.tasks, self._rank(task), key=self._rank)]

    def longest(self) -> _Task:
        return self.tasks[-1]


@dataclass(eq=False)
class _Job:
    queue: _Queue = field(default_factory=_Queue)
    urgent: set[_Task] = field(default_factory=set)
    running: set[_Task] = field(default_factory=set)
    range_width: int = 1


class Scheduler:
    """Shares slots among jobs by scheduling ranges. The same calls always give the same assignments."""

    def __init__(self, min_slots_per_job: int = 1) -> None:
        self._min_slots_per_job = min_slots_per_job
        self._slots: dict[str, _Task | None] = {}
        self._idle: dict[str, None] = {}
        self._jobs: dict[str, _Job] = {}
        self._tasks: dict[str, _Task] = {}
        self._queue = _Queue()
        self._urgent: OrderedDict[_Task, None] = OrderedDict()
        self._queued_cost = 0.0
        self._arrivals = itertools.count()
        # Each slot's own jobs, oldest first; None from a change of slots or jobs until it is next needed.
        self._owners: dict[str, list[_Job]] | None = None

    @property
    def backlog(self) -> int:
        """How many tasks wait for a slot."""
        return len(self._queue.tasks) + len(self._urgent)

    @property
    def idle_slots(self) -> int:
        return len(self._idle)

    def add_slot(self, slot: str) -> None:
        if slot in self._slots:
            raise ValueError(f"slot {slot!r} was already added")
        self._slots[slot] = self._idle[slot] = self._owners = None

    def remove_slot(self, slot: str) -> str | None:
        """Forget the slot and the task that it was running, which is returned for the caller to resubmit."""
        task = self._task_on(slot)
        if task is not None:
            self.finish(slot)
        del self._slots[slot], self._idle[slot]
        self._owners = None
        return None if task is None else task.name

    def open_job(self, job: str) -> None:
        """Add a job, younger than all that are open."""
        if job in self._jobs:
            raise ValueError(f"job {job!r} is already open")
        self._jobs[job] = _Job()
        self._owners = None

    def close_job(self, job: str) -> None:
        """Forget the job, and its queued tasks that no other job wants. Running tasks keep their slots."""
        closed = self._job(job)
        del self._jobs[job]
        self._owners = None
        for task in (*closed.queue.tasks, *closed.urgent, *closed.running):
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
            wanted = self._tasks[task] = _Task(task, cost, next(self._arrivals), is_urgent)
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
            owner.queue.add(wanted)
        wanted.jobs.add(job)

    def assign(self) -> list[Assignment]:
        """Start tasks until no slot is idle or no task is queued."""
        assignments = []
        while self._urgent and self._idle:
            assignments.append(self._start(next(iter(self._idle)), next(iter(self._urgent))))
        for slot in list(self._idle) if self.backlog else ():
            if not self.backlog:
                break
            if (job := self._neediest_owner(slot)) is not None:
                assignments.append(self._start(slot, self._next_task(job)))
        # Slots steal only now, so that none takes a task from under an idle slot of the task's own job.
        for job in self._jobs.values():
            if not (self._idle and self._queue.tasks):
                break
            while self._idle and job.queue.tasks:
                assignments.append(self._start(next(iter(self._idle)), self._next_task(job)))
        return assignments

    def finish(self, slot: str) -> None:
        """Free the slot and forget its task, whether that succeeded or failed."""
        task = self._task_on(slot)
        if task is None:
            raise ValueError(f"slot {slot!r} is running nothing")
        for job in task.jobs:
            self._jobs[job].running.remove(task)
        del self._tasks[task.name]
        self._slots[slot] = self._idle[slot] = None

    def _neediest_owner(self, slot: str) -> _Job | None:
        """Of the slot's own jobs with queued tasks, the oldest of those that fill least of their range."""
        neediest, least_filled = None, math.inf
        for job in self._owners_by_slot()[slot]:
            if job.queue.tasks and (filled := len(job.running) / job.range_width) < least_filled:
                neediest, least_filled = job, filled
                if not job.running:
                    break
        return neediest

    def _next_task(self, job: _Job) -> _Task:
        """The job's longest task, unless some longer one would otherwise be left running alone at the end.

        A task gives way only so often, or a steady supply of long tasks could starve it.
        """
        own, longest = job.queue.longest(), self._queue.longest()
        other_slots = len(self._slots) - 1
        outlasts_backlog = _ESTIMATE_MARGIN * longest.cost * other_slots > self._queued_cost
        all_start_now = self.backlog <= self.idle_slots
        may_give_way = longest.cost > own.cost and own.times_passed_over < len(self._slots)
        if outlasts_backlog and may_give_way and not all_start_now:
            own.times_passed_over += 1
            return longest
        return own

    def _start(self, slot: str, task: _Task) -> Assignment:
        self._dequeue(task)
        task.is_running = True
        for job in task.jobs:
            self._jobs[job].running.add(task)
        self._slots[slot] = task
        del self._idle[slot]
        return Assignment(slot, task.name)

    def _dequeue(self, task: _Task) -> None:
        if task.is_urgent:
            del self._urgent[task]
            for job in task.jobs:
                self._jobs[job].urgent.remove(task)
            return
        self._queue.remove(task)
        # An empty queue sheds the rounding errors of the running sum.
        self._queued_cost = self._queued_cost - task.cost if self._queue.tasks else 0.0
        for job in task.jobs:
            self._jobs[job].queue.remove(task)

    def _owners_by_slot(self) -> dict[str, list[_Job]]:
        if self._owners is None:
            owners: list[list[_Job]] = [[] for _ in self._slots]
            ranges = scheduling_ranges(len(self._jobs), len(self._slots), self._min_slots_per_job)
            for job, positions in zip(self._jobs.values(), ranges, strict=True):
                job.range_width = len(positions)
                for position in positions:
                    owners[position].append(job)
            self._owners = dict(zip(self._slots, owners, strict=True))
        return self._owners

    def _job(self, job: str) -> _Job:
        if job not in self._jobs:
            raise ValueError(f"job {job!r} is not open")
        return self._jobs[job]

    def _task_on(self, slot: str) -> _Task | None:
        if slot not in self._slots:
            raise ValueError(f"there is no slot {slot!r}")
        return self._slots[slot]
