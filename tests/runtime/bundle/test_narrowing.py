"""Weights in 8 bits: what the bytes stand for, and that they are the same everywhere."""

import hashlib

import numpy as np
import pytest

from farm_runtime.bundle.narrowing import NarrowMatrix, factors_of


def through_bytes(weights, axis=-2, gains=None):
    matrix = NarrowMatrix(weights.shape, axis)
    data = matrix.of(weights, factors_of(matrix.depth, gains))
    assert len(data) == matrix.length
    return matrix.restored(data)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_comes_back_within_a_percent_and_the_same_along_either_axis(seed):
    random = np.random.default_rng(seed)
    depth, columns = random.integers([16, 1], [700, 500])
    sizes = 10.0 ** random.integers(-9, 9, columns)
    weights = (random.standard_normal((depth, columns)) * sizes).astype(np.float32)
    restored = through_bytes(weights)
    assert 1e-3 < error(restored / sizes, weights / sizes) < 1e-2
    np.testing.assert_array_equal(through_bytes(weights.T[None], -1)[0].T, restored)


def test_a_large_weight_does_not_take_the_range_of_its_column():
    weights = np.random.default_rng(0).standard_normal((256, 32), np.float32)
    weights[7] = 100
    assert np.abs(through_bytes(weights) - weights).std() < 0.5 * (100 / 127) / 12**0.5


def test_the_weights_of_a_channel_with_a_large_gain_are_kept_more_exactly():
    weights, gains = np.random.default_rng(0).standard_normal((256, 400), np.float32), np.ones(256)
    gains[3] = -4
    plain, favoured = (error(through_bytes(weights, gains=each)[3], weights[3]) for each in (None, gains))
    assert favoured < plain / 5


@pytest.mark.parametrize("gains", [0, np.nan, np.inf])
def test_senseless_gains_are_ignored(gains):
    np.testing.assert_array_equal(factors_of(40, np.full(40, gains, np.float16)), factors_of(40))


@pytest.mark.filterwarnings("error")
def test_a_column_of_zeros_stays_and_one_that_is_not_finite_spoils_only_itself():
    weights = np.ones((48, 5), np.float32)
    weights[:, 0], weights[40, 1], weights[3, 2], weights[:, 3] = 0, np.nan, -np.inf, 1e-44
    restored = through_bytes(weights)
    assert np.isnan(restored[:, 1:3]).all()
    np.testing.assert_allclose(restored[:, [0, 3, 4]], weights[:, [0, 3, 4]], rtol=0.03, atol=1e-40)


def test_the_bytes_are_those_of_every_machine():
    counting = np.arange(300 * 9).reshape(300, 9)
    weights, gains = (counting**2 % 101 - 50).astype(np.float32) / 7, counting[:, 0] % 7 + 1.0
    data = NarrowMatrix(weights.shape, -2).of(weights, factors_of(300, gains**2))
    assert hashlib.sha256(data).hexdigest()[:16] == "07bfc61713c8ef83"
