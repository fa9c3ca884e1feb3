"""Place buffers in one arena, so that two share bytes only if they are never live together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from passes.analyses.budget import Budget

_STEPS_PER_BUCKET = 16


class LiveBuffer(NamedTuple):
    """`size` bytes, live from time `first` to time `last`, both included."""

    size: int
    first: int
    last: int


# The start and end of a buffer's bytes, then its first and last time.
_Placed = tuple[int, int, int, int]


class _Timeline:
    """Placed buffers by time, so that finding a buffer's neighbours does not visit the whole arena."""

    def __init__(self) -> None:
        self._born_in: defaultdict[int, list[_Placed]] = defaultdict(list)
        self._carried_into: defaultdict[int, list[_Placed]] = defaultdict(list)

    def add(self, buffer: LiveBuffer, offset: int) -> None:
        placed = (offset, offset + buffer.size, buffer.first, buffer.last)
        birth, *later = _buckets(buffer)
        self._born_in[birth].append(placed)
        for bucket in later:
            self._carried_into[bucket].append(placed)

    def near(self, buffer: LiveBuffer) -> list[_Placed]:
        """Each placed buffer that shares a bucket with `buffer`, once."""
        buckets = _buckets(buffer)
        found = list(self._carried_into[buckets[0]])
        for bucket in buckets:
            found += self._born_in[bucket]
        return found


def assign_offsets(buffers: Sequence[LiveBuffer], budget: Budget) -> list[int]:
    """Largest first, each into the tightest gap that is free for its whole life.

    That is quadratic when many buffers are live together, at one unit per buffer or bucket visited.
    Once the budget ends, each remaining buffer gets bytes of its own.
    """
    offsets = [0] * len(buffers)
    timeline = _Timeline()
    arena_end = 0
    for index in sorted(range(len(buffers)), key=lambda i: (-buffers[i].size, buffers[i].first)):
        buffer = buffers[index]
        if buffer.size == 0:
            break
        offset = arena_end
        if budget.can_continue():
            nearby = timeline.near(buffer)
            if budget.deduct(len(nearby) + len(_buckets(buffer))):
                offset = _best_fit(buffer, nearby)
                timeline.add(buffer, offset)
        offsets[index] = offset
        arena_end = max(arena_end, offset + buffer.size)
    return offsets


def _best_fit(buffer: LiveBuffer, nearby: list[_Placed]) -> int:
    size, first, last = buffer
    gaps = []
    free_from = 0
    for start, end in sorted(
        [(start, end) for start, end, born, dies in nearby if born <= last and first <= dies]
    ):
        if start - free_from >= size:
            gaps.append((start - free_from, free_from))
        if end > free_from:
            free_from = end
    return min(gaps)[1] if gaps else free_from


def _buckets(buffer: LiveBuffer) -> range:
    return range(buffer.first // _STEPS_PER_BUCKET, buffer.last // _STEPS_PER_BUCKET + 1)
