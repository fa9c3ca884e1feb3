"""Where a build stands, as its events tell it."""

import time
from collections import Counter
from dataclasses import dataclass, field

from farm import events


@dataclass
class OpenJob:
    found: int = 0
    ended: int = 0
    since: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class RunningTask:
    job: str
    label: str
    since: float = field(default_factory=time.monotonic)


@dataclass
class Tally:
    jobs: int = 0
    ended_jobs: int = 0
    failed_jobs: int = 0
    open_jobs: dict[str, OpenJob] = field(default_factory=dict)
    tasks: dict[str, RunningTask] = field(default_factory=dict)
    """By slot, the oldest first."""
    outcomes: Counter[str] = field(default_factory=Counter)
    since: float = field(default_factory=time.monotonic)

    def count(self, event: events.Event) -> None:
        match event:
            case events.BuildStarted(jobs):
                self.jobs = jobs
            case events.JobStarted(job):
                self.open_jobs[job] = OpenJob()
            case events.JobEnded(job, error):
                self.open_jobs.pop(job, None)
                self.ended_jobs += 1
                self.failed_jobs += error is not None
            case events.ShardsFound(job, count) if job in self.open_jobs:
                self.open_jobs[job].found += count
            case events.ShardEnded(job, outcome=outcome) if job in self.open_jobs:
                self.open_jobs[job].ended += 1
                self.outcomes[outcome] += 1
            case events.TaskStarted(job, slot, label):
                self.tasks[slot] = RunningTask(job, label)
            case events.TaskEnded(slot):
                self.tasks.pop(slot, None)
