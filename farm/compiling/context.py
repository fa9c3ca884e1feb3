"""What all the jobs of one build share."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Literal, TypeVar

from farm.cache import Cache, Key
from farm.compiling.ledger import Ledger
from farm.compiling.planner_thread import PlannerThread
from farm.dispatch.dispatcher import Dispatcher
from farm.events import Listener
from farm.targets import resolve_target
from farm_runtime.bundle.target import Target
from farm_runtime.records import Record

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_REMEMBERED_KINDS = ("code", "verdict", "size", "tuning")
"""What only a worker can make again."""
_REMEMBERED_BYTES = 16 << 20
_LEAST_IN_FLIGHT = 4
_KEPT_ERRANDS = 4
_COPIES_AT_ONCE = 4


class Window:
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
        self.ledger = Ledger()
        self.jobs = Window(self._open_jobs)
        self.variants = Window(self._in_flight)
        dispatcher.on_hunger += [self.jobs.look_again, self.variants.look_again]
        # Graph passes hold the GIL, so a second thread would only make the first job late.
        self._planner = PlannerThread()
        # In the loop's own pool, a few long copies would hold up every look-up in the cache.
        self._copiers = ThreadPoolExecutor(_COPIES_AT_ONCE, "copier")
        # Spares later jobs a compile when the cache is read-only or out of reach.
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._being_made: dict[str, asyncio.Event] = {}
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

    async def get(self, key: Key, kind: type[R]) -> R | None:
        packed = self._recent.get(key.digest) or await asyncio.to_thread(self.cache.get, key)
        if packed:
            with contextlib.suppress(
                ValueError, TypeError
            ):  # Sound bytes that are no such record are a miss too.
                return kind.unpack(packed)
        # It may have been made while the cache was being asked.
        return self.recall(key, kind)

    def recall(self, key: Key, kind: type[R]) -> R | None:
        """What this build has lately stored, at once."""
        packed = self._recent.get(key.digest)
        return None if packed is None else kind.unpack(packed)

    def put(self, key: Key, record: Record) -> Awaitable[None]:
        """`recall` finds it at once, so there is no moment at which it is neither running nor known."""
        packed = record.pack()
        if key.kind in _REMEMBERED_KINDS and key.digest not in self._recent:
            self._recent[key.digest] = packed
            self._recent_bytes += len(packed)
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        return asyncio.to_thread(self.cache.put, key, packed)

    @contextlib.asynccontextmanager
    async def making(self, key: Key) -> AsyncIterator[None]:
        """Waits for a job that is already making this entry, so that the block finds it in the cache."""
        if first := self._being_made.get(key.digest):
            await first.wait()
            yield
            return
        self._being_made[key.digest] = asyncio.Event()
        try:
            yield
        finally:
            self._being_made.pop(key.digest).set()

    async def close(self) -> None:
        self._planner.close()
        self._copiers.shutdown(wait=False)
        await self.dispatcher.close()

    def _open_jobs(self) -> int:
        return max(_LEAST_IN_FLIGHT, min(self.dispatcher.jobs_wanted, self._in_flight()))

    def _in_flight(self) -> int:
        return max(_LEAST_IN_FLIGHT, 2 * self.dispatcher.slots)
