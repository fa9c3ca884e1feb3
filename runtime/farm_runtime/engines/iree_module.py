"""Runs a linked module on IREE's runtime."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import iree.runtime as runtime
import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.calls import (
    ADOPT,
    IN_PLACE,
    LOAD,
    PACKED_KEYS,
    SESSION_MARK,
    SESSION_MODULE,
    room_for,
    successions_of,
)
from farm_runtime.bundle.parameters import SCOPE
from farm_runtime.engines.cores import usable_cores
from farm_runtime.engines.device import Device, DeviceTensor, bytes_of, open_device
from farm_runtime.engines.weights import Weights
from farm_runtime.forks import keep_for_ever

View = Any
"""IREE's reference to a tensor."""
Packed = dict[str, runtime.VmVariantList]
"""The cells of the weights that have been packed, by key."""


@cache
def _instance() -> runtime.VmInstance:
    return keep_for_ever(runtime.VmInstance())


@cache
def _session_mark() -> runtime.VmModule:
    interface = keep_for_ever(runtime.PyModuleInterface(SESSION_MODULE, lambda _: None))
    interface.export(SESSION_MARK, "0v_v", lambda _: None)
    return keep_for_ever(interface.create())


class Arena:
    """The memory that compiled code keeps from one call to the next. One call at a time may use it."""

    def __init__(self) -> None:
        _instance()  # Without one, freeing a list crashes.
        self.slots = runtime.VmVariantList(0)

    def buffers(self, least: int) -> dict[int, NDArray[np.uint8]]:
        """The bytes of each that has at least so many, by slot."""
        slots = (slot for slot in range(len(self.slots)) if self.slots.get_variant(slot) is not None)
        held = {slot: self.slots.get_as_object(slot, runtime.HalBuffer) for slot in slots}
        return {slot: bytes_of(buffer) for slot, buffer in held.items() if buffer.byte_length() >= least}


class LoadedModule:
    """A module's code, and its weights in the form that the code reads. It adds what it packs to `packed`."""

    def __init__(self, device: Device, module: bytes, weights: Weights, packed: Packed) -> None:
        instance = _instance()
        self.device, self._weights = device, weights
        self._module = runtime.VmModule.copy_buffer(instance, module)
        self._modules = [
            _session_mark(),
            runtime.create_io_parameters_module(instance, weights.index.create_provider(scope=SCOPE)),
            runtime.create_hal_module(instance, device.hal),
            self._module,
        ]
        self._constants: dict[str, DeviceTensor] = {}
        self._successions: dict[str, list[tuple[int, int]]] = {}
        first, self._state = weights.forgetting_pages(lambda: self._load(packed))
        # A module of format 1 has its weights in its one context, and a GPU has one queue.
        self._only = None if self._state is not None and device.is_cpu else self._ready(first, Arena())

    def context(self, arena: Arena, *, in_place: bool = False) -> "Context":
        """Contexts with different arenas run at the same time, on one copy of the weights and of the code."""
        context = self._only or self._ready(self._new_context(), arena)
        if in_place:
            context.invoke(IN_PLACE, _list_of([]))
        return context

    def successions(self, piece: str) -> list[tuple[int, int]]:
        """The places of the piece's inputs and outputs that a context with IN_PLACE gives one memory."""
        if piece not in self._successions and self._module.lookup_function(successions_of(piece)):
            places = self.context(Arena()).numbers(successions_of(piece))
            self._successions[piece] = list(zip(places[::2], places[1::2], strict=True))
        return self._successions.get(piece, [])

    def constant(self, name: str, array: NDArray[Any]) -> DeviceTensor:
        """An input's default, which is copied to the device once."""
        if name not in self._constants:
            self._constants[name] = self.device.tensor(array)
        return self._constants[name]

    def _new_context(self) -> "Context":
        return Context(self.device, runtime.VmContext(_instance(), self._modules), self._module)

    def _ready(self, context: "Context", arena: Arena) -> "Context":
        if self._state is not None:
            context.invoke(ADOPT, _list_of([self._state, arena.slots]))
        return context

    def _load(self, packed: Packed) -> tuple["Context", runtime.VmVariantList | None]:
        context = self._new_context()
        if not self._module.lookup_function(LOAD):
            return context, None
        keys = bytes(context.invoke(PACKED_KEYS, _list_of([])).get_as_object(0, runtime.VmBuffer)).decode()
        cells = {key: packed[key] if key in packed else runtime.VmVariantList(1) for key in keys.split()}
        arguments = _list_of([_list_of(list(cells.values()))])
        arguments.push_ref(self.device.room(room_for(cells.keys() - packed.keys())))
        state = context.invoke(LOAD, arguments).get_as_list(0)
        packed |= cells  # Only now is every one of them filled.
        return context, state


