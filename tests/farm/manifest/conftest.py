import textwrap
from pathlib import Path

import pytest

from farm.manifest import read_jobs
from farm_runtime.errors import UsageError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a manifest in a folder that has m.onnx and sample.npz."""
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").touch()
    Path("sample.npz").touch()

    def read(text: str | bytes, file: str = "jobs.yaml", **flags):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_bytes(
            text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        )
        return read_jobs(file, **flags).jobs

    return read


@pytest.fixture
def refusal(read):
    def refusal(*args, **flags) -> str:
        with pytest.raises(UsageError) as raised:
            read(*args, **flags)
        return str(raised.value)

    return refusal
