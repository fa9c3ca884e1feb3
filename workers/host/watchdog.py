"""Has the kernel end a worker that stands still: one that is stopped, or stuck in a call that holds the GIL.

Ray cannot end such a worker, and keeps its CPU for it. Once it is dead, Ray reports its task as lost.
"""

import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from functools import cache

_IDLE_SECONDS = 15.0
_GRACE_SECONDS = 5.0
_BEAT_SECONDS = 1.0
_LONGEST_SECONDS = 1 << 30
_SIGEV_SIGNAL = 0


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("rest", ctypes.c_byte * 48),
    )


class Watchdog:
    """A timer that sends SIGKILL, and a thread that keeps putting it off. A fork inherits neither."""

    def __init__(self) -> None:
        self._librt, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        self._seconds = _IDLE_SECONDS
        self._setting = threading.Lock()
        event = _SignalEvent(signal=signal.SIGKILL, notify=_SIGEV_SIGNAL)
        if (
            self._librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer))
            == 0
        ):
            threading.Thread(target=self._beat, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """For a task whose steps may each take this long."""
        self._put_off(seconds + _GRACE_SECONDS)
        try:
            yield
        finally:
            self._put_off(_IDLE_SECONDS)

    def _beat(self) -> None:
        while True:
            self._put_off()
            time.sleep(_BEAT_SECONDS)

    def _put_off(self, seconds: float | None = None) -> None:
        with self._setting:
            self._seconds = min(seconds or self._seconds, _LONGEST_SECONDS)
            once = (ctypes.c_long * 4)(0, 0, int(self._seconds), 0)
            self._librt.timer_settime(self._timer, 0, once, None)


@cache
def watchdog() -> Watchdog:
    """This process's own, started by the first call. Only Ray's workers have one."""
    return Watchdog()
