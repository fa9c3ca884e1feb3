"""The thread that runs graph passes. Python's own pools are waited for at exit, so Ctrl-C would wait for a pass."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class PlannerThread:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="planner", daemon=True).start()

    async def run(self, work: Callable[[], T]) -> T:
        """If the caller is cancelled first, `work` is never started."""
        future: Future[T] = Future()
        self._waiting.put((work, future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._waiting.put(None)

    def _serve(self) -> None:
        while self._serve_next():
            pass

    def _serve_next(self) -> bool:
        """A call of its own, so that a finished graph is not held while the thread waits."""
        if (item := self._waiting.get()) is None:
            return False
        work, future = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        return True
