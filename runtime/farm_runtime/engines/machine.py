"""This machine's CPU, and whether it can run the code of a target."""

import functools
import importlib.machinery
import platform
import re
from pathlib import Path

from farm_runtime.bundle.target import Target
from farm_runtime.engines.cpu_features import kernel_names, shown_by_kernel, without_harmless

CPU_DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")

_CPUINFO = Path("/proc/cpuinfo")
_FLAG_FIELDS = ("flags", "Features")
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "CPU implementer", "CPU part")


def host_architecture() -> str:
    return architecture_named(platform.machine())


def architecture_named(spelling: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(spelling.lower(), spelling.lower())


def machine_identity() -> str:
    """Equal on two machines only if "host" means the same on both: a home folder may be shared."""
    return repr((platform.machine(), _cpuinfo() or platform.node()))


def confirmed_features() -> set[str] | None:
    """The features that the kernel reports on every core, or None on a system that reports none."""
    cores = [set(value.split()) for field, value in _cpuinfo() if field in _FLAG_FIELDS]
    return shown_by_kernel(host_architecture(), set.intersection(*cores)) if cores else None


def why_not_runnable(target: Target) -> str | None:
    """Why this CPU cannot run a CPU target's code. Whether a GPU is there, only its driver can say."""
    if not target.is_cpu:
        return None
    architecture = host_architecture()
    if target.architecture != architecture:
        return f"it is compiled for {target.architecture}, and this machine is {architecture}"

    confirmed = confirmed_features()
    missing = without_harmless(architecture, target.features) - (confirmed or set())
    # The kernel is silent on some new features. The compiler, where installed, asks the CPU itself.
    if unreported := missing if confirmed is None else missing - kernel_names(architecture).keys():
        missing = missing - unreported.intersection(_features_by_compiler())
    return f"this CPU lacks {', '.join(sorted(missing))}" if missing else None


@functools.cache
def _features_by_compiler() -> frozenset[str]:
    """Empty unless IREE's compiler happens to be installed."""
    import subprocess

    package = importlib.machinery.PathFinder.find_spec("iree")
    for folder in (package and package.submodule_search_locations) or ():
        if (compiler := Path(folder, "compiler/_mlir_libs/iree-compile")).exists():
            flags = [*CPU_DEVICE_FLAGS, "--iree-llvmcpu-target-cpu=host", "--compile-to=preprocessing"]
            said = subprocess.run([compiler, "-", *flags], input="module {}", capture_output=True, text=True)
            # A feature may be named several times, and the last mention holds.
            signs = {name: sign for sign, name in re.findall(r'[",]([+-])([\w.-]+)', said.stdout)}
            return frozenset(name for name, sign in signs.items() if sign == "+")
    return frozenset()


@functools.cache
def _cpuinfo() -> tuple[tuple[str, str], ...]:
    """The distinct lines that describe a core, without those that drift, such as its clock."""
    try:
        lines = set(_CPUINFO.read_text().splitlines())
    except OSError:
        return ()
    fields = ((field.strip(), value.strip()) for field, _, value in (line.partition(":") for line in lines))
    return tuple(sorted(pair for pair in fields if pair[0] in _FLAG_FIELDS + _MODEL_FIELDS))
