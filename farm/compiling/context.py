"""What all the jobs of one build share."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Literal, TypeVar

from farm.cache import Cache
from farm.compiling.ledger import Ledger
from farm.compiling.memo import Memo
from farm.compiling.planner_thread import PlannerThread
from farm.dispatch.dispatcher import Dispatcher
from farm.events import Listener
from farm.targets import resolve_target
from farm_runtime.bundle.target import Target

T = TypeVar("T")

_LEAST_IN_FLIGHT = 4
_KEPT_ERRANDS = 4
_COPIES_AT_ONCE = 4


class InFlight:
    """Bounds how many things are in flight, and so the driver's memory. It widens with the farm."""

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


class BuildContext:
    def __init__(self, cache: Cache, dispatcher: Dispatcher, listener: Listener, *, compiling: bool) -> None:
        self.cache, self.dispatcher, self.listener = cache, dispatcher, listener
        self.compiling = compiling
        """False for `farm plan`, which only looks in the cache."""
        self.memo = Memo(cache, keeps=compiling)
        self.ledger = Ledger()
        self.jobs = InFlight(self._open_jobs)
        self.variants = InFlight(self._in_flight)
        dispatcher.on_hunger += [self.jobs.look_again, self.variants.look_again]
        # Graph passes hold the GIL, so a second thread would only make the first job late.
        self._planner = PlannerThread()
        # In the loop's own pool, a few long copies would hold up every look-up in the cache.
        self._copiers = ThreadPoolExecutor(_COPIES_AT_ONCE, "copier")
        self._told: set[tuple[str, ...]] = set()
        self._errands: Counter[str] = Counter()

    @cached_property
    def host(self) -> Target:
        return resolve_target("host")

    def is_news(self, *subject: str) -> bool:
        """True only the first time."""
        is_first = subject not in self._told
        self._told.add(subject)
        return is_first

    def farms_out(self, errand: Literal["plan", "link"]) -> bool:
        """Whether the next one goes to a worker. A small build is quicker without, and none starts Ray."""
        self._errands[errand] += 1
        return self._errands[errand] > _KEPT_ERRANDS and self.compiling and self.dispatcher.is_up

    async def on_graph(self, work: Callable[[], T]) -> T:
        if self.compiling:  # A graph is opened only when its plan is not cached, so shards may follow.
            self.dispatcher.prepare()
        return await self._planner.run(work)

    def copy(self, work: Callable[..., None], *arguments: object) -> Awaitable[None]:
        return asyncio.get_running_loop().run_in_executor(self._copiers, work, *arguments)

    async def close(self) -> None:
        self._planner.close()
        self._copiers.shutdown(wait=False)
        await self.dispatcher.close()

    def _open_jobs(self) -> int:
        return max(_LEAST_IN_FLIGHT, min(self.dispatcher.jobs_wanted, self._in_flight()))

    def _in_flight(self) -> int:
        return max(_LEAST_IN_FLIGHT, 2 * self.dispatcher.slots)
