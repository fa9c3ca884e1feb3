"""This machine's CPU, and whether it can run the code of a target."""

import functools
import platform
import subprocess
from pathlib import Path

from farm_runtime.bundle.target import Target
from farm_runtime.cpus import cpuid
from farm_runtime.cpus.features import flags_in_sysctl, shown_by_arm_flags, without_harmless

_CPUINFO = Path("/proc/cpuinfo")
_SAME_IN_LINUX = ("avx", "avx2", "avx512f")
"""Linux has the same names for these, and can be told to withhold them from programs."""
_FLAG_FIELDS = ("flags", "Features")
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "CPU implementer", "CPU part")


def host_architecture() -> str:
    return architecture_named(platform.machine())


def architecture_named(spelling: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(spelling.lower(), spelling.lower())


def machine_identity() -> str:
    """Equal on two machines only if "host" means the same on both: a home folder may be shared."""
    return repr((platform.machine(), _cpuinfo() or platform.node()))


def confirmed_features() -> set[str]:
    """Those that code may use on every core."""
    cores = [set(value.split()) for field, value in _cpuinfo() if field in _FLAG_FIELDS]
    if host_architecture() == "x86_64":
        withheld = {feature for feature in _SAME_IN_LINUX for flags in cores if feature not in flags}
        return cpuid.features_in(cpuid.words_here()) - withheld
    return shown_by_arm_flags(set.intersection(*cores) if cores else flags_in_sysctl(_sysctl()))


def why_not_runnable(target: Target) -> str | None:
    """Why this CPU cannot run a CPU target's code. Whether a GPU is there, only its driver can say."""
    if not target.is_cpu:
        return None
    architecture = host_architecture()
    if target.architecture != architecture:
        return f"it is compiled for {target.architecture}, and this machine is {architecture}"
    missing = without_harmless(architecture, target.features) - confirmed_features()
    return f"this CPU lacks {', '.join(sorted(missing))}" if missing else None


@functools.cache
def _sysctl() -> str:
    if platform.system() != "Darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "hw.optional.arm"], capture_output=True, text=True).stdout


@functools.cache
def _cpuinfo() -> tuple[tuple[str, str], ...]:
    """The distinct lines that describe a core, without those that drift, such as its clock."""
    try:
        lines = set(_CPUINFO.read_text().splitlines())
    except OSError:
        return ()
    fields = ((field.strip(), value.strip()) for field, _, value in (line.partition(":") for line in lines))
    return tuple(sorted(pair for pair in fields if pair[0] in _FLAG_FIELDS + _MODEL_FIELDS))
