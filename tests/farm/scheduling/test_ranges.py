import pytest

from farm.scheduling import scheduling_ranges


def test_examples():
    assert scheduling_ranges(2, 8) == [range(0, 6), range(5, 8)]
    assert scheduling_ranges(3, 6) == [range(0, 3), range(3, 5), range(5, 6)]
    assert scheduling_ranges(3, 6, min_slots_per_job=3) == [range(0, 3), range(3, 6), range(3, 6)]


def test_no_jobs_or_no_slots():
    assert scheduling_ranges(0, 8) == []
    assert scheduling_ranges(2, 0) == [range(0), range(0)]


def test_shares_are_exact_where_floats_are_not():
    third = 10**17 + 1
    assert scheduling_ranges(2, 3 * third) == [range(0, 2 * third), range(2 * third, 3 * third)]


@pytest.mark.parametrize("minimum", range(13))
def test_properties_at_every_size(minimum):
    for slots in range(1, 129):
        narrowest = min(max(minimum, 1), slots)
        for jobs in range(1, 129):
            ranges = scheduling_ranges(jobs, slots, minimum)
            assert (len(ranges), ranges[0].start, ranges[-1].stop) == (jobs, 0, slots)
            previous = range(0)
            widest = slots
            for current in ranges:
                assert 0 <= current.start <= previous.stop and current.stop <= slots, (jobs, slots)
                assert narrowest <= len(current) <= widest, (jobs, slots)
                previous, widest = current, len(current)
