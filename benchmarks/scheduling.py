"""Simulate a large batch on 8 to 1,024 slots, from the task times that real builds measured and the driver's costs.

    python -m benchmarks.scheduling build/report.json ... --job-ms MS --task-ms MS

Every job of the batch is drawn from the reports' jobs, with tasks of its own, and all arrive at once.
Exits 1 if the farm's scheduler ends a batch more than 15% after its lower bound.
"""

import argparse
import heapq
import itertools
import json
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from farm.scheduling import Assignment, Scheduler

SLOT_COUNTS = (8, 16, 32, 64, 128, 256, 512, 1024)
MOST_OVER_BOUND = 1.15
_OPEN_JOBS_PER_SLOT = 2
_LEAST_OPEN_JOBS = 4


@dataclass(frozen=True)
class Task:
    seconds: float
    estimate: float
    is_urgent: bool


Job = list[list[Task]]
"""Its stages. The tasks of one may run together, once all of the stage before have ended."""


@dataclass(frozen=True)
class Driver:
    """In seconds. It does one thing at a time, and its relay's work is counted as its own."""

    for_job: float
    """All that a job costs but for sending its tasks and taking their answers."""
    for_task: float

    def cost_of(self, job: Job) -> float:
        return self.for_job + self.for_task * sum(map(len, job))


class Policy(Protocol):
    def add_slot(self, slot: str) -> None: ...
    def open_job(self, job: str) -> None: ...
    def close_job(self, job: str) -> None: ...
    def submit(self, job: str, task: str, cost: float, *, is_urgent: bool) -> None: ...
    def assign(self) -> list[Assignment]: ...
    def finish(self, slot: str) -> None: ...


class FirstCome:
    """Every free slot goes to the oldest job that has work, for its longest task."""

    def __init__(self) -> None:
        self._idle: list[str] = []
        self._queues: dict[str, list[tuple[float, str]]] = {}
        self._running: dict[str, int] = {}
        self._job_on: dict[str, str] = {}

    def _choose_job(self) -> str:
        return next(iter(self._queues))

    def add_slot(self, slot: str) -> None:
        self._idle.append(slot)

    def open_job(self, job: str) -> None:
        self._running[job] = 0

    def close_job(self, job: str) -> None:
        del self._running[job]

    def submit(self, job: str, task: str, cost: float, *, is_urgent: bool) -> None:
        heapq.heappush(self._queues.setdefault(job, []), (-cost, task))

    def assign(self) -> list[Assignment]:
        assignments = []
        while self._idle and self._queues:
            slot, job = self._idle.pop(), self._choose_job()
            assignments.append(Assignment(slot, heapq.heappop(self._queues[job])[1]))
            self._job_on[slot] = job
            self._running[job] += 1
            if not self._queues[job]:
                del self._queues[job]
        return assignments

    def finish(self, slot: str) -> None:
        self._running[self._job_on.pop(slot)] -= 1
        self._idle.append(slot)


class EqualShares(FirstCome):
    """Every free slot goes to the job that holds the fewest, and equals take turns."""

    def _choose_job(self) -> str:
        job = min(self._queues, key=self._running.__getitem__)
        self._queues[job] = self._queues.pop(job)
        return job


POLICIES: dict[str, Callable[[], Policy]] = {
    "ranges": Scheduler,
    "first-come": FirstCome,
    "equal shares": EqualShares,
}


def measured_jobs(reports: Sequence[Path]) -> list[Job]:
    """A task lasts its CPU time, since a slot is one core. Shards that follow one another are a stage.

    A job's own steps that follow one another are one task, since it keeps its slot between them.
    """
    jobs: defaultdict[tuple[Path, str], Job] = defaultdict(list)
    for path in reports:
        for record in sorted(json.loads(path.read_text())["core_usage"]["records"], key=lambda r: r["start"]):
            job, seconds = jobs[path, record["job"]], record["cpu_seconds"]
            task = Task(seconds, seconds, is_urgent=not record["shard"])
            if not job or task.is_urgent != job[-1][0].is_urgent:
                job.append([task])
            elif task.is_urgent:
                job[-1] = [Task(seconds := seconds + job[-1][0].seconds, seconds, is_urgent=True)]
            else:
                job[-1].append(task)
    return list(jobs.values())


def draw_batch(measured: list[Job], jobs: int, estimate_error: float, seed: int) -> list[Job]:
    rng = random.Random(seed)

    def blurred(task: Task) -> Task:
        return replace(task, estimate=task.seconds * rng.lognormvariate(0, estimate_error))

    return [[list(map(blurred, stage)) for stage in job] for job in rng.choices(measured, k=jobs)]


def work_of(batch: Sequence[Job]) -> float:
    return sum(task.seconds for job in batch for stage in job for task in stage)


def lower_bound(batch: Sequence[Job], slots: int, driver: Driver) -> float:
    """No schedule ends before its longest job alone, its work spread evenly, or the driver's work."""
    longest = max(sum(max(task.seconds for task in stage) for stage in job) for job in batch)
    return max(longest, work_of(batch) / slots, sum(map(driver.cost_of, batch)))


