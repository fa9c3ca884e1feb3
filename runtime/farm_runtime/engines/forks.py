"""State that must not cross a fork, because it owns threads or locks."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_all: "weakref.WeakSet[ProcessLocal[Any]]" = weakref.WeakSet()


class ProcessLocal(Generic[T]):
    """A value that is made on first use, and made again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._value: T | None = None
        self._lock = threading.RLock()
        _all.add(self)

    def get(self) -> T:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value

    def lock(self) -> "threading.RLock":
        """For changing the value. In a child it is free, whoever held it in the parent."""
        return self._lock


def keep_for_ever(value: T) -> T:
    """Unlike a global, it is not freed when Python exits either."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _after_fork() -> None:
    for local in list(_all):
        # Closing the parent's value, even as Python exits, would wait for threads that are not in this process.
        keep_for_ever(local._value)
        local._value, local._lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
