"""A node's end of the lines to the driver. It lives in a Ray actor that holds no CPU, and gives each line a process.

The processes are forked from one that has paid for their imports. They end when their line does, so none outlives
its build, however that ends.
"""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack

_COMMAND = (sys.executable, "-P", "-m", "farm.building.away.process")
_READ_BYTES = 1 << 22
_SECONDS_TO_GATHER = 0.001
"""More often follows at once, such as the end of the line after its last words."""


class Workshop:
    def __init__(self, command: tuple[str, ...] = _COMMAND) -> None:
        self._door, theirs = socket.socketpair()
        with theirs:
            self._parent = subprocess.Popen(command, stdin=theirs.fileno())
        self._lines: dict[int, tuple[socket.socket, ThreadPoolExecutor]] = {}
        self._ended: set[int] = set()
        self._early: dict[int, bytes] = {}
        self._next = 0
        self._heard: list[tuple[int, bytes]] = []
        self._changed = threading.Condition()

    def exchange(self, number: int, told: bytes, waits: bool) -> bytes | None:
        """Takes the driver's parts, and if it `waits`, gives the processes'. Each part is a line and its bytes.

        Ray may run calls in any order, so they have numbers. Empty bytes end a line.
        """
        with self._changed:
            self._early[number] = told
            while self._next in self._early:
                for line, data in msgpack.unpackb(self._early.pop(self._next)):
                    self._tell(line, data)
                self._next += 1
            if not waits:
                return None
            self._changed.wait_for(lambda: self._heard)
            self._changed.wait_for(lambda: False, _SECONDS_TO_GATHER)
            heard, self._heard = self._heard, []
        packed: bytes = msgpack.packb(heard)
        return packed

    def _tell(self, line: int, data: bytes) -> None:
        if line in self._ended:
            return
        if line not in self._lines:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.suppress(OSError):  # With no parent, the line ends at once.
                socket.send_fds(self._door, [b"."], [theirs.fileno()])
            # A thread of its own, so that a process which is slow to read holds up no other.
            self._lines[line] = ours, ThreadPoolExecutor(1)
            threading.Thread(target=self._listen, args=(line, ours), daemon=True).start()
        ours, writer = self._lines[line]
        writer.submit(ours.sendall, data) if data else writer.submit(ours.shutdown, socket.SHUT_WR)

    def _listen(self, line: int, ours: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := ours.recv(_READ_BYTES):
                with self._changed:
                    self._heard.append((line, data))
                    self._changed.notify()
        with self._changed:
            _, writer = self._lines.pop(line)
            self._ended.add(line)
            writer.submit(ours.close)
            writer.shutdown(wait=False)
            self._heard.append((line, b""))
            self._changed.notify()
