"""The margin, on made-up outputs whose errors are drawn again and again."""

import math

import numpy as np
import pytest

from farm.manifest import Expect
from farm.mixing.margin import draw_of, load_of

GATES = {"max_relative_error": 0.02, "min_cosine": 0.999, "min_row_cosine": 0.999, "tolerance": 0.1}


def sample(rng, rows, width):
    """Some rows are harder than others."""
    right = rng.standard_normal((rows, width))
    return draw_of(right + 0.01 * rng.lognormal(0, 0.2, (rows, 1)) * rng.standard_normal(right.shape), right)


def load(draws, gate="max_relative_error"):
    return load_of({"y": draws}, Expect(**{gate: GATES[gate]}))


@pytest.mark.parametrize(("samples", "rows", "width"), [(1, 16, 64), (4, 16, 64), (3, 2, 64), (4, 16, 1)])
def test_nine_new_samples_in_ten_stay_within_the_bound(samples, rows, width):
    rng = np.random.default_rng(0)
    trials = [[sample(rng, rows, width) for _ in range(samples + 1)] for _ in range(150)]
    for gate in GATES:
        kept = [load([new], gate).worst <= load(seen, gate).bound for new, *seen in trials]
        assert np.mean(kept) >= 0.9, gate


def test_the_margin_is_narrow_for_many_wide_rows_and_wide_for_few_or_for_scores():
    rng = np.random.default_rng(0)

    def margin(samples, rows, width):
        draws = [sample(rng, rows, width) for _ in range(samples)]
        return math.sqrt(load(draws).bound / np.mean([load([each]).worst for each in draws]))

    assert 1 < margin(8, 16, 256) < 1.15 < margin(1, 1, 256) < margin(1, 1, 1)
    assert margin(8, 16, 1) > 1.3


def test_a_few_tokens_that_stand_out_foretell_worse_ones():
    """The sizes are those of e5-small, whose other batches then had twice the error of these."""
    rng = np.random.default_rng(0)
    right, noise = rng.standard_normal((2, 4, 16, 50, 64))

    def margin(*times):
        noisy = 0.013 * noise
        for place, each in enumerate(times):
            noisy[place % 4, place, 0] *= each
        found = load([draw_of(r + n, r) for r, n in zip(right, noisy, strict=True)])
        return math.sqrt(found.bound / found.worst)

    assert margin() < 1.1 and margin(13, 10, 3, 3) > 1.25


@pytest.mark.parametrize("gate", GATES)
def test_the_load_is_1_where_the_gate_is_just_kept(gate):
    draw = sample(np.random.default_rng(0), 4, 64)
    errors = draw.errors
    limit = dict(
        zip(GATES, (errors.relative_error, errors.cosine, errors.row_cosine, errors.tolerance), strict=True)
    )
    loose = dict(zip(GATES, (1, 0, 0, 1), strict=True))
    assert load_of({"y": [draw]}, Expect(**loose | {gate: limit[gate]})).worst == 1


def test_results_with_no_size_of_error():
    labels, scores = np.arange(3), np.array([1.0, np.nan, -np.inf])
    assert load([draw_of(labels, labels), draw_of(scores, scores), draw_of(scores[:0], scores[:0])]) == (0, 0)
    assert load([draw_of(labels[::-1], labels)]).bound == math.inf
    assert load([draw_of(np.nan_to_num(scores), scores)]).bound == math.inf
    assert load_of({"y": [draw_of(scores + 1e-9, scores)]}, Expect(tolerance=0)).bound == math.inf
    assert load_of({}, Expect(tolerance=1)).bound == math.inf
