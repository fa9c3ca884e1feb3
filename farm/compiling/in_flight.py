"""Bounds how many things are in flight, and so the driver's memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable


class InFlight:
    """It widens with the farm."""

    def __init__(self, width: Callable[[], int]) -> None:
        self._width, self._inside = width, 0
        self._door, self._left = asyncio.Lock(), asyncio.Event()

    async def enter(self) -> None:
        async with self._door:
            while self._inside >= self._width():
                self._left.clear()
                await self._left.wait()
            self._inside += 1

    def leave(self) -> None:
        self._inside -= 1
        self.look_again()

    def look_again(self) -> None:
        self._left.set()

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        await self.enter()
        try:
            yield
        finally:
            self.leave()
