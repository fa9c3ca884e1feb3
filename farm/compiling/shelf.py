"""Where a build's results lie while they are bytes, and who is making which."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable

from farm.cache import Cache, Key

_REMEMBERED_KINDS = ("code", "verdict", "size", "tuning")
"""What only a worker can make again."""
_REMEMBERED_BYTES = 16 << 20


class Shelf(ABC):
    @abstractmethod
    async def read(self, key: Key) -> bytes | None: ...

    @abstractmethod
    def write(self, key: Key, packed: bytes) -> Awaitable[None]: ...

    @abstractmethod
    def claim(self, key: Key) -> contextlib.AbstractAsyncContextManager[None]:
        """Waits for a job that is already making this result. If that keeps none, all who waited make their own."""

    def recall(self, key: Key) -> bytes | None:
        """What was written a moment ago, if that can be told without waiting."""
        return None


class CacheShelf(Shelf):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._being_made: dict[Key, asyncio.Event] = {}
        # Spares later jobs a compile when the cache is read-only or out of reach.
        self._recent: OrderedDict[Key, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._held: set[str] = set()

    async def read(self, key: Key) -> bytes | None:
        return self.recall(key) or await asyncio.to_thread(self._cache.get, key)

    def write(self, key: Key, packed: bytes) -> Awaitable[None]:
        """It is remembered at once, so there is no moment at which it is neither being made nor known."""
        if key.kind in _REMEMBERED_KINDS and key not in self._recent:
            self._recent[key] = packed
            self._recent_bytes += len(packed)
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        return asyncio.to_thread(self._cache.put, key, packed)

    def recall(self, key: Key) -> bytes | None:
        return self._recent.get(key)

    def holds(self, digest: str) -> bool:
        """Whether the cache has a sound entry for a key with this digest. It counts as a use."""
        if digest not in self._held and self._cache.at_digest(digest) is not None:
            self._held.add(digest)
        return digest in self._held

    def is_claimed(self, key: Key) -> bool:
        return key in self._being_made

    @contextlib.asynccontextmanager
    async def claim(self, key: Key) -> AsyncIterator[None]:
        if first := self._being_made.get(key):
            await first.wait()
            yield
            return
        self._being_made[key] = asyncio.Event()
        try:
            yield
        finally:
            self._being_made.pop(key).set()
