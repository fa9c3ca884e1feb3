"""What lets a forked child go on. Threads do not survive a fork, and the locks that they held stay locked."""

import ctypes
import functools
import logging  # noqa: F401  (Its hook must come second at a fork: it takes a lock that imports need.)
import mmap
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

T = TypeVar("T")

_MADV_WIPEONFORK = 18
_page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
try:
    _page.madvise(_MADV_WIPEONFORK)
    _is_wiped = True
except OSError:
    _is_wiped = False
_stamp, _generation = memoryview(_page).cast("q"), 0


def _this_process() -> int:
    """A number that no ancestor had. A fork from C, as uWSGI's is, runs none of Python's hooks, but Linux wipes
    the stamp. That is also quicker to see than a new process id, and surer, since ids are used again.
    """
    global _generation
    if not _stamp[0] or not (_is_wiped or _stamp[0] == os.getpid()):
        _generation, _stamp[0] = _generation + 1, os.getpid()
    return _generation


_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def keep_for_ever(value: T) -> T:
    """Unlike a global, it is not freed when Python exits either."""
    _add_reference(value)
    return value


@dataclass
class _ForkShare(Generic[T]):
    value: T | None = None
    pid: int = field(default_factory=os.getpid)
    lock: "threading.RLock" = field(default_factory=threading.RLock)


class ProcessLocal(Generic[T]):
    """A value that is made on first use, and made again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._shares: dict[int, _ForkShare[T]] = {}

    def get(self) -> T:
        share = self._shares.get(_this_process()) or self._share()
        if share.value is None:
            with share.lock:
                if share.value is None:
                    share.value = self._make()
        return share.value

    def lock(self) -> "threading.RLock":
        """For changing the value. In a child it is free, whoever held it in the parent."""
        return self._share().lock

    def _share(self) -> _ForkShare[T]:
        return self._shares.setdefault(_this_process(), _ForkShare())

    def __del__(self, pid: Callable[[], int] = os.getpid, keep: Callable[..., None] = _add_reference) -> None:
        """Closing an ancestor's value would wait for threads that are not here. At exit, globals may be gone."""
        for share in self._shares.values():
            if share.pid != pid():
                keep(share)


holding_off_forks = ProcessLocal(object).lock
"""Goes around each late import. A child could neither use a module that is half imported, nor finish it."""
os.register_at_fork(
    before=lambda: holding_off_forks().acquire(),
    after_in_parent=lambda: holding_off_forks().release(),
    after_in_child=lambda: _stamp.__setitem__(0, 0),  # An emulator may only pretend to wipe it.
)


class cached_property(functools.cached_property[T]):  # noqa: N801
    """Without the lock that Python 3.11's shares between all instances. Two threads may both compute the value."""

    if not TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> object:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
