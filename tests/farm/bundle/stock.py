"""Runs an exported folder under IREE's own `iree-run-module`."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from farm_runtime.engines.reference import Reference

RUN_MODULE = [str(Path(sys.executable).with_name("iree-run-module"))]


def assert_stock_agrees(folder, model, feeds, *, flags="run.flags", tool=RUN_MODULE, tolerance=1e-4):
    """`feeds` are in the model's order."""
    expected = Reference(str(model)).run(feeds)
    for number, array in enumerate(feeds.values()):
        np.save(folder / f"in{number}.npy", array)
    inputs = [f"--input=@in{number}.npy" for number in range(len(feeds))]
    outputs = [f"--output=@out{number}.npy" for number in range(len(expected))]
    ran = subprocess.run(
        [*tool, f"--flagfile={flags}", *inputs, *outputs],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ran.returncode == 0, ran.stderr
    for number, array in enumerate(expected):
        actual = np.load(folder / f"out{number}.npy")
        assert actual.shape == array.shape
        np.testing.assert_allclose(actual, array, rtol=tolerance, atol=tolerance)
