"""The one way in which a build gets a result: look it up, or have it made, once.

Plans, code, verdicts, sizes, tunings and links all come this way. Each says only what its key is, how to make it,
and whether it may be kept:

    linked = await memo.one(Lookup(key, Linked), link)
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

from farm.cache import Key
from farm.compiling.shelf import Shelf
from farm_runtime.records import Record

N = TypeVar("N", bound=Hashable)
R = TypeVar("R", bound=Record)

_used: ContextVar[list[str]] = ContextVar("used")


@contextlib.contextmanager
def noting_use() -> Iterator[list[str]]:
    """Fills with the digests of the keys that this task, and those that it starts, get results for."""
    used: list[str] = []
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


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
    def __init__(self, shelf: Shelf, *, keeps: bool) -> None:
        """`keeps` is false for `farm plan`, whose results lack what a build would compile."""
        self._shelf, self._keeps = shelf, keeps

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
        with contextlib.ExitStack() as claims:
            # All at one moment, so that no two callers can wait for each other.
            keys = {each.key for each in lookups.values() if waits}
            others = [claims.enter_context(self._shelf.claim(key)) for key in keys]
            found = {} if afresh else await self._find(lookups)
            # If the other job keeps no result, all who waited for it make their own.
            if len(found) < len(lookups) and any([await outwait() for outwait in others]) and not afresh:
                found = await self._find(lookups)
            if len(found) == len(lookups):
                return found
            made = await make(found)
            kept = [name for name in made if self._keeps and lookups[name].may_keep(made[name])]
            # What is not kept is noted too, so that the next build finds it missing, and tries again.
            _used.get([]).extend(lookups[name].key.digest for name in made if waits and name not in kept)
            await asyncio.gather(*(lookups[name].keep(self, made[name]) for name in kept))
        return {**found, **made}

    async def read(self, key: Key, record: type[R]) -> R | None:
        if packed := await self._shelf.read(key):
            _used.get([]).append(key.digest)
            with contextlib.suppress(
                ValueError, TypeError
            ):  # Sound bytes that are no such record are a miss.
                return record.unpack(packed)
        return None

    def write(self, key: Key, result: Record) -> Awaitable[None]:
        _used.get([]).append(key.digest)
        return self._shelf.write(key, result.pack())

    async def _find(self, lookups: Mapping[N, Lookup[R]]) -> dict[N, R]:
        results = await asyncio.gather(*(each.find(self) for each in lookups.values()))
        found = {}
        for (name, lookup), result in zip(lookups.items(), results, strict=True):
            if result is not None:
                found[name] = result
            elif packed := self._shelf.recall(lookup.key):  # It was made while the cache was being asked.
                found[name] = lookup.record.unpack(packed)
        return {name: each for name, each in found.items() if lookups[name].serves(each)}
