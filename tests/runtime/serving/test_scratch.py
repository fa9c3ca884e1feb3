"""Scratch memory follows the calls. The clock is the test's own."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import farm
from farm_runtime.serving import lane

LARGE, SMALL = 1 << 14, 8
"""Rows. Each has 4 KiB between the two products, so a large call has 64 MiB there."""


@pytest.fixture(scope="module")
def widening(shop):
    random = np.random.default_rng(0)
    weights = {"up": random.standard_normal((4, 1024), "f"), "down": random.standard_normal((1024, 4), "f")}
    text = "g (float[n,4] x) => (float[n,4] y) { a = MatMul(x, up)\n b = Relu(a)\n y = MatMul(b, down) }"
    return shop.build(shop.save(text, weights))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(lane, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def rows(count):
    return {"x": np.arange(count * 4, dtype=np.float32).reshape(count, 4) % 7}


def megabytes():
    return psutil.Process().memory_info().rss >> 20


@pytest.mark.parametrize("callers", [1, 3])
def test_it_is_given_back_once_calls_are_small_again(widening, clock, monkeypatch, callers):
    session, together, take = (
        farm.load(widening.bundle),
        threading.Barrier(callers, timeout=60),
        lane.Lanes.take,
    )
    (expected,) = session.run(None, rows(SMALL))
    gc.collect()
    before, clock.now = megabytes(), clock.now + 1
    with monkeypatch.context() as patch, ThreadPoolExecutor(callers) as pool:
        patch.setattr(lane.Lanes, "take", lambda lanes: (take(lanes), together.wait())[0])
        list(pool.map(lambda _: session.run(None, rows(LARGE)), range(callers)))
    for seconds, is_kept in ((1, True), (2, False)):
        clock.now += seconds
        np.testing.assert_array_equal(session.run(None, rows(SMALL))[0], expected)
        assert megabytes() - before > 50 * callers if is_kept else megabytes() - before < 16
    np.testing.assert_allclose(session.run(None, rows(LARGE))[0][:SMALL], expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("sizes", "pause"), [([LARGE // 4], 60), ([LARGE // 4, SMALL, SMALL], 0.5)])
def test_it_is_kept_while_large_calls_keep_coming(widening, clock, monkeypatch, sizes, pause):
    made, real = [], lane.Lane
    monkeypatch.setattr(lane, "Lane", lambda: made.append(real()) or made[-1])
    session = farm.load(widening.bundle)
    for size in sizes * 5:
        session.run(None, rows(size))
        clock.now += pause
    assert len(made) == 1
