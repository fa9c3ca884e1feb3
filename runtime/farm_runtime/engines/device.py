"""A device of IREE's runtime, and tensors in its memory."""

import ctypes
import mmap
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import iree.runtime as runtime
import iree.runtime.version
import numpy as np
from numpy.typing import NDArray

from farm_runtime.engines.cores import physical_cores
from farm_runtime.engines.dlpack import unowned
from farm_runtime.forks import ProcessLocal, keep_for_ever

# At exit, the bindings would list every object that a global or a traceback still holds.
runtime._binding.disable_leak_checker()

CPU = "local-task"
_INLINE = "local-sync"
_MOST_WORKERS = 64
_SPIN_MICROSECONDS = 20
"""A decoder's kernels for one token are about that short, and a worker that slept would miss much of the next."""
_NO_REPLAYS = {"vulkan_cached_bda_replay_instances": (0, 16)}
"""IREE would replay a command buffer that only copies with the buffers of its first call."""
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)
_HOST_VISIBLE = int(runtime.MemoryType.HOST_VISIBLE)
_MAPPING = int(runtime.BufferUsage.MAPPING_SCOPED)
_INPUT_MEMORY = int(runtime.MemoryType.DEVICE_LOCAL)
_INPUT_USAGE = int(runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING)

_open: ProcessLocal[dict[tuple[str, int, bool], "Device"]] = ProcessLocal(dict)


def runtime_release() -> str:
    return str(iree.runtime.version.VERSION)


def open_device(driver: str, threads: int = 0, *, is_plain: bool = False) -> "Device":
    """Raises ValueError or RuntimeError if this machine has no such device. It stays open until the process ends.

    On a CPU, `threads=1` computes on the calling thread, and a pool that fills the machine is pinned to its
    cores. With `is_plain` there is always an unpinned pool, whose stacks are as small as the stock runtime's.
    """
    key = (driver, min(threads, _MOST_WORKERS), is_plain) if driver == CPU else (driver, 0, False)
    with _open.lock():
        if key not in _open.get():
            _open.get()[key] = keep_for_ever(Device(*key))
        return _open.get()[key]


