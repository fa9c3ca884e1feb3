"""Gives the values between a function's clusters their slots in the arena."""

import heapq
from collections.abc import Mapping

from farm_runtime.bundle.calls import Function
from workers.iree_backend.link.conventions import FRESH, allocation_count, value_slot
from workers.messages.results import Piece

Allocation = tuple[int, int]
"""A call's place in the function, and the number of the allocation in its piece."""


def assign_slots(function: Function, pieces: Mapping[str, Piece]) -> list[list[int]]:
    """For each call, the slot of each allocation. A slot is used again once no value in it will be read."""
    within: dict[int, set[Allocation]] = {}
    last_read: dict[Allocation, int] = {}
    for place, call in enumerate(function.calls):
        read = [within.get(value, set()) for value in call.inputs]
        last_read |= {allocation: place for each in read for allocation in each}
        homes = pieces[call.piece].homes
        for number, value in enumerate(call.outputs):
            if homes is None:  # It may return any of its inputs.
                within[value] = set().union(*read)
            elif (home := homes[number]) is not None:
                within[value] = {(place, home)} if home >= 0 else read[~home]
    leaving = {allocation for value in function.outputs for allocation in within.get(value, ())}

    free: list[int] = []
    freed_after: dict[int, list[int]] = {}
    slots: list[list[int]] = []
    count = 0
    for place, call in enumerate(function.calls):
        slots.append([])
        for home in range(allocation_count(pieces[call.piece])):
            if (place, home) in leaving:
                slots[-1].append(FRESH)
                continue
            slot = heapq.heappop(free) if free else count
            count = max(count, slot + 1)
            freed_after.setdefault(last_read.get((place, home), place), []).append(slot)
            slots[-1].append(value_slot(slot))
        for slot in freed_after.pop(place, ()):
            heapq.heappush(free, slot)
    return slots