class Context:
    """Calls to one context take turns, because the uses of a shard take turns at its globals."""

    def __init__(self, device: Device, context: runtime.VmContext, module: runtime.VmModule) -> None:
        self.device, self._context = device, context
        self._function = cache(module.lookup_function)
        self._lock = threading.Lock()

    def call(self, function: str, arguments: Sequence[View], use: int | None = None) -> list[View]:
        return views_in(self.invoke(function, list_of_views(arguments, use)))

    def numbers(self, function: str) -> list[int]:
        """The results of a function that takes nothing. None at all if the module lacks it."""
        if not self._function(function):
            return []
        results = self.invoke(function, _list_of([]))
        return [results.get_variant(place) for place in range(len(results))]

    def invoke(self, function: str, arguments: runtime.VmVariantList) -> runtime.VmVariantList:
        results = runtime.VmVariantList(1)
        # A caller that is woken spins until the worker that woke it has left the semaphore. If it has pushed
        # that worker off its core, that takes a whole time slice, and a batch task never pushes.
        is_patient = self.device.wants_patience and os.sched_getscheduler(0) == os.SCHED_OTHER
        with self._lock:
            try:
                if is_patient:
                    os.sched_setscheduler(0, os.SCHED_BATCH, _no_priority())
                self._context.invoke(self._function(function), arguments, results)
            finally:
                if is_patient:
                    os.sched_setscheduler(0, os.SCHED_OTHER, _no_priority())
        return results


class LoneShard:
    """A module whose `main` is a single shard. With no `threads`, it has one for each usable core."""

    def __init__(self, driver: str, module: bytes, weights: Sequence[NDArray[Any]], threads: int = 0) -> None:
        self._device = open_device(driver, threads or usable_cores(), is_plain=True)
        self._module = LoadedModule(self._device, module, Weights.borrowed(weights), {})
        self._context = self._module.context(Arena())

    def call(self, inputs: Sequence[NDArray[Any]]) -> list[View]:
        return self._call([self._device.tensor(array) for array in inputs])

    def _call(self, inputs: Sequence[DeviceTensor]) -> list[View]:
        try:
            return self._context.call("main", [tensor.view for tensor in inputs])
        except Exception:
            # Work that was queued before the failure may still be running, on the arena and on the weights.
            keep_for_ever(self._module)
            self._context = self._module.context(Arena())
            raise

    def run(self, inputs: Sequence[NDArray[Any]], types: Sequence[np.dtype[Any]]) -> list[NDArray[Any]]:
        """Fails if the code changes an input: in a bundle, the caller or a later cluster may still read it."""
        given = [self._device.tensor(array) for array in inputs]
        results = [
            DeviceTensor(self._device, *typed).copy() for typed in zip(self._call(given), types, strict=True)
        ]
        for place, (tensor, array) in enumerate(zip(given, inputs, strict=True)):
            if tensor.copy().tobytes() != array.tobytes():
                raise RuntimeError(f"FAILED_PRECONDITION; the code overwrote its input {place}")
        return results


def list_of_views(views: Sequence[View], use: int | None = None) -> runtime.VmVariantList:
    listed = runtime.VmVariantList(len(views) + 1)
    if use is not None:
        listed.push_int(use)
    for view in views:
        listed.push_ref(view)
    return listed


def views_in(results: runtime.VmVariantList) -> list[View]:
    return [results.get_as_object(index, runtime.HalBufferView) for index in range(len(results))]


@cache
def _no_priority() -> "os.sched_param":
    return os.sched_param(0)


def _list_of(lists: Sequence[runtime.VmVariantList]) -> runtime.VmVariantList:
    outer = runtime.VmVariantList(len(lists))
    for each in lists:
        outer.push_list(each)
    return outer
