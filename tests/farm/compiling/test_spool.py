import tempfile

import pytest

from farm.compiling.spool import Spool
from farm.reporting.report import Fallback


@pytest.mark.parametrize("count", [0, 3, 2000])
@pytest.mark.parametrize("has_disk", [True, False])
def test_gives_back_what_it_was_given(tmp_path, monkeypatch, count, has_disk):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "absent"))
    records = [Fallback(node=f"n{number}", op="Relu", reason="é" * number) for number in range(count)]
    spool = Spool(Fallback)
    for record in records:
        spool.add(record)
    assert list(spool.drain()) == records
