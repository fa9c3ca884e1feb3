"""Spares a fine-tune on a worker its chain of look-ups, each of which would be a call through Ray."""

import asyncio
from collections import OrderedDict

from farm.cache import Key
from farm.compiling.shelf import Shelf

_TRAILS = 8
_LONGEST_TRAIL = 48
_MOST_BYTES = 4 << 20


class ReadAhead:
    """A job that starts with the same key as an earlier one gets at once all that the earlier one went on to read."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._trails: OrderedDict[Key, dict[Key, bytes | None]] = OrderedDict()

    async def read(self, first: Key, key: Key) -> dict[str, bytes | None]:
        """By digest. `first` is the first key that this job has read."""
        trail = self._trails.setdefault(first, {})
        self._trails.move_to_end(first)
        if len(self._trails) > _TRAILS:
            self._trails.popitem(last=False)
        known = {key: None, **trail} if key == first else {key: trail.get(key)}
        missing = [each for each, packed in known.items() if packed is None]
        for each, packed in zip(missing, await asyncio.gather(*map(self._shelf.read, missing)), strict=True):
            known[each] = packed
            if (
                len(trail) < _LONGEST_TRAIL
                and sum(map(len, filter(None, [packed, *trail.values()]))) < _MOST_BYTES
            ):
                trail[each] = packed
        return {each.digest: packed for each, packed in known.items()}
