"""Ties a process's life to another's, so that even kill -9 leaves nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextlib.contextmanager
def guarded_group(folder: str) -> Iterator[int]:
    """A process group that ends with the block. If this process dies first, `folder` goes too."""
    script = 'read -r _; rm -rf -- "$0"; kill -9 0'
    with subprocess.Popen(["/bin/sh", "-c", script, folder], stdin=subprocess.PIPE, process_group=0) as guard:
        try:
            yield guard.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(guard.pid, signal.SIGKILL)
