"""Shows a build's events on stderr."""

import contextlib
import sys
from collections.abc import Iterator

from farm.cli.text import printable
from farm.events import Event, JobEnded, Listener, Notice, ShardEnded


@contextlib.contextmanager
def progress(*, quiet: bool) -> Iterator[Listener]:
    def show(event: Event) -> None:
        match event:
            case Notice(message, is_warning=True):
                line = f"warning: {message}"
            case JobEnded(job, error) if error:
                line = f"error: {job}: {error}"
            case Notice(message) if not quiet:
                line = message
            case ShardEnded(job, shard, nodes, outcome) if not quiet and outcome != "cached":
                line = f"{job}: shard {shard[:12]} ({nodes} nodes): {outcome}"
            case _:
                return
        print(printable(line), file=sys.stderr)

    yield show
