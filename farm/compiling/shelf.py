"""Where a build's results lie while they are bytes, and who is making which."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator

from farm.cache import Cache, Key

_REMEMBERED_KINDS = ("code", "verdict", "size", "tuning")
"""What only a worker can make again."""
_REMEMBERED_BYTES = 16 << 20


Outwait = Callable[[], Awaitable[bool]]
"""Waits until the job that has the claim has kept its result, or given up. False if it is this job."""


class Shelf(ABC):
    @abstractmethod
    async def read(self, key: Key) -> bytes | None: ...

    @abstractmethod
    def write(self, key: Key, packed: bytes) -> Awaitable[None]: ...

    @abstractmethod
    def claim(self, key: Key) -> contextlib.AbstractContextManager[Outwait]:
        """Says that this job will make the result if it is missing, unless another has said so first."""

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

    @contextlib.contextmanager
    def claim(self, key: Key) -> Iterator[Outwait]:
        if first := self._being_made.get(key):
            yield first.wait
            return
        self._being_made[key] = asyncio.Event()
        try:
            yield lambda: asyncio.sleep(0, False)
        finally:
            self._being_made.pop(key).set()