class Device:
    def __init__(self, driver: str, threads: int, is_plain: bool) -> None:
        self.driver, self.is_cpu = driver, driver == CPU
        has_pool = self.is_cpu and (is_plain or threads > 1)
        if has_pool:
            self.hal = _pool(threads, is_pinned=not is_plain and threads == physical_cores())
        else:
            self.hal = _created(_INLINE if self.is_cpu else driver, _NO_REPLAYS if driver == "vulkan" else {})
        self.wants_patience = has_pool and _can_be_patient()
        self._allocator = self.hal.allocator

    def empty(self, length: int) -> tuple[runtime.HalBuffer, NDArray[np.uint8]]:
        """A CPU's buffer, and its bytes."""
        buffer = self._allocator.allocate_buffer(_INPUT_MEMORY, _INPUT_USAGE, length)
        return buffer, bytes_of(buffer)[:length]

    def room(self, length: int) -> runtime.HalBuffer:
        """For packed weights. A short call does little but stream through them, and huge pages make that faster."""
        if not self.is_cpu or not length:
            return self._allocator.allocate_buffer(_INPUT_MEMORY, _INPUT_USAGE, _ALIGNMENT)
        buffer, data = self.empty(length)
        advise(data, getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
        return buffer

    def tensor(self, array: NDArray[Any]) -> "DeviceTensor":
        """A copy."""
        buffer = self._allocator.allocate_buffer_copy(_INPUT_MEMORY, _INPUT_USAGE, self.hal, raw_bytes(array))
        return DeviceTensor(self, view_of(buffer, array), array.dtype)

    def borrow(self, array: NDArray[Any]) -> "DeviceTensor":
        """A CPU's tensor in the array's own memory, which the caller keeps alive. Only our kernels may touch it."""
        access = (
            int(runtime.MemoryAccess.READ)
            | int(runtime.MemoryAccess.WRITE)
            | int(runtime.MemoryAccess.UNALIGNED)
        )
        with _open.lock():
            whole = self.hal.from_dlpack_capsule(unowned(address(array), array.nbytes), memory_access=access)
        return DeviceTensor(self, view_of(whole.get_buffer(), array), array.dtype)

    def on_host(self, buffer: runtime.HalBuffer, length: int) -> runtime.HalBuffer:
        """The bindings' own copy hands the driver unaligned memory, which Vulkan refuses."""
        if buffer.memory_type() & _HOST_VISIBLE == _HOST_VISIBLE and buffer.allowed_usage() & _MAPPING:
            return buffer
        staged = self._allocator.allocate_buffer(
            memory_type=int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
            allowed_usage=int(runtime.BufferUsage.TRANSFER_TARGET) | _MAPPING,
            allocation_size=max(length, buffer.byte_length()),
        )
        semaphore = self.hal.create_semaphore(0)
        ready, copied = (runtime.HalFence.create_at(semaphore, stage) for stage in (0, 1))
        self.hal.queue_copy(buffer, staged, wait_semaphores=ready, signal_semaphores=copied)
        copied.wait()
        return staged


class DeviceTensor:
    """In a device's memory. IREE's integers have no sign, so `dtype` says what the bytes mean."""

    __slots__ = ("device", "dtype", "shape", "view")

    def __init__(self, device: Device, view: runtime.HalBufferView, dtype: np.dtype[Any]) -> None:
        self.device, self.view, self.dtype = device, view, dtype
        self.shape: tuple[int, ...] = tuple(view.shape)

    def copy(self) -> NDArray[Any]:
        return self._mapped().copy().view(self.dtype).reshape(self.shape)

    def shared(self) -> NDArray[Any]:
        """A CPU's tensor as an array in the same memory, which `view_behind` knows again."""
        if self.dtype.isbuiltin == 1 and 0 not in self.shape:
            return np.asarray(_Lender(self.view.map().asarray(self.shape, self.dtype), self.view))
        return np.asarray(_Lender(self._mapped(), self.view)).view(self.dtype).reshape(self.shape)

    def _mapped(self) -> NDArray[np.uint8]:
        length = self.view.byte_length
        if not length:
            return np.empty(0, _BYTE)
        source = self.view if self.device.is_cpu else self.device.on_host(self.view.get_buffer(), length)
        data: NDArray[np.uint8] = source.map().asarray([length], _BYTE)
        return data


class _Lender:
    """The base of an array in a CPU device's memory."""

    def __init__(self, data: NDArray[Any], view: runtime.HalBufferView) -> None:
        self.__array_interface__ = data.__array_interface__
        self.data, self.view = data, view


def view_behind(array: NDArray[Any]) -> runtime.HalBufferView | None:
    """Lets compiled code read an earlier result, or a reshaped one, where it lies."""
    base: object = array.base
    lender = base if type(base) is _Lender else getattr(base, "base", None)
    if type(lender) is not _Lender or not array.flags.c_contiguous or not array.size:
        return None
    start, data = lender.__array_interface__["data"][0], lender.data
    if start % _ALIGNMENT or (lender is not base and start != address(array)):
        return None
    if array.shape == data.shape and array.dtype == data.dtype and data.itemsize > 1:
        return lender.view
    return view_of(lender.view.get_buffer(), array)


def bytes_of(buffer: runtime.HalBuffer) -> NDArray[np.uint8]:
    """A CPU's buffer as an array in the same memory."""
    data: NDArray[np.uint8] = buffer.map().asarray([buffer.byte_length()], _BYTE)
    return data


def view_of(buffer: runtime.HalBuffer, like: NDArray[Any]) -> runtime.HalBufferView:
    return runtime.HalBufferView(buffer, like.shape, _element_type(like.dtype))


def address(array: NDArray[Any]) -> int:
    start: int = array.__array_interface__["data"][0]
    return start


def advise(data: NDArray[np.uint8], advice: int) -> None:
    """Tells the kernel how the whole pages among these bytes will be used."""
    skipped = -address(data) % mmap.PAGESIZE
    length = max(data.size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address(data) + skipped), ctypes.c_size_t(length), advice)


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@cache
def _element_type(dtype: np.dtype[Any]) -> runtime.HalElementType:
    family = {"b": "BOOL", "i": "INT", "u": "INT", "f": "FLOAT"}.get(dtype.kind)
    if dtype.name == "bfloat16":
        family = "BFLOAT"
    elif dtype.itemsize == 1 and family != "BOOL":  # Code takes float8, int4 and their kin as bytes.
        family = "INT"
    return getattr(runtime.HalElementType, f"{family}_{dtype.itemsize * 8}")


def _pool(threads: int, *, is_pinned: bool) -> runtime.HalDevice:
    flags = {
        "task_topology_group_count": (0 if is_pinned else threads, 0),
        "task_topology_nodes": ("all", "current"),
        "task_worker_spin_us": (_SPIN_MICROSECONDS, 0),
    }
    return _created(CPU, flags)


def _created(driver: str, flags: Mapping[str, tuple[object, object]]) -> runtime.HalDevice:
    """Each flag has our value and its default. They are the process's, so they are put back for other users of IREE."""
    runtime.flags.parse_flags(*(f"--{name}={ours}" for name, (ours, _) in flags.items()))
    try:
        return runtime._binding.create_hal_driver(driver).create_default_device()
    finally:
        runtime.flags.parse_flags(*(f"--{name}={default}" for name, (_, default) in flags.items()))


def _can_be_patient() -> bool:
    """Whether a thread may wait for the pool as a batch task. Some sandboxes forbid it."""
    try:
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            for policy in (os.SCHED_BATCH, os.SCHED_OTHER):
                os.sched_setscheduler(0, policy, os.sched_param(0))
            return True
    except (AttributeError, OSError):
        pass
    return False
