"""Shows a build's events on stderr: as live bars on a terminal, and as plain lines elsewhere."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from farm import events
from farm.cli.streams import printable, tell
from farm.cli.tally import Tally
from farm.reporting.text import counted

_PATIENCE_SECONDS = 0.4
"""A build that ends sooner draws nothing, and never imports rich."""
_FRAME_SECONDS = 0.125


@contextlib.contextmanager
def progress(*, quiet: bool, live: bool = True) -> Iterator[events.Listener]:
    """`live` is off when others write to stderr too."""
    if quiet:
        yield lambda event: _tell_any(_problem(event))
    elif live and sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("CI"):
        with contextlib.closing(_LiveProgress()) as display:
            yield display.listen
    else:
        tally = Tally()

        def listen(event: events.Event) -> None:
            tally.count(event)
            _tell_any(_problem(event) or _step(event, tally))

        yield listen


class _LiveProgress:
    """Draws from a thread of its own, so that the driver's loop never waits for the terminal."""

    def __init__(self) -> None:
        self._tally, self._lock, self._closed = Tally(), threading.Lock(), threading.Event()
        self._messages: list[str] = []
        self._thread = threading.Thread(target=self._draw, name="progress", daemon=True)
        self._thread.start()

    def listen(self, event: events.Event) -> None:
        with self._lock:
            self._tally.count(event)
            if message := _problem(event):
                self._messages.append(message)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._flush(tell)

    def _draw(self) -> None:
        if self._closed.wait(_PATIENCE_SECONDS):
            return
        from farm.cli.bars import Bars

        with contextlib.suppress(OSError), Bars() as bars:  # The terminal may go away.
            while not self._closed.is_set():
                self._flush(bars.print_above)
                with self._lock:
                    bars.update(self._tally)
                bars.refresh()
                self._closed.wait(_FRAME_SECONDS)

    def _flush(self, write: Callable[[str], None]) -> None:
        with self._lock:
            messages, self._messages = self._messages, []
        if messages:
            write("\n".join(messages))


def _problem(event: events.Event) -> str | None:
    match event:
        case events.Notice(message, is_warning=True):
            return f"warning: {message}"
        case events.JobEnded(job, error) if error:
            return f"error: {printable(job)}: {error}"
    return None


def _step(event: events.Event, tally: Tally) -> str | None:
    match event:
        case events.Notice(message):
            return message
        case events.ShardEnded(job, shard, nodes, outcome) if outcome != "cached" and job in tally.open_jobs:
            own = tally.open_jobs[job]
            what = f"shard {shard[:12]} ({counted(nodes, 'node')}): {outcome.replace('_', ' ')}"
            return printable(f"{job}: [{own.ended}/{own.found}] {what}")
        case events.JobEnded(job) if tally.jobs > 1:
            return printable(f"{job}: done, {tally.ended_jobs:,} of {tally.jobs:,} jobs")
    return None


def _tell_any(message: str | None) -> None:
    if message:
        tell(message)
