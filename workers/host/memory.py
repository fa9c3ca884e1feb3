"""How much memory a task may take on this machine, and how much it has taken."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

LEAST_FOR_A_TASK = 1 << 30
"""Enough for IREE's compiler on any usual shard."""
_FOR_TASKS = 0.75
"""Of a machine's memory. The rest is for the driver, Ray and the system."""
_POLL_SECONDS = 0.1
_ROOT = Path("/")


def memory_for_tasks() -> int:
    """Of the machine's memory, or of less if a cgroup allows less."""
    return int(_FOR_TASKS * min([psutil.virtual_memory().total, *_cgroup_limits()]))


def default_cap(share: float) -> int:
    """For a task that has this share of its node. It is less while other programs leave less."""
    whole = memory_for_tasks()
    spare = min(whole * share, _FOR_TASKS * psutil.virtual_memory().available)
    return min(whole, max(int(spare), LEAST_FOR_A_TASK))


def too_much(cap: int | None) -> str:
    return f"used over {cap or 0:,} bytes (shard_memory_limit)"


def kills_for_memory() -> int:
    """How many processes the kernel has ended for lack of memory, in any cgroup."""
    counts = dict(line.split() for line in _text(_ROOT / "proc/vmstat").splitlines())
    return int(counts.get("oom_kill", 0))


def die_first() -> None:
    """If memory runs out all the same, the kernel ends this process, and spares other programs."""
    with contextlib.suppress(OSError):
        (_ROOT / "proc/self/oom_score_adj").write_text("1000")


@contextlib.contextmanager
def within_memory(cap: int | None) -> Iterator[None]:
    """For Python that runs in the worker's own main thread. Raises MemoryError once it has grown by `cap`."""
    if cap is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    process = psutil.Process()
    most = process.memory_info().rss + cap

    def look(*_: object) -> None:
        if process.memory_info().rss > most:
            raise MemoryError(too_much(cap))

    before = signal.signal(signal.SIGVTALRM, look)
    signal.siginterrupt(signal.SIGVTALRM, False)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _POLL_SECONDS, _POLL_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # A signal may still be on its way to another thread, and by default it would end the process.
        signal.signal(signal.SIGVTALRM, before if callable(before) else signal.SIG_IGN)


def _cgroup_limits() -> Iterator[int]:
    """Of the process's cgroup and those above it, in both versions of cgroups."""
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        inside = Path(group.lstrip("/"))
        for folder in (inside, *inside.parents):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            if (limit := _text(_ROOT / "sys/fs/cgroup" / controllers / folder / name)).isdigit():
                yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
