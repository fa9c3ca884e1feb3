"""Runs an exported folder under IREE's own `iree-run-module`."""

import subprocess
import sys
from pathlib import Path

import iree.runtime
import numpy as np

from farm_runtime.engines.reference import Reference

RUN_MODULE = [str(Path(sys.executable).with_name("iree-run-module"))]


def run_on_stock(folder, arrays, result_count, **how):
    ran = _run(folder, arrays, result_count, **how)
    assert ran.returncode == 0, ran.stderr
    return [np.load(folder / f"out{number}.npy") for number in range(result_count)]


def _run(folder, arrays, result_count, *, flags="run.flags", tool=RUN_MODULE):
    for number, array in enumerate(arrays):
        np.save(folder / f"in{number}.npy", array)
    inputs = [f"--input=@in{number}.npy" for number in range(len(arrays))]
    outputs = [f"--output=@out{number}.npy" for number in range(result_count)]
    return subprocess.run(
        [*tool, f"--flagfile={flags}", *inputs, *outputs],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )


def refusal_of_stock(folder, arrays, **how):
    """The message of an error, which is neither an answer nor a crash."""
    ran = _run(folder, arrays, 0, **how)
    assert ran.returncode > 0, ran
    return ran.stderr


def stock_context(folder):
    """`main` in one context of IREE's own Python bindings, with nothing of the farm's."""
    instance, index = iree.runtime.VmInstance(), iree.runtime.ParameterIndex()
    index.load(str(folder / "weights.irpa"))
    config = iree.runtime.Config("local-task")
    modules = iree.runtime.load_vm_modules(
        iree.runtime.create_io_parameters_module(instance, index.create_provider(scope="model")),
        iree.runtime.create_hal_module(instance, config.device),
        iree.runtime.VmModule.copy_buffer(instance, (folder / "model.vmfb").read_bytes()),
        config=config,
    )

    def main(*arrays):
        results = modules[-1].main(*arrays)
        return [each.to_host().copy() for each in (results if isinstance(results, tuple) else [results])]

    return main


def assert_stock_agrees(folder, model, feeds, *, tolerance=1e-4, **how):
    """`feeds` are in the model's order."""
    expected = Reference(str(model)).run(feeds)
    for actual, array in zip(
        run_on_stock(folder, feeds.values(), len(expected), **how), expected, strict=True
    ):
        assert actual.shape == array.shape
        np.testing.assert_allclose(actual, array, rtol=tolerance, atol=tolerance)
