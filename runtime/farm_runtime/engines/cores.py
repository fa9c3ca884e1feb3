"""How many cores this process may keep busy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores() -> int:
    """The CPUs of its affinity mask, or fewer if a cgroup's quota pays for fewer. At least 1."""
    return max(1, min([len(allowed_cpus()), *map(int, _quotas())]))


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """Of the allowed CPUs, counting the hardware threads of one core once."""
    places = (f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in allowed_cpus())
    return len({_text(_ROOT / place) or place for place in places})


def default_threads() -> int:
    """A second thread on one core only competes with the first for its vector units."""
    return min(usable_cores(), physical_cores())


def _quotas() -> Iterator[float]:
    """In CPUs, for the process's cgroup and those above it, in both versions of cgroups."""
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the mount shows only the last part of the path, so its top is the one that exists.
        inside = Path(group.lstrip("/"))
        for folder in (_ROOT / "sys/fs/cgroup" / controllers / each for each in (inside, *inside.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with contextlib.suppress(ValueError):  # No such files, or the word "max".
                quota, period = map(int, " ".join(_text(folder / name) for name in files).split())
                if quota > 0:
                    yield quota / period


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
