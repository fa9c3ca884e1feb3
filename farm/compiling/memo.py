"""The one way in which a build gets a result: look it up, or have it made, once.

Plans, code, verdicts, sizes, tunings and links all come this way. Each says only what its key is, how to make it,
and whether it may be kept:

    linked = await memo.one(Lookup(key, Linked), link)
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from farm.cache import Cache, Key
from farm_runtime.records import Record

N = TypeVar("N", bound=Hashable)
R = TypeVar("R", bound=Record)

_REMEMBERED_KINDS = ("code", "verdict", "size", "tuning")
"""What only a worker can make again."""
_REMEMBERED_BYTES = 16 << 20


@dataclass
class Lookup(Generic[R]):
    """One result. A kind that is more than one entry of the cache overrides `find` and `keep`."""

    key: Key
    record: type[R]
    may_keep: Callable[[R], bool] = lambda _: True
    """Whether it would come out the same on any machine, at any time."""
    serves: Callable[[R], bool] = lambda _: True
    """Whether one that is found will do."""

    async def find(self, memo: "Memo") -> R | None:
        return await memo.read(self.key, self.record)

    def keep(self, memo: "Memo", result: R) -> Awaitable[None]:
        return memo.write(self.key, result)


class Memo:
    def __init__(self, cache: Cache, *, keeps: bool) -> None:
        """`keeps` is false for `farm plan`, whose results lack what a build would compile."""
        self._cache, self._keeps = cache, keeps
        self._being_made: dict[Key, asyncio.Event] = {}
        # Spares later jobs a compile when the cache is read-only or out of reach.
        self._recent: OrderedDict[Key, bytes] = OrderedDict()
        self._recent_bytes = 0

    async def one(self, lookup: Lookup[R], make: Callable[[], Awaitable[R]], *, afresh: bool = False) -> R:
        async def make_all(_: object) -> dict[Key, R]:
            return {lookup.key: await make()}

        return (await self.several({lookup.key: lookup}, make_all, afresh=afresh))[lookup.key]

    async def several(
        self,
        lookups: Mapping[N, Lookup[R]],
        make: Callable[[Mapping[N, R]], Awaitable[Mapping[N, R]]],
        *,
        afresh: bool = False,
        waits: bool = True,
    ) -> dict[N, R]:
        """For results that are made together. `make` is given those that were found, and gives what it can.

        With `afresh`, nothing is looked up. Without `waits`, it is for `make` to do equal work once.
        """
        async with contextlib.AsyncExitStack() as claims:
            # In one order for all callers, or two could wait for each other.
            for key in sorted({each.key for each in lookups.values() if waits}, key=lambda key: key.digest):
                await claims.enter_async_context(self._claim(key))
            found = {} if afresh else await self._find(lookups)
            if len(found) == len(lookups):
                return found
            made = await make(found)
            kept = (name for name in made if self._keeps and lookups[name].may_keep(made[name]))
            await asyncio.gather(*(lookups[name].keep(self, made[name]) for name in kept))
        return {**found, **made}

    async def read(self, key: Key, record: type[R]) -> R | None:
        packed = self._recent.get(key) or await asyncio.to_thread(self._cache.get, key)
        with contextlib.suppress(
            ValueError, TypeError
        ):  # Sound bytes that are no such record are a miss too.
            return record.unpack(packed) if packed else None
        return None

    def write(self, key: Key, result: Record) -> Awaitable[None]:
        """It is remembered at once, so there is no moment at which it is neither being made nor known."""
        packed = result.pack()
        if key.kind in _REMEMBERED_KINDS and key not in self._recent:
            self._recent[key] = packed
            self._recent_bytes += len(packed)
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        return asyncio.to_thread(self._cache.put, key, packed)

    async def _find(self, lookups: Mapping[N, Lookup[R]]) -> dict[N, R]:
        results = await asyncio.gather(*(each.find(self) for each in lookups.values()))
        found = {}
        for (name, lookup), result in zip(lookups.items(), results, strict=True):
            if result is not None:
                found[name] = result
            elif packed := self._recent.get(lookup.key):  # It was made while the cache was being asked.
                found[name] = lookup.record.unpack(packed)
        return {name: each for name, each in found.items() if lookups[name].serves(each)}

    @contextlib.asynccontextmanager
    async def _claim(self, key: Key) -> AsyncIterator[None]:
        """Waits for a job that is already making this result. If that keeps none, all who waited make their own."""
        if first := self._being_made.get(key):
            await first.wait()
            yield
            return
        self._being_made[key] = asyncio.Event()
        try:
            yield
        finally:
            self._being_made.pop(key).set()
