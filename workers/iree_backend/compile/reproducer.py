"""The files of a bug report to IREE: they fail the same way with its stock tools alone."""

import io
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.parameters import SCOPE, ArchiveLayout
from workers.iree_backend.compile import gpu_kernels, subnormals
from workers.iree_backend.link.conventions import REPORT_LENGTH

_MAX_DATA_BYTES = 8 << 20
_RUN_FLAGS = "run.flags"


def parameter_archive(weights: Sequence[NDArray[Any]]) -> bytes:
    """A shard's weights, as IREE's tools read them."""
    layout, archive = ArchiveLayout(), io.BytesIO()
    data = [(layout.reserve(weight.nbytes), weight.tobytes()) for weight in weights]
    for offset, part in (*data, *layout.index([(offset, len(part)) for offset, part in data])):
        archive.seek(offset)
        archive.write(part)
    return archive.getvalue()


def run_files(
    inputs: Sequence[NDArray[Any]], weights: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]
) -> dict[str, bytes]:
    """The data of a run that went wrong. Empty if it is too large to keep."""
    if sum(array.nbytes for array in (*inputs, *weights, *expected)) > _MAX_DATA_BYTES:
        return {}
    files = {"weights.irpa": parameter_archive(weights)}
    flags = ["--module=shard.vmfb", "--function=main", f"--parameters={SCOPE}=weights.irpa"]
    for flag, arrays in (("input", inputs), ("expected_output", expected)):
        for index, array in enumerate(arrays):
            saved = io.BytesIO()
            np.save(saved, array)
            files[f"{flag}{index}.npy"] = saved.getvalue()
            flags.append(f"--{flag}=@{flag}{index}.npy")
    return files | {_RUN_FLAGS: "\n".join([*flags, ""]).encode()}


def reproducer(
    graph: bytes,
    mlir: str,
    flags: Sequence[str],
    driver: str,
    run: dict[str, bytes],
    *,
    has_report: bool = False,
) -> dict[str, bytes]:
    if has_report and _RUN_FLAGS in run:
        run = run | {_RUN_FLAGS: run[_RUN_FLAGS] + f"--expected_output={REPORT_LENGTH}xi64=0\n".encode()}
    lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"']
    if mlir:
        resuming = [gpu_kernels.RESUMING] if gpu_kernels.is_mended(mlir) else []
        lines.append(shlex.join(["iree-compile", "shard.mlir", *flags, *resuming, "-o", "shard.vmfb"]))
    else:
        lines.append("iree-import-onnx shard.onnx -o shard.mlir")
    if _RUN_FLAGS in run:
        lines.append(f"iree-run-module --device={driver} --flagfile={_RUN_FLAGS}")
    script = "\n".join([*lines, ""]).encode()
    files = {"shard.onnx": graph, "shard.mlir": mlir.encode(), "reproduce.sh": script}
    return files | subnormals.files(flags) | run
