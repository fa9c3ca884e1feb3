"""Other CPUs, under qemu-user, and a GPU in software."""

import atexit
import functools
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from workers.version import installed

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
NO_GPU = {"VK_DRIVER_FILES": "/nonexistent", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
"""The environment of a process that finds none, whatever this machine has."""


def software_vulkan():
    """The environment of a process whose one Vulkan device is Mesa's, which runs on the CPU."""
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        pytest.skip("needs Debian's mesa-vulkan-drivers")
    return {"VK_DRIVER_FILES": ":".join(map(str, drivers))}


def as_x86(cpu):
    """What goes before a command, to run it on a CPU by qemu's name."""
    if not shutil.which("qemu-x86_64") or platform.machine() != "x86_64":
        pytest.skip("needs x86-64, and Debian's qemu-user")
    return ["qemu-x86_64", "-cpu", cpu]


def x86_run_module(cpu):
    import iree._runtime_libs

    return [*as_x86(cpu), Path(iree._runtime_libs.__file__).with_name("iree-run-module")]


def arm_run_module(cpu):
    """The command of `iree-run-module`, on a CPU by qemu's name."""
    if not shutil.which("qemu-aarch64") or not ARM_LIBRARIES.exists():
        pytest.skip("needs Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross")
    return ["qemu-aarch64", "-cpu", cpu, "-L", ARM_LIBRARIES, _downloaded()]


@functools.cache
def _downloaded():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", folder]
    wanted = f"iree-base-runtime=={installed('iree-base-runtime')}"
    subprocess.run([*download, "--platform=manylinux_2_28_aarch64", wanted], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        tool = Path(wheel.extract("iree/_runtime_libs/iree-run-module", folder))
    tool.chmod(0o755)
    return tool
