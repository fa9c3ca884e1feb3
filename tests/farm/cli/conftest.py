import gc
import logging
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from farm.cli import main
from tests.harness.layers import layered_model, sample_input


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs `farm` in this process, in a folder with `model.onnx` and `in.npz`. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    onnx.save(layered_model(), "model.onnx")
    np.savez("in.npz", x=sample_input())
    thresholds = gc.get_threshold()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["farm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capfd.readouterr())

    yield run
    gc.set_threshold(*thresholds)
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="session")
def first_build(tmp_path_factory, ray_address):
    """The folder and the report of one real build of the model, at batch=1."""
    folder = tmp_path_factory.mktemp("first")
    onnx.save(layered_model(), folder / "model.onnx")
    places = {"output": folder / "build", "cache": folder / "cache", "address": ray_address}
    report = farm.build(folder / "model.onnx", dims={"batch": 1}, **places)
    assert report.ok, report.jobs[0].error
    return folder, report


@pytest.fixture
def built(cli, first_build):
    """Puts that build's `build/` and cache in the folder of `cli`."""
    for name in ("build", "cache"):
        shutil.copytree(first_build[0] / name, name)
    return Path("build/model")
