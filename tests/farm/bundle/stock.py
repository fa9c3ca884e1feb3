"""Runs an exported folder under IREE's own `iree-run-module`."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from farm_runtime.engines.reference import Reference

RUN_MODULE = [str(Path(sys.executable).with_name("iree-run-module"))]


def run_on_stock(folder, arrays, result_count, *, flags="run.flags", tool=RUN_MODULE):
    for number, array in enumerate(arrays):
        np.save(folder / f"in{number}.npy", array)
    inputs = [f"--input=@in{number}.npy" for number in range(len(arrays))]
    outputs = [f"--output=@out{number}.npy" for number in range(result_count)]
    ran = subprocess.run(
        [*tool, f"--flagfile={flags}", *inputs, *outputs],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ran.returncode == 0, ran.stderr
    return [np.load(folder / f"out{number}.npy") for number in range(result_count)]


def assert_stock_agrees(folder, model, feeds, *, tolerance=1e-4, **how):
    """`feeds` are in the model's order."""
    expected = Reference(str(model)).run(feeds)
    for actual, array in zip(
        run_on_stock(folder, feeds.values(), len(expected), **how), expected, strict=True
    ):
        assert actual.shape == array.shape
        np.testing.assert_allclose(actual, array, rtol=tolerance, atol=tolerance)
