import itertools
import random

import pytest

from passes.analyses import Budget
from passes.analyses.buffer_assignment import LiveBuffer, assign_offsets


def test_the_tightest_gap_is_taken():
    # At time 1, the gaps are [0, 50) and [90, 120).
    buffers = [
        LiveBuffer(50, 0, 0),
        LiveBuffer(40, 0, 1),
        LiveBuffer(30, 0, 0),
        LiveBuffer(20, 0, 1),
        LiveBuffer(10, 1, 1),
    ]
    assert assign_offsets(buffers, Budget()) == [0, 50, 90, 120, 90]


def test_reuse_stops_when_the_budget_ends():
    buffers = [LiveBuffer(8, time, time) for time in range(4)]
    assert assign_offsets(buffers, Budget()) == [0, 0, 0, 0]
    assert assign_offsets(buffers, Budget(4)) == [0, 0, 8, 16]
    assert assign_offsets(buffers, Budget(0)) == [0, 8, 16, 24]


@pytest.mark.parametrize("allowance", [None, 0, 100, 1000])
def test_buffers_that_are_live_together_never_overlap(allowance):
    for seed in range(20):
        rng = random.Random(seed)
        births = [rng.randrange(200) for _ in range(100)]
        buffers = [LiveBuffer(rng.randint(1, 40), t, t + rng.choice([0, 1, 15, 16, 90])) for t in births]
        placed = zip(buffers, assign_offsets(buffers, Budget(allowance)), strict=True)
        for (a, a_offset), (b, b_offset) in itertools.combinations(placed, 2):
            if a.first <= b.last and b.first <= a.last:
                assert a_offset + a.size <= b_offset or b_offset + b.size <= a_offset
