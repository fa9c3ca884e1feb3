"""Whether this machine's GPU can run a target's code, so that a wrong answer from it is the code's fault.

Only other processes open the GPU: its driver starts threads, which a worker's forks would lack.
"""

import os
import re
import subprocess
import sys

from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from workers.host.memo import remembered
from workers.iree_backend.compile.probe import (
    ProbedDevice,
    ProbeError,
    compile_program,
    describe_device,
    iree_package,
)
from workers.version import installed

_TIME_LIMIT_SECONDS = 60
_MAKERS = {"sm_": 0x10DE, "gfx": 0x1002, "rdna": 0x1002, "valhall": 0x13B5, "adreno": 0x5143}
"""Their numbers in Vulkan, by the start of IREE's names for their chips."""


class _Passed(Record):
    """That a GPU passed its trial."""


def why_gpu_is_unfit(target: Target, *, afresh: bool = False) -> str | None:
    """A GPU that has passed its trial is spared the next, unless `afresh`. A failure is never remembered."""
    try:
        found = _first_device(target.driver)
        if not found:
            return f"this machine has no {target.driver} device"
        wanted = describe_device(target.flags)
        if target.driver == "vulkan" and (lack := _lack_in_vulkan(wanted, found)):
            return f"this machine's vulkan device {lack}"
        if afresh:
            _trial(target, wanted)
        else:
            question = (found, target.flags, installed("iree-base-compiler"), installed("iree-base-runtime"))
            remembered("gpus", question, _Passed, lambda: _trial(target, wanted))
    except (ProbeError, OSError, subprocess.TimeoutExpired) as error:
        return f"this machine's {target.driver} device failed a trial: {error}"
    return None


def _first_device(driver: str) -> str:
    """All that the runtime says of the device that it would open. With no such driver, this takes milliseconds."""
    command = [str(iree_package("_runtime_libs") / "iree-run-module"), f"--dump_devices={driver}"]
    dump = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT_SECONDS).stdout
    return "".join(dump.decode(errors="replace").split("# --device=")[1:2])


def _lack_in_vulkan(wanted: ProbedDevice, found: str) -> str | None:
    """CUDA and HIP refuse code for another chip. Vulkan runs it, and may give wrong answers."""

    def number(field: str) -> int:
        stated = re.search(rf"\b{field}(?:: |=)(0x[0-9a-f]+|\d+)", found)
        return int(stated[1], 0) if stated else 0

    if not wanted.subgroup_sizes:
        return None
    if not any(
        wanted.chip.startswith(start) and number("vendor_id") == each for start, each in _MAKERS.items()
    ):
        return f"is not by the maker of {wanted.chip}"
    for size in wanted.subgroup_sizes:
        if not number("minSubgroupSize") <= size <= number("maxSubgroupSize"):
            return f"has no subgroups of {size}"
    return (
        "has no matrix instructions" if wanted.has_matrices and "cooperativeMatrix=yes" not in found else None
    )


def _trial(target: Target, wanted: ProbedDevice) -> _Passed:
    """Raises ProbeError unless a small program for the target loads, and computes in each of the target's types."""
    module = compile_program(_doubling(wanted.types), (*target.flags, "--iree-input-demote-f64-to-f32=false"))
    ran = subprocess.run(
        [sys.executable, "-P", "-m", "workers.host.gpu_trial", target.driver],
        input=module,
        capture_output=True,
        timeout=_TIME_LIMIT_SECONDS,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if ran.returncode:
        last = re.split(r"^(?=\w*Error: )", ran.stderr.decode(errors="replace"), flags=re.MULTILINE)[-1]
        raise ProbeError(" ".join(last.split())[:300] or f"exit status {ran.returncode}")
    return _Passed()


def _doubling(types: tuple[str, ...]) -> str:
    """`main` doubles its input. Each type computes `2x - x`, for the next to start from."""
    whole, lines, x = "tensor<4xf32>", [], "%x"
    for name in types:
        is_float = name.startswith("fp")
        own = f"tensor<4x{name.replace('fp', 'f').replace('int', 'i')}>"
        there, back = {"fp16": ("truncf", "extf"), "fp32": ("bitcast",) * 2, "fp64": ("extf", "truncf")}.get(
            name, ("fptosi", "sitofp")
        )
        lines += [
            f"%{name} = arith.{there} {x} : {whole} to {own}",
            f"%twice_{name} = arith.add{'f' if is_float else 'i'} %{name}, %{name} : {own}",
            f"%back_{name} = arith.{back} %twice_{name} : {own} to {whole}",
            f"%x_{name} = arith.subf %back_{name}, %x : {whole}",
        ]
        x = f"%x_{name}"
    lines += [f"%y = arith.addf {x}, %x : {whole}", f"return %y : {whole}"]
    return "\n".join([f"func.func @main(%x: {whole}) -> {whole} {{", *lines, "}"])
