"""Simulate a large batch on 8 to 1,024 slots, from the shard times that real builds measured.

    python -m benchmarks.scheduling build/report.json ...

Every job of the batch is drawn from the reports' jobs, with shards of its own, and all arrive at once.
Exits 1 if the farm's scheduler ends a batch more than 15% after its lower bound.
"""

import argparse
import heapq
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from farm.scheduling import Assignment, Scheduler

SLOT_COUNTS = (8, 16, 32, 64, 128, 256, 512, 1024)
MOST_OVER_BOUND = 1.15


@dataclass(frozen=True)
class Shard:
    job: str
    seconds: float
    estimate: float


class Policy(Protocol):
    def add_slot(self, slot: str) -> None: ...
    def open_job(self, job: str) -> None: ...
    def close_job(self, job: str) -> None: ...
    def submit(self, job: str, task: str, cost: float) -> None: ...
    def assign(self) -> list[Assignment]: ...
    def finish(self, slot: str) -> None: ...


class FirstCome:
    """Every free slot goes to the oldest job that has work, for its longest shard."""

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

    def submit(self, job: str, task: str, cost: float) -> None:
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


def measured_jobs(reports: Sequence[Path]) -> list[list[float]]:
    """The CPU seconds that each shard took, by job. A slot is one core."""
    jobs = defaultdict(list)
    for path in reports:
        for record in json.loads(path.read_text())["core_usage"]["records"]:
            jobs[path, record["job"]].append(record["cpu_seconds"])
    return list(jobs.values())


def draw_batch(measured: list[list[float]], jobs: int, estimate_error: float, seed: int) -> dict[str, Shard]:
    rng = random.Random(seed)
    return {
        f"{job}/{index}": Shard(str(job), seconds, seconds * rng.lognormvariate(0, estimate_error))
        for job, times in enumerate(rng.choices(measured, k=jobs))
        for index, seconds in enumerate(times)
    }


def lower_bound(batch: dict[str, Shard], slots: int) -> float:
    """No schedule ends before the longest shard, or before the work would if it were spread evenly."""
    seconds = [shard.seconds for shard in batch.values()]
    return max(*seconds, sum(seconds) / slots)


def simulate(policy: Policy, batch: dict[str, Shard], slots: int) -> list[float]:
    """How long each job waits for its last shard to end, shortest wait first."""
    for slot in range(slots):
        policy.add_slot(str(slot))
    shards_left: defaultdict[str, int] = defaultdict(int)
    for task, shard in batch.items():
        if shard.job not in shards_left:
            policy.open_job(shard.job)
        shards_left[shard.job] += 1
        policy.submit(shard.job, task, shard.estimate)

    now = 0.0
    running: list[tuple[float, str, str]] = []
    waits = []
    for _ in batch:
        for assignment in policy.assign():
            shard = batch[assignment.task]
            heapq.heappush(running, (now + shard.seconds, assignment.slot, shard.job))
        now, freed, job = heapq.heappop(running)
        policy.finish(freed)
        shards_left[job] -= 1
        if not shards_left[job]:
            policy.close_job(job)
            waits.append(now)
    return waits


def compare(batch: dict[str, Shard]) -> bool:
    print("| slots | lower bound | ranges' end / bound |", " | ".join(POLICIES), "| ranges' CPU per shard |")
    print("|---" * (4 + len(POLICIES)) + "|")
    within_bound = True
    for slots in SLOT_COUNTS:
        waits, cpu_seconds = {}, {}
        for name, policy in POLICIES.items():
            start = time.process_time()
            waits[name] = simulate(policy(), batch, slots)
            cpu_seconds[name] = time.process_time() - start
        bound = lower_bound(batch, slots)
        over_bound = waits["ranges"][-1] / bound
        within_bound &= over_bound <= MOST_OVER_BOUND
        cells = " | ".join(f"{statistics.mean(times):.1f} / {times[-1]:.1f}" for times in waits.values())
        cpu_ms = 1000 * cpu_seconds["ranges"] / len(batch)
        print(f"| {slots} | {bound:.1f} | {over_bound:.3f} | {cells} | {cpu_ms:.2f} ms |", flush=True)
    return within_bound


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay measured shard times through the scheduler.")
    parser.add_argument("reports", nargs="+", type=Path, metavar="report.json")
    parser.add_argument("--jobs", type=int, default=1000, help="jobs in the simulated batch")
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
    times = [seconds for job in measured for seconds in job]
    print(
        f"Measured: {len(times)} shards of {len(measured)} jobs, {min(times):.1f} to {max(times):.1f} s each."
    )
    print(
        f"Simulated: {len(batch)} shards of {arguments.jobs} jobs. Jobs' mean / worst waiting, in seconds.\n"
    )
    if not compare(batch):
        raise SystemExit(f"a batch ended more than {MOST_OVER_BOUND - 1:.0%} after its lower bound")


if __name__ == "__main__":
    main()
