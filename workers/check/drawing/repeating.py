"""Fills a tensor with one block again and again. A large one takes no more memory than its block."""

import ctypes
import functools
import math
import mmap
import os
import threading
import time
import weakref

import numpy as np

from workers.check.compare import Array

_LARGE_BYTES = 64 << 20
_BLOCK_BYTES = 1021 * mmap.PAGESIZE
"""A prime number of pages, so that no power of two is a multiple of it."""
_MAP_FIXED = 0x10
_SECONDS_BETWEEN_FORGETTING = 0.02


def repeated(block: Array, shape: tuple[int, ...]) -> Array:
    """A large result must not be written to: its parts are mappings of the same pages."""
    size = math.prod(shape) * block.itemsize
    if size < _LARGE_BYTES:
        return np.resize(block, shape)
    whole = mmap.mmap(-1, -(-size // _BLOCK_BYTES) * _BLOCK_BYTES)
    data = np.frombuffer(whole, np.uint8)
    with open(os.memfd_create("block"), "w+b") as pages:  # noqa: PTH123
        pages.write(np.resize(block, _BLOCK_BYTES // block.itemsize).tobytes())
        pages.flush()
        for start in range(data.ctypes.data, data.ctypes.data + data.size, _BLOCK_BYTES):
            _map_at(start, pages.fileno())
    _forgotten(os.getpid())[data.ctypes.data] = whole
    return data[:size].view(block.dtype).reshape(shape)


def _map_at(address: int, file: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    )
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, _BLOCK_BYTES, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _forgotten(_process: int) -> "weakref.WeakValueDictionary[int, mmap.mmap]":
    """Until it is dropped, a page counts in the process's size once for each mapping that it was read through."""
    mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    def forget() -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_FORGETTING)
            for reference in mappings.valuerefs():
                if (whole := reference()) is not None:
                    whole.madvise(mmap.MADV_DONTNEED)

    threading.Thread(target=forget, daemon=True).start()
    return mappings
