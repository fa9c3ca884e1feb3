import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import farm
from farm.model import stamp
from tests.farm.model.test_source import WEIGHT, small_model

MILLISECOND = 10**6
WHOLE_SECOND = 1_800_000_000 * 10**9


@pytest.mark.parametrize(
    ("changed", "age_ms", "is_settled", "waits"),
    [
        (WHOLE_SECOND + 1, 5, True, [0.015]),
        (WHOLE_SECOND + 1, 21, True, []),
        (WHOLE_SECOND + 1, -60_000, False, []),
        (WHOLE_SECOND, 500, False, []),
        (WHOLE_SECOND, 2001, True, []),
    ],
    ids=["new", "old", "from a clock that is ahead", "new on a coarse clock", "old on a coarse clock"],
)
def test_a_build_waits_out_a_short_tick_and_distrusts_a_long_one(
    monkeypatch, changed, age_ms, is_settled, waits
):
    slept = []
    clock = SimpleNamespace(time_ns=lambda: changed + age_ms * MILLISECOND, sleep=slept.append)
    monkeypatch.setattr(stamp, "time", clock)
    assert (
        stamp.Stamp(path="model.onnx", inode=1, size=1, modified=changed, changed=changed).settle()
        == is_settled
    )
    assert slept == waits


@pytest.mark.parametrize("in_memory", [False, True], ids=["on disk", "in /dev/shm"])
def test_weights_that_change_through_a_mapping_are_built(lab, in_memory):
    def build():
        (job,) = farm.build(model, options={"opt_out": "*"}, output=lab.output, cache=lab.cache).jobs
        return job.unchanged, farm.load(lab.output / "model").run(None, {"x": 0 * WEIGHT})[0][0]

    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else lab.folder) as folder:
        model = Path(folder, "model.onnx")
        onnx.save(small_model(), model, save_as_external_data=True, location="data")
        weights = np.memmap(Path(folder, "data"), np.float32, "r+")
        for value in (1, 2, 3):
            weights[0] += 1
            assert [build(), build()] == [(False, value), (True, value)]
