"""The command lines of IREE's compiler. Finding it imports none of it."""

import importlib.util
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from workers.version import installed

CPU_DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
_IDLE_ON_A_CPU = (
    *("hal_target_cuda", "hal_target_metal_spirv", "hal_target_rocm", "hal_target_vulkan_spirv"),
    *("input_stablehlo", "input_tosa"),
)
CPU_ONLY = tuple(f"--iree-plugin=-{plugin}" for plugin in _IDLE_ON_A_CPU)
"""They do not change the code. Each plug-in loads dialects, whose patterns every clean-up pass collects anew."""


class LinkError(Exception):
    """IREE did not accept the linked module."""


def compiler_release() -> str:
    return installed("iree-base-compiler")


@cache
def stock_compiler() -> str:
    """The binary itself: the `iree-compile` on the PATH is a Python script that takes longer to start."""
    spec = importlib.util.find_spec("iree.compiler")
    assert spec is not None and spec.origin is not None
    return str(Path(spec.origin).parent / "_mlir_libs" / "iree-compile")


def serialise(module_text: str) -> bytes:
    """The `.vmfb` of a module in the VM dialect."""
    return _compile(module_text, "--compile-mode=vm", "--iree-vm-bytecode-module-strip-source-map")


def compile_executable(source: str, architecture: str) -> bytes:
    """The machine code of one `hal.executable.source`, for any CPU of the architecture."""
    return _compile(
        source,
        "--compile-mode=hal-executable",
        *CPU_ONLY,
        *CPU_DEVICE_FLAGS,
        f"--iree-llvmcpu-target-triple={architecture}-unknown-linux-gnu",
        "--iree-llvmcpu-target-cpu=generic",
        "--iree-llvmcpu-debug-symbols=false",
    )


def _compile(text: str, *flags: str) -> bytes:
    command = [stock_compiler(), "-", "--mlir-disable-threading", *flags]
    # IREE hands the paths of its temporary files to a shell without quoting them.
    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, cwd=folder, env={**os.environ, "TMPDIR": "."}
        )
    if done.returncode:
        raise LinkError(done.stderr.decode(errors="replace")[:2000] or f"exit status {done.returncode}")
    return done.stdout
