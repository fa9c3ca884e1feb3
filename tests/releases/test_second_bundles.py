"""The bundles of e754bf1 still give the answers that they gave, and refuse the calls that they refused."""

import shutil

import numpy as np
import pytest

import farm
from farm_runtime.engines.reference import Reference
from tests.harness.stock import run_on_stock
from tests.releases.stored import SECOND
from tests.releases.test_stored_files import lookup

MODELS = {"lengths": "lookup", "pinned": "branching", "unsaved": "mixed"}


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pair(n, m, ids):
    return {"a": floats(n, 8), "b": floats(m, 8), "ids": np.array(ids, np.int64)}


def branch(first, ids, m):
    return {"first": np.array(first), "ids": np.array(ids), "x": floats(m, 64)}


def turn(new, total, past, batch=1):
    caches = {"keys": floats(batch, 1, past, 16), "values": -floats(batch, 1, past, 16)}
    return {"qkv": floats(batch, new, 64), "mask": np.ones((batch, total), np.int64), **caches}


@pytest.mark.parametrize(
    ("bundle", "feeds"),
    [
        ("lengths", {"ids": np.arange(4)[None]}),
        ("lengths", {"ids": -np.arange(8)[None]}),
        ("unsaved", {"x": floats(3, 8)}),
        ("pair", pair(3, 3, [1, 44])),
        ("pair", pair(1, 3, [1])),
        ("pair", pair(2, 2, [])),
        ("branching", branch(True, [62, -65], 2)),
        ("branching", branch(True, [5], 3)),
        ("branching", branch(False, [63, 999], 3)),
        ("pinned", branch(True, [62, -65], 2)),
        ("chat", turn(3, 3, 0)),
        ("chat", turn(1, 12, 11, batch=2)),
    ],
)
def test_a_valid_call_gets_onnxruntimes_answer(bundle, feeds):
    expected = Reference(str(SECOND / f"{MODELS.get(bundle, bundle)}.onnx")).run(feeds)
    for actual, array in zip(farm.load(SECOND / "build" / bundle).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, array, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("bundle", "feeds", "message"),
    [
        ("lengths", {"ids": np.zeros((1, 5), np.int64)}, "no variant fits"),
        ("lengths", {"ids": np.full((1, 8), 18)}, 'node "words" the index 20'),
        ("pair", pair(2, 3, [1]), 'node "y" cannot take n=2, m=3'),
        ("pair", pair(2, 2, [47]), 'node "rows" the index 22'),
        ("branching", branch(True, [63], 1), 'node "rows" the index 64'),
        ("branching", branch(True, [1, 2], 3), 'node "looked_up" cannot take n=2, m=3'),
        ("pinned", branch(True, [63], 1), "the index 64"),
        ("pinned", branch(False, [1], 1), '"first" is pinned to true'),
        ("chat", turn(1, 13, 12), "must fit the rotary tables"),
        ("chat", turn(1, 6, 3), "or fit in the cache"),
        ("chat", turn(2, 5, 3, batch=2), "only a batch of 1"),
    ],
)
def test_a_bad_call_is_refused(bundle, feeds, message):
    with pytest.raises(farm.InputError, match=message):
        farm.load(SECOND / "build" / bundle).run(None, feeds)


def test_noise_is_fresh_unless_a_seed_is_given():
    session, feeds = farm.load(SECOND / "build/noisy"), {"x": np.zeros((4, 8), np.float32)}
    seeded = feeds | {"farm.seed": np.array(7)}
    first, second, third, fourth = (session.run(None, each)[0] for each in (feeds, feeds, seeded, seeded))
    assert ((first >= 0) & (first < 1)).all() and (first != second).any()
    np.testing.assert_array_equal(third, fourth)


def test_its_export_runs_and_is_replaced_by_a_new_one(tmp_path):
    folder, ids = shutil.copytree(SECOND / "exported", tmp_path / "exported"), np.arange(8)[None]
    (y,) = run_on_stock(folder, [ids], 1, flags="x86-64-v3-batch=1-length=8.flags")
    np.testing.assert_array_equal(y, lookup(ids))
    farm.export(SECOND / "build/pair", folder)
    left = sorted(path.name for path in folder.iterdir())
    assert left == ["in0.npy", "model.vmfb", "out0.npy", "run.flags", "weights.irpa"]
