"""Weights as IREE's runtime sees them.

No Python object is ever left in the runtime's hands: its own threads drop references, and they do not hold
the interpreter's lock.
"""

import ctypes
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import iree.runtime as runtime
import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.parameters import parameter_key
from farm_runtime.engines.device import address, advise, raw_bytes
from farm_runtime.engines.forks import keep_for_ever

_SECONDS_BETWEEN_FORGETTING = 0.01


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

    @contextmanager
    def forgetting_pages(self) -> Iterator[None]:
        """Packing reads most of the file once, which would double the peak of memory. Pages come back if needed."""
        if not self._is_mapped:
            yield
            return
        whole, is_done = (
            np.frombuffer(self.index[0].file_storage[0].host_allocation, np.uint8),
            threading.Event(),
        )

        def forget() -> None:
            while not is_done.wait(_SECONDS_BETWEEN_FORGETTING):
                advise(whole, mmap.MADV_DONTNEED)
            advise(whole, mmap.MADV_DONTNEED)

        (thread := threading.Thread(target=forget)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()
