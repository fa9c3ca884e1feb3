"""Weights as IREE's runtime sees them.

No Python object is ever left in the runtime's hands: its own threads drop references, and they do not hold
the interpreter's lock.
"""

import ctypes
import mmap
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import iree.runtime as runtime
import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.parameters import parameter_key
from farm_runtime.engines.device import address, advise, raw_bytes
from farm_runtime.forks import keep_for_ever

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.01
_LEEWAY = 2.25
"""The most pages that are read for each that is packed. Rounding to bfloat16 halves a weight."""


class Weights:
    def __init__(self) -> None:
        self.index = runtime.ParameterIndex()
        self._arrays: list[NDArray[np.uint8]] = []
        self._is_mapped = False

    @classmethod
    def mapped(cls, archive: str) -> Self:
        weights = cls()
        weights.index.load(archive, format="irpa", mmap=True)
        weights._is_mapped = len(weights.index) > 0
        return weights

    @classmethod
    def borrowed(cls, arrays: Sequence[NDArray[Any]]) -> Self:
        """Not copied. The runtime gets only a handle of each one's place, and those few bytes are never freed."""
        weights = cls()
        weights._arrays = list(map(raw_bytes, arrays))
        for number, data in enumerate(weights._arrays):
            if data.size:
                place = (ctypes.c_char * data.size).from_address(address(data))
                handle = keep_for_ever(runtime.FileHandle.wrap_memory(place))
                weights.index.add_from_file_handle(parameter_key(number), handle, data.size)
        return weights

    def archive(self) -> NDArray[np.uint8]:
        """The whole mapped file, for as long as this object lives."""
        return np.frombuffer(self.index[0].file_storage[0].host_allocation, np.uint8)

    def forgetting_pages(self, pack: Callable[[], T]) -> T:
        """Packing reads most of the file once, which would double the peak of memory. Pages come back if needed."""
        if not self._is_mapped:
            return pack()
        packing = threading.Lock()
        thread = threading.Thread(target=self._forget_during, args=(packing,), daemon=True)
        try:
            with packing:  # No line of Python is needed to release it, so Ctrl-C cannot come between.
                thread.start()
                return pack()
        finally:
            if thread.is_alive():
                thread.join()

    def _forget_during(self, packing: "threading.Lock") -> None:
        """A wide matrix is read column by column: its pages are mapped at once, and needed until its end. So pages
        go only when packing is moving on to new ones, and has made something of those that are mapped.
        """
        whole = self.archive()
        at_drop = at_look = _resident_pages()
        while not packing.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
            now = _resident_pages()
            (packed, mapped), (_, just_mapped) = now - at_drop, now - at_look
            at_look = now
            if 0 < mapped <= _LEEWAY * packed and just_mapped > 0:
                advise(whole, mmap.MADV_DONTNEED)
                at_drop = at_look = _resident_pages()
        advise(whole, mmap.MADV_DONTNEED)


def _resident_pages() -> NDArray[np.int64]:
    """The process's private ones, and those of files. Zeros where the system does not say."""
    try:
        resident, of_files = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
    except OSError:
        resident = of_files = 0
    return np.array([resident - of_files, of_files])
