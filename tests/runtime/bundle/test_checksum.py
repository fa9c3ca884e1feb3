import os

import numpy as np
import pytest
import xxhash

from farm_runtime.bundle.checksum import checksum_of

BLOCK = 16 << 20


@pytest.mark.parametrize("length", [0, 1, BLOCK, 2 * BLOCK + 5])
@pytest.mark.parametrize("cores", [1, 3])
def test_it_is_the_formats_on_any_number_of_cores(tmp_path, monkeypatch, length, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    (tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(length))
    blocks = (xxhash.xxh3_128_digest(content[start : start + BLOCK]) for start in range(0, length, BLOCK))
    with (tmp_path / "file").open("rb") as file:
        assert checksum_of(file.fileno()) == xxhash.xxh3_128_hexdigest(b"".join(blocks))


def test_a_file_that_cannot_be_read_raises(tmp_path):
    (tmp_path / "file").write_bytes(b"weights")
    with (tmp_path / "file").open("ab") as file, pytest.raises(OSError, match="Bad file descriptor"):
        checksum_of(file.fileno())
