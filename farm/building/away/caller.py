"""A job's calls to the driver. Each is [ticket, verb, *arguments], and each answer [ticket, trouble, value]."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import msgpack

from farm.building.away.commission import Trouble

_SECONDS_TO_GATHER = 0.003
LATER = 5.0
"""Seconds within which to say what nobody waits for."""


class Caller:
    """All that is said between two waits goes together, since each message costs the driver a call through Ray."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer, self._loop = writer, asyncio.get_running_loop()
        self._tickets, self._unsent = itertools.count(), bytearray()
        self._timer: asyncio.TimerHandle | None = None
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self.on_slot: Callable[[bytes], None] = lambda _: None
        """For one that the driver lends unasked."""

    def ask(self, verb: str, *arguments: object, within: float = _SECONDS_TO_GATHER) -> asyncio.Future[Any]:
        self._waiting[ticket := next(self._tickets)] = answer = self._loop.create_future()
        self._say([ticket, verb, *arguments], within)
        return answer

    def ask_from_thread(self, verb: str, *arguments: object) -> Any:
        async def ask() -> Any:
            return await self.ask(verb, *arguments, within=0)

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()

    def tell(self, verb: str, *arguments: object, within: float = _SECONDS_TO_GATHER) -> None:
        """It has no answer."""
        self._say([None, verb, *arguments], within)

    async def finish(self) -> None:
        self.flush()
        self._writer.transport.set_write_buffer_limits(0)
        await self._writer.drain()
        self._writer.write_eof()

    def answered(self, ticket: int | None, trouble: bytes | None, value: Any) -> None:
        if ticket is None:
            self.on_slot(value)
        elif not (answer := self._waiting.pop(ticket)).cancelled():
            answer.set_exception(Trouble.unpack(trouble).error()) if trouble else answer.set_result(value)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._writer.write(bytes(self._unsent))
        self._timer, self._unsent = None, bytearray()

    def _say(self, message: list[object], within: float) -> None:
        """It goes after that many seconds, or with something else before."""
        self._unsent += msgpack.packb(message)
        due = self._loop.time() + within
        if self._timer is None or due < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self.flush)
