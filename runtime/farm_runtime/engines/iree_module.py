"""Runs a linked module on IREE's runtime."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import iree.runtime as runtime
import iree.runtime.version
import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.parameters import SCOPE, parameter_key

Buffer = Any
"""Anything with the buffer protocol."""
DeviceValue = Any
"""A tensor in the device's memory."""

WORTH_SHARING = 1 << 18
"""Bytes. A smaller result is copied, and so never holds on to a larger allocation."""

_BYTE = np.dtype(np.uint8)
_HOST_VISIBLE = int(runtime.MemoryType.HOST_VISIBLE)
_MAPPING = int(runtime.BufferUsage.MAPPING_SCOPED)
_INPUT_MEMORY = int(runtime.MemoryType.DEVICE_LOCAL)
_INPUT_USAGE = int(runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING)


# At exit, the bindings would list every object that a global or a traceback still holds.
runtime._binding.disable_leak_checker()


def runtime_release() -> str:
    return str(iree.runtime.version.VERSION)


@cache
def _instance() -> runtime.VmInstance:
    return runtime.VmInstance()


@cache
def open_device(driver: str) -> runtime.HalDevice:
    """Raises ValueError or RuntimeError if this machine has no such device."""
    return runtime.get_driver(driver).create_default_device()


def use_threads(count: int) -> None:
    """For the whole process; call it before the first device is opened."""
    runtime.flags.parse_flags(f"--task_topology_group_count={count}")


class LoadedModule:
    """Not thread-safe: the uses of a shard take turns at its globals."""

    def __init__(self, driver: str, module: bytes, parameters: Sequence[Buffer]) -> None:
        instance = _instance()
        self._device, self._is_cpu = open_device(driver), driver.startswith("local")
        index = runtime.ParameterIndex()
        for number, parameter in enumerate(parameters):
            if len(parameter):
                index.add_buffer(parameter_key(number), parameter)
        self._module = runtime.VmModule.copy_buffer(instance, module)
        provider = runtime.create_io_parameters_module(instance, index.create_provider(scope=SCOPE))
        modules = [provider, runtime.create_hal_module(instance, self._device), self._module]
        self._context = runtime.VmContext(instance, modules)

    def call(self, function: str, arguments: Sequence[DeviceValue | int]) -> list[DeviceValue]:
        packed = runtime.VmVariantList(len(arguments))
        for argument in arguments:
            if isinstance(argument, int):
                packed.push_int(argument)
            else:
                packed.push_ref(argument)
        results = runtime.VmVariantList(1)
        self._context.invoke(self._module.lookup_function(function), packed, results)
        return [results.get_as_object(index, runtime.HalBufferView) for index in range(len(results))]

    def to_device(self, array: NDArray[Any]) -> DeviceValue:
        buffer = self._device.allocator.allocate_buffer_copy(
            memory_type=_INPUT_MEMORY,
            allowed_usage=_INPUT_USAGE,
            device=self._device,
            buffer=raw_bytes(array),
        )
        return runtime.HalBufferView(buffer, array.shape, _element_type(array.dtype))

    def to_host(self, value: DeviceValue, dtype: np.dtype[Any], *, share: bool = False) -> NDArray[Any]:
        """IREE's integers have no sign, so the caller says what the bytes mean.

        With `share`, a large tensor that is already in the CPU's memory is not copied.
        """
        if 0 in value.shape:
            return np.empty(value.shape, dtype)
        buffer = value.get_buffer()
        if not _is_mappable(buffer):
            buffer = self._staged(buffer, value.byte_length)
        data = buffer.map().asarray([value.byte_length], _BYTE)
        shared = share and self._is_cpu and value.byte_length >= WORTH_SHARING
        data = np.asarray(_Borrowed(data, self._device)) if shared else data.copy()
        return data.view(dtype).reshape(value.shape)

    def _staged(self, source: runtime.HalBuffer, length: int) -> runtime.HalBuffer:
        """The bindings' own copy hands the driver unaligned memory, which Vulkan refuses."""
        staged = self._device.allocator.allocate_buffer(
            memory_type=int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
            allowed_usage=int(runtime.BufferUsage.TRANSFER_TARGET) | _MAPPING,
            allocation_size=max(length, source.byte_length()),
        )
        semaphore = self._device.create_semaphore(0)
        ready, copied = (runtime.HalFence.create_at(semaphore, stage) for stage in (0, 1))
        self._device.queue_copy(source, staged, wait_semaphores=ready, signal_semaphores=copied)
        copied.wait()
        return staged


class _Borrowed:
    """The base of an array in a device's memory. It keeps the device open, even while Python exits."""

    def __init__(self, data: NDArray[np.uint8], device: runtime.HalDevice) -> None:
        self.__array_interface__ = data.__array_interface__
        self._data, self._device = data, device


class LoneShard:
    """A module whose `main` is a single shard."""

    def __init__(self, driver: str, module: bytes, weights: Sequence[NDArray[Any]]) -> None:
        self._module = LoadedModule(driver, module, [raw_bytes(weight) for weight in weights])

    def call(self, inputs: Sequence[NDArray[Any]]) -> list[DeviceValue]:
        return self._module.call("main", [self._module.to_device(array) for array in inputs])

    def run(self, inputs: Sequence[NDArray[Any]], types: Sequence[np.dtype[Any]]) -> list[NDArray[Any]]:
        return [self._module.to_host(*typed) for typed in zip(self.call(inputs), types, strict=True)]


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _is_mappable(buffer: runtime.HalBuffer) -> bool:
    return bool(buffer.memory_type() & _HOST_VISIBLE == _HOST_VISIBLE and buffer.allowed_usage() & _MAPPING)


@cache
def _element_type(dtype: np.dtype[Any]) -> runtime.HalElementType:
    family = {"b": "BOOL", "i": "INT", "u": "INT", "f": "FLOAT"}.get(dtype.kind)
    if dtype.name == "bfloat16":
        family = "BFLOAT"
    return getattr(runtime.HalElementType, f"{family}_{dtype.itemsize * 8}")


def is_on_device(value: object) -> bool:
    return isinstance(value, runtime.HalBufferView)
