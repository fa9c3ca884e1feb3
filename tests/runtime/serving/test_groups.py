import itertools

import numpy as np
import pytest

from farm_runtime.bundle.padding import Axes, Padding
from farm_runtime.serving.groups import _TOKENS_OF_A_CALL, cheapest_groups, groups_of


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_row_once_and_no_others_cost_less(seed):
    lengths = np.random.default_rng(seed).integers(1, 40, 8)
    groups = cheapest_groups(lengths)
    assert sorted(np.concatenate([group.rows for group in groups])) == list(range(8))
    assert all(group.length == lengths[group.rows].max() for group in groups)

    def cost(parts):
        return sum(len(part) * part.max() + _TOKENS_OF_A_CALL for part in parts)

    every_cut = (cuts for count in range(8) for cuts in itertools.combinations(range(1, 8), count))
    least = min(cost(np.split(np.sort(lengths), cuts)) for cuts in every_cut)
    assert cost(lengths[group.rows] for group in groups) == least


def test_an_input_that_is_broadcast_or_left_out_gets_the_plain_call_as_does_an_empty_batch():
    axes = Axes(batch=0, tokens=(1,))
    padding = Padding(mask="m", inputs={"m": axes, "x": axes}, outputs={}, trims=True, splits=True)
    mask = np.arange(50) < np.array([[50], [2]])
    assert len(groups_of(padding, {"m": mask, "x": mask})) == 2
    for feeds in ({"m": mask, "x": mask[:1]}, {"m": mask}, {"m": mask[:0], "x": mask[:0]}):
        assert not groups_of(padding, feeds)
