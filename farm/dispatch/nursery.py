"""Forks the private Ray's workers from one process that has already paid for their imports."""

import ast
import contextlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from workers.host.lifetime import die_with_parent
from workers.host.watchdog import watchdog

RunWorker = Callable[[Sequence[str]], None]

# Ray runs this in place of a worker. A worker registers under its own pid, so Ray still controls it.
# It uses only modules written in C, since importing `json` or `socket` takes longer than Python's start.
_ASK_FOR_WORKER = """
import _socket, posix, sys
nursery = _socket.socket(_socket.AF_UNIX)
nursery.connect(sys.argv[1])
nursery.sendall(ascii((sys.argv[2:], posix.environ)).encode())
"""


class Nursery:
    """To be made before Ray starts any thread or opens any connection."""

    def __init__(self, folder: Path, closing: Sequence[int], run_worker: RunWorker) -> None:
        """`closing` are descriptors that no worker should hold open."""
        self._stub = folder / "ask_for_worker.py"
        self._socket = folder / "nursery"
        self._stub.write_text(_ASK_FOR_WORKER)
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(str(self._socket))
            door.listen(socket.SOMAXCONN)
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    for descriptor in closing:
                        os.close(descriptor)
                    _serve(door, run_worker)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(1)

    @property
    def command(self) -> list[str]:
        """To be followed by the worker's script and its arguments."""
        return [sys.executable, "-I", "-S", str(self._stub), str(self._socket)]


def _serve(door: socket.socket, run_worker: RunWorker) -> NoReturn:
    from workers.entry import warm_up

    die_with_parent()
    # Each worker then meets the error for itself, and reports it. With no workers, Ray would wait for ever.
    with contextlib.suppress(Exception):
        warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    while True:
        caller, _ = door.accept()
        with caller, caller.makefile("rb") as request:
            arguments, environment = ast.literal_eval(request.read().decode())
        if os.fork() == 0:
            door.close()
            _be_worker(run_worker, arguments, environment)


def _be_worker(run_worker: RunWorker, arguments: list[str], environment: dict[bytes, bytes]) -> NoReturn:
    os.setpgid(0, 0)  # Ray ends a worker's whole process group.
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environb.update(environment)
    watchdog()
    run_worker(arguments)
    os._exit(0)
