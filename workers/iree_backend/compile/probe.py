"""Asks IREE's compiler what a set of target flags means, and remembers the answer on disk."""

import importlib.machinery
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from farm_runtime.records import Record
from workers.host.memo import remembered

_FORMAT = 2
_PROGRAM = """
func.func @double(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
_TIME_LIMIT_SECONDS = 120


class ProbeError(Exception):
    """The compiler is missing, or refuses the flags."""


class ProbedDevice(Record):
    """The one device that some flags choose, in the compiler's words."""

    kind: str
    """local, cuda, hip, vulkan and so on."""
    backend: str
    architecture: str
    cpu: str
    features: tuple[str, ...]
    chip: str
    """This and the rest are a GPU's."""
    types: tuple[str, ...]
    """Those that its code may compute in, such as fp32 and int64."""
    subgroup_sizes: tuple[int, ...]
    """Empty if its code uses no subgroups."""
    has_matrices: bool


def describe_device(flags: Sequence[str], *, machine: str = "", trial: bool = False) -> ProbedDevice:
    """`machine` identifies this machine where the flags mean something else on another one.

    With `trial`, a small program is compiled too: a GPU's name is looked up only when code is generated.
    """

    def ask() -> ProbedDevice:
        device = _parse(
            compile_program(_PROGRAM, [*flags, "--compile-to=preprocessing"]).decode(errors="replace")
        )
        if trial:
            compile_program(_PROGRAM, flags)
        return device

    question = (_FORMAT, (iree_package("compiler") / "version.py").read_text(), tuple(flags), machine, trial)
    return remembered("devices", question, ProbedDevice, ask)


def iree_package(name: str) -> Path:
    """Found without importing it, which takes longer than a whole cached build."""
    namespace = importlib.machinery.PathFinder.find_spec("iree")
    for folder in (namespace and namespace.submodule_search_locations) or ():
        if (Path(folder) / name / "version.py").is_file():
            return Path(folder) / name
    raise ProbeError(f"iree-base-{'compiler' if name == 'compiler' else 'runtime'} is not installed")


def compile_program(program: str, flags: Sequence[str]) -> bytes:
    command = [str(iree_package("compiler") / "_mlir_libs" / "iree-compile"), "-", *flags]
    try:
        run = subprocess.run(
            command, input=program.encode(), capture_output=True, timeout=_TIME_LIMIT_SECONDS
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise ProbeError(f"iree-compile did not run: {error}") from error
    complaints = run.stderr.decode(errors="replace").splitlines()
    # LLVM only warns about an unknown CPU or feature, and then compiles for something else.
    if ignored := [line for line in complaints if "is not a recognized" in line]:
        raise ProbeError(f"iree-compile says: {ignored[0].partition(' (ignoring')[0]}")
    if run.returncode:
        errors = [line.partition("error: ")[2] for line in complaints if "error: " in line]
        cause = next(iter(errors or complaints), f"exit status {run.returncode}")
        raise ProbeError(f"iree-compile says: {cause.removeprefix('iree-compile: ').partition('  Try:')[0]}")
    return run.stdout


def _parse(module: str) -> ProbedDevice:
    kinds = re.findall(r'#hal\.device\.target<"([^"]+)"', module)
    backends = re.findall(r'#hal\.executable\.target<"([^"]+)"', module)
    if len(kinds) != 1 or len(backends) != 1:
        raise ProbeError("the flags must choose exactly one device and one back end")

    def attribute(name: str) -> str:
        found = re.search(rf'\b{name} = "([^"]*)"', module)
        return found[1] if found else ""

    def listed(name: str) -> list[str]:
        found = re.search(rf"\b{name} = +(\[[^]]*|[\w|]+)", module)
        return re.findall(r"\w+", found[1]) if found and found[1] != "none" else []

    # A feature may be named several times, and the last mention holds.
    enabled = {entry[1:]: entry[0] == "+" for entry in attribute("cpu_features").split(",") if entry}
    return ProbedDevice(
        kind=kinds[0],
        backend=backends[0],
        architecture=attribute("target_triple").partition("-")[0],
        cpu=attribute("cpu"),
        features=tuple(sorted(feature for feature, on in enabled.items() if on)),
        chip=attribute("arch"),
        types=tuple(listed("compute")),
        subgroup_sizes=tuple(map(int, listed("subgroup_size_choices") if listed("subgroup") else ())),
        has_matrices=bool(listed("mma")),
    )
