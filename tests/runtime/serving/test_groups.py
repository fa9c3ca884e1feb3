import itertools

import numpy as np
import pytest

from farm_runtime.bundle.padding import Axes, Padding
from farm_runtime.serving.groups import cheapest_groups, schedule_of

AXES = Axes(batch=0, tokens=(1,))
PADDING = Padding(mask="m", inputs={"m": AXES, "x": AXES}, outputs={}, trims=True, splits=True)


def scheduled(lengths, threads):
    mask = np.arange(max(lengths) + 1) < np.array(lengths)[:, None]
    return schedule_of(PADDING, {"m": mask, "x": mask}, threads)


@pytest.mark.parametrize("seed", range(20))
def test_any_schedule_holds_each_row_once(seed):
    draw = np.random.default_rng(seed)
    lengths = draw.geometric(0.02, draw.integers(1, 40))
    for threads in (1, 2, 3, 8, 64):
        groups = scheduled(lengths, threads).groups
        assert sorted(np.concatenate([group.rows for group in groups])) == list(range(len(lengths)))
        assert all(group.length == lengths[group.rows].max() for group in groups)


def test_threads_get_groups_of_their_own_only_if_none_is_left_idle():
    assert scheduled([50, 50, 100, 100] * 4, 2).is_single_threaded
    assert not scheduled([500, 5, 5, 5], 2).is_single_threaded
    assert not scheduled([50, 100], 8).is_single_threaded


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_row_once_and_no_others_cost_less(seed):
    lengths = np.random.default_rng(seed).integers(1, 40, 8)
    groups = cheapest_groups(lengths, np.argsort(lengths), 12)
    assert sorted(np.concatenate([group.rows for group in groups])) == list(range(8))
    assert all(group.length == lengths[group.rows].max() for group in groups)

    def cost(parts):
        return sum(len(part) * part.max() + 12 for part in parts)

    every_cut = (cuts for count in range(8) for cuts in itertools.combinations(range(1, 8), count))
    least = min(cost(np.split(np.sort(lengths), cuts)) for cuts in every_cut)
    assert cost(lengths[group.rows] for group in groups) == least


def test_an_input_that_is_broadcast_or_left_out_gets_the_plain_call_as_does_an_empty_batch():
    mask = np.arange(50) < np.array([[50], [2]])
    assert len(schedule_of(PADDING, {"m": mask, "x": mask}, 1).groups) == 2
    for feeds in ({"m": mask, "x": mask[:1]}, {"m": mask}, {"m": mask[:0], "x": mask[:0]}):
        assert not schedule_of(PADDING, feeds, 1)
