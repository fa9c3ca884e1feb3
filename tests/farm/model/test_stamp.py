from types import SimpleNamespace

import pytest

from farm.model import stamp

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
