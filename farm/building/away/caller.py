"""A job's calls to the driver. Each is [ticket, verb, *arguments], and each answer [ticket, trouble, value]."""

import asyncio
import itertools
from typing import Any

import msgpack

from farm.building.away.commission import Trouble

_MOST_DELAY_SECONDS = 2


class Caller:
    """All that is said between two waits goes together, since each message costs the driver a call through Ray."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer, self._loop = writer, asyncio.get_running_loop()
        self._tickets, self._unsent = itertools.count(), bytearray()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, verb: str, *arguments: object) -> Any:
        self._waiting[ticket := next(self._tickets)] = answer = self._loop.create_future()
        self._unsent += msgpack.packb([ticket, verb, *arguments])
        self.hurry()
        return await answer

    def ask_from_thread(self, verb: str, *arguments: object) -> Any:
        return asyncio.run_coroutine_threadsafe(self.ask(verb, *arguments), self._loop).result()

    def tell(self, verb: str, *arguments: object) -> None:
        """It has no answer, and goes with the next call."""
        if not self._unsent:
            self._loop.call_later(_MOST_DELAY_SECONDS, self._flush)
        self._unsent += msgpack.packb([None, verb, *arguments])

    def hurry(self) -> None:
        self._loop.call_later(0.001, self._flush)

    async def finish(self) -> None:
        self._flush()
        self._writer.transport.set_write_buffer_limits(0)
        await self._writer.drain()

    def answered(self, ticket: int, trouble: bytes | None, value: object) -> None:
        if (answer := self._waiting.pop(ticket)).cancelled():
            return
        answer.set_exception(Trouble.unpack(trouble).error()) if trouble else answer.set_result(value)

    def _flush(self) -> None:
        if self._unsent:
            self._writer.write(bytes(self._unsent))
            self._unsent.clear()
