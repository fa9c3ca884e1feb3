"""Runs work that may crash, hang or eat all memory in a child process, and accounts for what it used."""

import contextlib
import faulthandler
import os
import select
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NoReturn

import psutil

from workers.host.lifetime import die_with_parent, guarded_group, has_exited
from workers.host.memory import die_first, kills_for_memory, too_much
from workers.messages.requests import Limits
from workers.messages.results import FailureKind, describe_bug

_POLL_SECONDS = 0.02
_FAMILY_SECONDS = 0.4
"""Finding a child's own children means reading the state of every process, so it is done less often."""
_KEPT_OUTPUT_BYTES = 1 << 22
_LONGEST_ALARM_SECONDS = 1 << 30
_QUICK_CRASH = {"LLVM_DISABLE_SYMBOLIZATION": "1"}
"""Naming the frames of a crash takes LLVM a second, and only the first line is kept."""
_BUG = 70
"""The exit status of a child whose work raised an exception that nobody expected."""
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGBUS, signal.SIGTRAP)
_OUT_OF_MEMORY = (
    "out of memory",
    "bad_alloc",
    "MemoryError",
    "Cannot allocate memory",
    "Unable to allocate",
    "Failed to allocate memory",
)
_HOST_TROUBLE = (
    "No space left on device",
    "Disk quota exceeded",
    "File too large",
    "Too many open files",
    "Resource temporarily unavailable",
)


@dataclass(frozen=True)
class Ended:
    """How a child ended. `trouble` is None if it did its work."""

    trouble: FailureKind | None
    value: bytes
    output: str


class Sandbox:
    """Forks, so that a child starts with every import and all data in place."""

    def __init__(
        self, limits: Limits, threads: int | None = None, stop: threading.Event | None = None
    ) -> None:
        """`stop` ends a child's time, from another thread."""
        self.cpu_seconds = 0.0
        self.peak_memory_bytes = 0
        self.limits = limits
        self._threads, self._stop = threads, stop

    def execute(self, command: Sequence[str], folder: str) -> Ended:
        """`folder` is the command's own scratch space."""

        def become_command() -> bytes:
            enlist()
            os.chdir(folder)
            # Relative, because IREE gives these paths to a shell unquoted, and the folder's may hold a space.
            os.execve(command[0], list(command), {**os.environ, **_QUICK_CRASH, "TMPDIR": "."})

        with guarded_group() as enlist:
            return self.call(become_command, lambda error: isinstance(error, OSError))

    def call(
        self, work: Callable[[], bytes], is_refusal: Callable[[BaseException], bool] = lambda _: False
    ) -> Ended:
        """An exception out of `work` is `internal`, the farm's own bug, unless it `is_refusal`."""
        reader, writer = os.pipe()
        with tempfile.TemporaryFile() as value:
            parent, kills = os.getpid(), kills_for_memory()
            child = os.fork()
            if child == 0:
                self._be_child(work, is_refusal, parent, writer, value)
            os.close(writer)
            try:
                stopped, output = self._watch(child, reader)
            finally:
                os.close(reader)
                status = self._reap(child)
            value.seek(0)
            ended = _ended(stopped, os.waitstatus_to_exitcode(status), value.read(), output, self.limits)
        if ended.trouble == "interrupted" and kills_for_memory() > kills:
            return Ended("out_of_memory", b"", "the machine had no memory left, so the kernel ended it")
        return ended

    def _be_child(
        self,
        work: Callable[[], bytes],
        is_refusal: Callable[[BaseException], bool],
        parent: int,
        writer: int,
        value: IO[bytes],
    ) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            die_with_parent()
            die_first()
            if os.getppid() == parent:
                os.dup2(writer, 1)
                os.dup2(writer, 2)
                # Ray's handlers would report the child's crash as the worker's.
                faulthandler.disable()
                for number in (*_FAULTS, signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, signal.SIG_DFL)
                self._keep_to_granted_cores()
                value.write(work())
                value.flush()
                status = 0
        except BaseException as error:
            status = 1 if is_refusal(error) else _BUG
            said = describe_bug(error) if status == _BUG else f"{type(error).__name__}: {error}"
            os.write(2, f"{said}\n".encode(errors="replace"))
        finally:
            os._exit(status)

    def _keep_to_granted_cores(self) -> None:
        """LLVM has no flag for the size of its thread pool: it counts the cores that it may run on."""
        cores = sorted(os.sched_getaffinity(0))
        if self._threads is not None and 1 < self._threads < len(cores):
            first = os.getpid() % len(cores)
            os.sched_setaffinity(0, (cores * 2)[first : first + self._threads])

    def _watch(self, child: int, reader: int) -> tuple[FailureKind | None, str]:
        deadline = time.monotonic() + self.limits.seconds
        output = bytearray()
        talking, family, listed = [reader], [child], time.monotonic()
        while talking or not has_exited(child):
            if select.select(talking, [], [], _POLL_SECONDS if talking else 0.001)[0]:
                chunk = os.read(reader, 1 << 16)
                output += chunk[: _KEPT_OUTPUT_BYTES - len(output)]
                talking = talking if chunk else []
            elif has_exited(child):
                break
            if time.monotonic() > deadline or (self._stop and self._stop.is_set()):
                return "timed_out", ""
            if self.limits.memory_bytes is None:
                continue
            if time.monotonic() > listed + _FAMILY_SECONDS:
                family, listed = _family_of(child), time.monotonic()
            if sum(map(_memory_of, family)) > self.limits.memory_bytes:
                return "out_of_memory", ""
        return None, output.decode(errors="replace")

    def _reap(self, child: int) -> int:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                kill(child, signal.SIGKILL)
        _, status, usage = os.wait4(child, 0)
        self.cpu_seconds += usage.ru_utime + usage.ru_stime
        self.peak_memory_bytes = max(self.peak_memory_bytes, usage.ru_maxrss * 1024)
        return status


