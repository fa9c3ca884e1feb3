"""Ties a process's life to another's, so that even kill -9 leaves nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# In a subshell, because a Ray worker that exits kills its own children first.
_GUARD = '(read -r group; read -r _ || { kill -9 "-$group"; rm -rf -- "$0"; }); exit'


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def has_exited(child: int) -> bool:
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


@contextlib.contextmanager
def guard(folder: str) -> Iterator[Callable[[], None]]:
    """Yields a function for a forked leader of a process group to call.

    If this process dies within the block, that group is killed and `folder` is removed.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, folder], stdin=subprocess.PIPE, bufsize=0, process_group=0
    ) as shell:
        assert shell.stdin is not None
        tell = shell.stdin.write

        def enlist() -> None:
            tell(b"%d\n" % os.getpid())

        try:
            yield enlist
        finally:
            with contextlib.suppress(BrokenPipeError):
                tell(b"\n\n")
