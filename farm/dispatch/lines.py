"""The driver's end of its lines to the jobs that run on workers. A line carries bytes, in order, both ways."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class _Line:
    node: str
    hear: Callable[[bytes], None]
    cut: Callable[[str], None]


class Lines:
    """A call through Ray costs a millisecond, so all that is said to a node in one turn of the loop goes together."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send, self._numbers = send, itertools.count()
        self._open: dict[int, _Line] = {}
        self._unsent: dict[str, list[tuple[int, bytes]]] = {}

    def open(self, node: str, hear: Callable[[bytes], None], cut: Callable[[str], None]) -> int:
        """The first bytes on a line start a process at its other end. `cut` gets the reason if that is lost."""
        self._open[line := next(self._numbers)] = _Line(node, hear, cut)
        return line

    def say(self, line: int, data: bytes) -> None:
        if line in self._open:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._flush)
            self._unsent.setdefault(self._open[line].node, []).append((line, data))

    def close(self, line: int, *, has_ended: bool = False) -> None:
        """Ends the process, unless it is known to have ended."""
        if not has_ended:
            self.say(line, b"")
        self._open.pop(line, None)

    def heard(self, parts: Iterable[tuple[int, bytes]]) -> None:
        for line, data in parts:
            if line in self._open and data:
                self._open[line].hear(data)
            elif line in self._open:
                self._open.pop(line).cut("its process ended")

    def cut(self, node: str, reason: str) -> None:
        for line in [line for line, each in self._open.items() if each.node == node]:
            self._open.pop(line).cut(reason)

    def _flush(self) -> None:
        while self._unsent:
            node, parts = self._unsent.popitem()
            self._send(tell=node, parts=parts)
