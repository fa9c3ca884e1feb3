"""Draws a build's tally with rich. However large the build, a frame fits the terminal."""

import itertools
import time
from collections.abc import Iterator
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from farm.cli.streams import printable
from farm.cli.tally import OpenJob, RunningTask, Tally
from farm.reporting.text import counted

_MOST_ROWS = 20

Row = tuple[RenderableType, RenderableType, RenderableType, RenderableType]


class Bars:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        self._live.start()
        self._console.show_cursor()  # A build that is killed could not bring it back.
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def print_above(self, message: str) -> None:
        self._console.print(Text("\n".join(map(printable, message.split("\n")))), soft_wrap=True)

    def update(self, tally: Tally) -> None:
        self._live.update(frame(tally, *self._console.size))

    def refresh(self) -> None:
        self._live.refresh()


def frame(tally: Tally, width: int, height: int) -> RenderableType:
    """The whole batch, then the oldest jobs, then the shards that have been on a worker longest."""
    room = max(min(height - 3, _MOST_ROWS), 0)
    jobs = min(len(tally.open_jobs), max(room - len(tally.tasks), room // 2))
    tasks = min(len(tally.tasks), room - jobs)
    table = Table.grid(
        Column(width=width // 5, no_wrap=True),
        Column(width=width // 6),
        Column(ratio=1, no_wrap=True),
        Column(width=6, justify="right", no_wrap=True),
        padding=(0, 1),
        expand=True,
    )
    for name, job in itertools.islice(tally.open_jobs.items(), jobs):
        table.add_row(*_job(name, job))
    for slot, task in itertools.islice(tally.tasks.items(), tasks):
        table.add_row(*_task(slot, task))
    hidden = {"more job": len(tally.open_jobs) - jobs, "more busy slot": len(tally.tasks) - tasks}
    rest = " and ".join(counted(number, noun) for noun, number in hidden.items() if number)
    return Group(_heading(tally), table, *([_text(rest, "dim")] if rest else []))


def _heading(tally: Tally) -> Text:
    def parts() -> Iterator[str]:
        yield f"{tally.ended_jobs:,}/{counted(tally.jobs, 'job')}"
        if tally.failed_jobs:
            yield f"{tally.failed_jobs:,} failed"
        yield f"{counted(tally.outcomes['compiled'], 'shard')} compiled"
        yield f"{tally.outcomes['cached']:,} cached"
        yield _elapsed(tally.since)

    return _text(", ".join(parts()), "bold")


def _job(name: str, job: OpenJob) -> Row:
    shards = f"{job.ended}/{counted(job.found, 'shard')}"
    state = (
        "reading the model" if not job.found else shards if job.ended < job.found else f"{shards}, merging"
    )
    bar = ProgressBar(job.found or 1, job.ended, complete_style="cyan", finished_style="green")
    return _text(name), bar, _text(state), _text(_elapsed(job.since), "dim")


def _task(slot: str, task: RunningTask) -> Row:
    """The compiler does not say how far it is, so this bar only pulses."""
    bar = ProgressBar(None, pulse_style="cyan")
    return (
        _text(slot, "dim"),
        bar,
        _text(f"{task.job}: {task.label}", "dim"),
        _text(_elapsed(task.since), "dim"),
    )


def _elapsed(since: float) -> str:
    return "{}:{:02}".format(*divmod(int(time.monotonic() - since), 60))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")