class OutOfTime(BaseException):
    """Not an `Exception`, so that no handler in the interrupted code takes it."""


@contextlib.contextmanager
def within_time(limits: Limits) -> Iterator[None]:
    """The time limit, for Python that runs in the worker's own main thread."""

    def interrupt(*_: object) -> NoReturn:
        raise OutOfTime(_too_late(limits))

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(limits.seconds, _LONGEST_ALARM_SECONDS))
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _too_late(limits: Limits) -> str:
    return f"not done after {limits.seconds:g} s (shard_time_limit)"


def _family_of(child: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [child, *(each.pid for each in psutil.Process(child).children(recursive=True))]
    return [child]


def _memory_of(process: int) -> int:
    """Without the pages of files, which are shared, and which the system can take back."""
    with contextlib.suppress(psutil.Error):
        held = psutil.Process(process).memory_info()
        return int(held.rss - held.shared)
    return 0


def _ended(stopped: FailureKind | None, code: int, value: bytes, output: str, limits: Limits) -> Ended:
    if stopped == "timed_out":
        return Ended(stopped, b"", _too_late(limits))
    if stopped == "out_of_memory":
        return Ended(stopped, b"", too_much(limits.memory_bytes))
    if code == 0:
        return Ended(None, value, output)
    if any(sign in output for sign in _HOST_TROUBLE):
        raise OSError(next(line for line in output.splitlines() if any(s in line for s in _HOST_TROUBLE)))
    if any(sign in output for sign in _OUT_OF_MEMORY):
        return Ended("out_of_memory", b"", output)
    if code == _BUG:
        return Ended("internal", b"", output.strip().rpartition("\n")[2])
    # A shell reports its child's signal as 128 plus the number.
    number = -code if code < 0 else code - 128
    if number not in signal.valid_signals():
        return Ended("refused", b"", output)
    kind: FailureKind = "crashed" if number in _FAULTS else "interrupted"
    return Ended(kind, b"", f"ended by signal {number} ({signal.strsignal(number)})\n{output}")
