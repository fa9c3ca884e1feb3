"""Random ops are compiled as arithmetic on a seed."""

import math

import numpy as np
import pytest

import farm
from tests.harness.building import Lab
from tests.harness.stock import run_on_stock, stock_context

COUNT = 200_000
MODEL = """
g (float[n] x, float[2, 3] logits) => (uniform, normal, again, coins, dropped, classes, turns)
    <float ratio = {0.25}, bool on = {1}, int64 three = {3}>
{
    uniform = RandomUniformLike<low = -1.0, high = 3.0>(x)
    normal = RandomNormalLike<mean = 2.0, scale = 0.5>(x)
    again = RandomNormalLike<mean = 2.0, scale = 0.5>(x)
    coins = Bernoulli(x)
    dropped = Dropout(x, ratio, on)
    classes = Multinomial<sample_size = 20000>(logits)
    turns = Loop(three, "") <body = b (int64 i, bool go) => (bool on2, float[4] row) {
        on2 = Identity(go)  row = RandomUniform<shape = [4]>()
    }>
}"""
SHARES = np.array([[0.2, 0.3, 0.5], [0.9, 0.1, 1e-12]], np.float32)
FEEDS = {"x": np.full(COUNT, 0.3, np.float32), "logits": np.log(SHARES)}
SEEDED = FEEDS | {"farm.seed": np.array(7)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    built = Lab(tmp_path_factory.mktemp("random")).build(MODEL)
    assert built.variant.fallback_nodes == 0
    return built


def assert_uniform(shares):
    """By Kolmogorov and Smirnov, at a level of one in a thousand."""
    assert np.abs(np.sort(shares) - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)


def test_the_distributions(built):
    uniform, normal, _, coins, dropped, classes, _ = built.run(**SEEDED)
    assert_uniform((uniform + 1) / 4)
    assert_uniform(np.vectorize(math.erfc)((2 - normal) / 0.5 / math.sqrt(2)) / 2)
    assert set(coins) == {0, 1} and coins.mean() == pytest.approx(0.3, abs=0.004)
    assert np.unique(dropped) == pytest.approx([0, 0.4]) and (dropped == 0).mean() == pytest.approx(
        0.25, abs=0.004
    )
    counts = [np.bincount(row, minlength=3) / len(row) for row in classes]
    np.testing.assert_allclose(counts, SHARES, atol=0.012)


def test_ops_neighbours_turns_and_seeds_are_independent(built):
    uniform, normal, again, *_, turns = built.run(**SEEDED)
    next_seed = built.run(**FEEDS, **{"farm.seed": np.array(8)})[0]
    rows = [
        uniform,
        np.roll(uniform, 1),
        np.roll(uniform, 2),
        normal,
        again,
        next_seed,
        np.roll(next_seed, 1),
    ]
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4 / math.sqrt(COUNT)
    assert len(np.unique(turns)) == 12


@pytest.mark.parametrize("count", [9, COUNT])
def test_each_run_has_a_fresh_seed_unless_it_gives_one(built, count):
    session, feeds = farm.load(built.bundle), FEEDS | {"x": FEEDS["x"][:count]}
    first, second, third, fourth = (
        session.run(["uniform"], feeds | seed)[0] for seed in ({}, {}, {"farm.seed": 1}, {"farm.seed": 1})
    )
    assert not np.array_equal(first, second) and np.array_equal(third, fourth)
    assert [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())] == [
        *FEEDS
    ]


def test_verify_gives_both_sides_the_same_noise(built):
    (variant,) = farm.verify(built.bundle).variants
    assert variant.agreement.ok and "the same noise" in variant.agreement.detail


def test_an_exported_module_draws_fresh_noise_for_each_call_unless_it_is_given_a_seed(built, tmp_path):
    main = stock_context(farm.export(built.bundle, tmp_path).parent)
    default, given = np.load(tmp_path / "default0.npy"), np.array(0)
    first, second, third, fourth = (
        main(seed, *FEEDS.values())[0] for seed in (default, default, given, given)
    )
    assert not np.array_equal(first, second) and np.array_equal(third, fourth)


def test_an_exported_module_takes_its_seed_from_the_flags(built, tmp_path):
    flags = farm.export(built.bundle, tmp_path)
    assert "seed farm.seed is read from default0.npy" in flags.read_text()
    np.save(tmp_path / "default0.npy", SEEDED["farm.seed"])
    np.testing.assert_equal(run_on_stock(tmp_path, FEEDS.values(), 7), built.run(**SEEDED))