class Simulation:
    """The driver pays half a job's cost to open it and half to end it, and a task's cost before its slot is free.

    Between any two pieces of work for jobs, it takes all the answers that have come.
    """

    def __init__(self, policy: Policy, batch: Sequence[Job], slots: int, driver: Driver) -> None:
        self._policy, self._driver, self._now = policy, driver, 0.0
        for slot in range(slots):
            policy.add_slot(str(slot))
        self._unopened = deque((str(number), deque(job)) for number, job in enumerate(batch))
        self._slots = slots
        self._with_shards: set[str] = set()
        self._stages: dict[str, deque[list[Task]]] = {}
        self._left: dict[str, int] = {}
        self._queued: dict[str, tuple[str, Task]] = {}
        self._running: list[tuple[float, str, str]] = []
        self._ending: deque[str] = deque()
        self._names = map(str, itertools.count())

    def waits(self) -> list[float]:
        """When each job ends, the earliest first."""
        waits = []
        while self._unopened or self._stages:
            may_open = self._unopened and len(self._stages) < self._jobs_wanted()
            if self._running and (self._running[0][0] <= self._now or not (self._ending or may_open)):
                self._take_answer()
            elif self._ending:
                self._now += self._driver.for_job / 2
                self._policy.close_job(job := self._ending.popleft())
                del self._stages[job]
                self._with_shards.discard(job)
                waits.append(self._now)
            else:
                self._now += self._driver.for_job / 2
                job, self._stages[job] = self._unopened.popleft()
                self._policy.open_job(job)
                self._advance(job)
            for assignment in self._policy.assign():
                job, task = self._queued.pop(assignment.task)
                heapq.heappush(self._running, (self._now + task.seconds, assignment.slot, job))
        return waits

    def _jobs_wanted(self) -> int:
        """As in a build: see `Dispatcher.jobs_wanted`."""
        wanted = len(self._with_shards) + max(self._slots - len(self._queued), 0)
        return max(_LEAST_OPEN_JOBS, min(wanted, _OPEN_JOBS_PER_SLOT * self._slots))

    def _take_answer(self) -> None:
        end, slot, job = heapq.heappop(self._running)
        self._now = max(self._now, end) + self._driver.for_task
        self._policy.finish(slot)
        self._left[job] -= 1
        if not self._left[job]:
            self._advance(job)

    def _advance(self, job: str) -> None:
        if not self._stages[job]:
            self._ending.append(job)
            return
        stage = self._stages[job].popleft()
        self._left[job] = len(stage)
        if not stage[0].is_urgent:
            self._with_shards.add(job)
        for task, name in zip(stage, self._names, strict=False):
            self._queued[name] = job, task
            self._policy.submit(job, name, task.estimate, is_urgent=task.is_urgent)


def compare(batch: Sequence[Job], driver: Driver) -> bool:
    print(
        "| Slots | Lower bound | Ranges' end / bound | Slots busy |",
        " | ".join(map(str.capitalize, POLICIES)),
        "|",
    )
    print("|---" * (4 + len(POLICIES)) + "|")
    within_bound = True
    for slots in SLOT_COUNTS:
        waits = {
            name: Simulation(policy(), batch, slots, driver).waits() for name, policy in POLICIES.items()
        }
        bound, end = lower_bound(batch, slots, driver), waits["ranges"][-1]
        within_bound &= end / bound <= MOST_OVER_BOUND
        cells = " | ".join(f"{statistics.mean(times):.1f} / {times[-1]:.1f}" for times in waits.values())
        busy = work_of(batch) / (slots * end)
        print(f"| {slots:,} | {bound:.1f} | {end / bound:.3f} | {busy:.0%} | {cells} |", flush=True)
    return within_bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, metavar="report.json")
    parser.add_argument("--jobs", type=int, default=1000, help="jobs in the simulated batch")
    parser.add_argument(
        "--job-ms",
        type=float,
        required=True,
        help="all that a job costs the driver and its relay, from benchmarks.driver_cost",
    )
    parser.add_argument(
        "--task-ms",
        type=float,
        required=True,
        help="the part of that which each task costs, from benchmarks.task_cost",
    )
    parser.add_argument(
        "--estimate-error",
        type=float,
        default=0.0,
        help="the schedulers see each time multiplied by a log-normal factor with this sigma",
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {arguments.jobs}")
    try:
        measured = measured_jobs(arguments.reports)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected the report.json of a build, with core_usage.records: {error!r}")
    if not measured:
        parser.error("these builds compiled nothing; build with an empty --cache")

    batch = draw_batch(measured, arguments.jobs, arguments.estimate_error, arguments.seed)
    tasks, work = sum(len(stage) for job in batch for stage in job) / len(batch), work_of(batch) / len(batch)
    if not 0 <= arguments.task_ms * tasks <= arguments.job_ms:
        parser.error(f"--job-ms includes a job's {tasks:.1f} tasks, so it cannot be less than they cost")
    driver = Driver((arguments.job_ms - arguments.task_ms * tasks) / 1000, arguments.task_ms / 1000)
    print(f"Simulated: {len(batch)} jobs, each of {tasks:.1f} tasks and {work:.2f} s of work on average.")
    if arguments.job_ms:
        print(f"The driver becomes the limit at {1000 * work / arguments.job_ms:.0f} slots.")
    print("Jobs' mean / worst waiting, in seconds.\n")
    if not compare(batch, driver):
        raise SystemExit(f"a batch ended more than {MOST_OVER_BOUND - 1:.0%} after its lower bound")


if __name__ == "__main__":
    main()
