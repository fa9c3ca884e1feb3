"""Ties a process's life to another's, so that even kill -9 leaves nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def has_exited(child: int) -> bool:
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


@contextlib.contextmanager
def guarded_group() -> Iterator[Callable[[], None]]:
    """Yields a function for a forked leader of a process group to call.

    If this process dies within the block, that group is killed.
    """
    with _guard('read -r group; read -r _ || kill -9 "-$group"') as tell:

        def enlist() -> None:
            tell(b"%d\n" % os.getpid())

        yield enlist


@contextlib.contextmanager
def guarded_folder(prefix: str = "farm-") -> Iterator[str]:
    """A temporary folder that is removed even if this process dies within the block, or while it removes it."""
    folder = tempfile.TemporaryDirectory(prefix=prefix)
    # The second try is for files that a command wrote just before it was killed.
    with _guard('read -r _ || rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }', folder.name), folder:
        yield folder.name


@contextlib.contextmanager
def _guard(script: str, *arguments: str) -> Iterator[Callable[[bytes], object]]:
    """Yields a function that writes to the script. It reads two empty lines after the block, and none after a death."""
    # In a subshell, because a Ray worker that exits kills its own children first.
    command = ["/bin/sh", "-c", f"({script}); exit", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, process_group=0) as shell:
        assert shell.stdin is not None
        try:
            yield shell.stdin.write
        finally:
            with contextlib.suppress(BrokenPipeError):
                shell.stdin.write(b"\n\n")
