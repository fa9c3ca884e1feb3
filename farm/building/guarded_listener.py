"""Carries a listener's exception to the caller of the build.

Events are sent from timers and background tasks, where an exception would be lost and the build would hang,
and from within jobs, where it would pass for the job's own failure.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from farm.events import Event, Listener

T = TypeVar("T")


class GuardedListener:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._raised: BaseException | None = None
        self._work: asyncio.Task[Any] | None = None

    def __call__(self, event: Event) -> None:
        """Never raises."""
        if self._raised is not None:
            return
        try:
            self._listener(event)
        except BaseException as error:
            self._raised = error
            if self._work is not None:
                self._work.get_loop().call_soon_threadsafe(self._work.cancel)

    async def during(self, work: Coroutine[Any, Any, T]) -> T:
        """If the listener raises, `work` is cancelled, and that exception is raised once it has ended."""
        self._work = task = asyncio.create_task(work)
        try:
            result = await task
        except BaseException:
            if self._raised is None:
                raise
        if self._raised is not None:
            raise self._raised
        return result
