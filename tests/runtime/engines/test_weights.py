"""When the pages of mapped weights are let go. The packing here stands still until the watcher has looked."""

import mmap
import threading

import iree.runtime
import numpy as np
import pytest

from farm_runtime.engines import weights

MB = 1 << 20


@pytest.fixture
def drops_during(tmp_path, monkeypatch):
    """How often the pages are dropped during these steps, each of which reads a range in MB and packs 1 MB."""
    index = iree.runtime.ParameterIndex()
    index.add_buffer("w", np.ones(64 * MB, np.uint8))
    index.create_archive_file(str(tmp_path / "weights.irpa"))
    mapped = weights.Weights.mapped(str(tmp_path / "weights.irpa"))
    source = mapped.archive()
    room = np.frombuffer(mmap.mmap(-1, 64 * MB, mmap.MAP_PRIVATE), np.uint8)
    drops, looks, advise, look = [], threading.Semaphore(0), weights.advise, weights._resident_pages
    monkeypatch.setattr(weights, "advise", lambda *given: drops.append(advise(*given)))
    monkeypatch.setattr(weights, "_resident_pages", lambda: looks.release() or look())

    def pack(steps):
        for number, (start, end) in enumerate(steps):
            while looks.acquire(blocking=False):
                pass
            assert looks.acquire(timeout=60)
            room[number * MB : (number + 1) * MB] = source[start * MB : end * MB : mmap.PAGESIZE].max()
        return len(drops)

    return lambda steps: mapped.forgetting_pages(lambda: pack(steps))


def test_a_matrix_that_is_read_column_by_column_is_not_fetched_again_and_again(drops_during):
    assert drops_during([(0, 64)] * 64) <= 1


def test_weights_that_are_read_in_turn_are_let_go_along_the_way(drops_during):
    assert drops_during([(start, start + 1) for start in range(64)]) >= 12
