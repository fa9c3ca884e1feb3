"""What one call in progress needs for itself. A session keeps as many lanes as it has had calls at once."""

import contextlib
import mmap
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.engines.device import Device, advise, view_of
from farm_runtime.engines.iree_module import Arena, Context, LoadedModule, View
from farm_runtime.serving.shortcut import Shortcuts

_SECONDS_KEPT = 2.0
_SECONDS_BETWEEN_LOOKS = 0.1
_LARGE = 1 << 20
"""Bytes of one buffer. Smaller ones are kept."""
_MARK, _MARKS = np.uint32(0x3F4A1C2D), 8


class Lanes:
    """The idle ones. Calls let go of those that have become too large: a thread for that would endanger forks."""

    def __init__(self) -> None:
        self._idle: list[Lane] = []

    def take(self) -> "Lane":
        try:
            return self._idle.pop()
        except IndexError:
            return Lane()

    def give_back(self, lane: "Lane") -> None:
        now = time.monotonic()
        if now < lane.next_look:
            self._idle.append(lane)
            return
        self._keep_if_needed(lane, now)
        for other in [each for each in self._idle if each.next_look <= now]:
            with contextlib.suppress(ValueError):  # A call has just taken it.
                self._idle.remove(other)
                self._keep_if_needed(other, now, place=0)

    def _keep_if_needed(self, lane: "Lane", now: float, place: int | None = None) -> None:
        if lane.is_oversized(now):
            for data in lane.large_buffers().values():
                advise(data, mmap.MADV_DONTNEED)  # The allocator would keep some of it.
        else:
            self._idle.insert(len(self._idle) if place is None else place, lane)


class Lane:
    """All variants share its arena and its places for inputs."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._contexts: dict[tuple[LoadedModule, bool], Context] = {}
        self._places: dict[str, _Place] = {}
        self.shortcuts = Shortcuts()
        self._needed_at: dict[int | str, float] = {}
        self.next_look = 0.0

    def large_buffers(self) -> dict[int | str, NDArray[np.uint8]]:
        places = {name: place.data for name, place in self._places.items() if place.data.size >= _LARGE}
        return self._arena.buffers(_LARGE) | places

    def is_oversized(self, now: float) -> bool:
        """Whether most of its memory has not been needed for a while. It must be idle.

        Compiled code does not say how much of a buffer it used. But no content outlives its call, so this writes a
        few marks past each buffer's middle, and sees the next time whether a call has reached them.
        """
        self.next_look, balance = now + _SECONDS_BETWEEN_LOOKS, 0
        for key, data in self.large_buffers().items():
            words = data[: data.size // 4 * 4].view(np.uint32)
            marks = words[words.size // 2 :: words.size // (4 * _MARKS) | 1][:_MARKS]
            if key not in self._needed_at or (marks != _MARK).any():
                marks[:], self._needed_at[key] = _MARK, now
            balance += data.size if now - self._needed_at[key] > _SECONDS_KEPT else -data.size
        return balance > 0

    def context(self, module: LoadedModule, in_place: bool = False) -> Context:
        if (module, in_place) not in self._contexts:
            self._contexts[module, in_place] = module.context(self._arena, in_place=in_place)
        return self._contexts[module, in_place]

    def stage(self, device: Device, name: str, array: NDArray[Any]) -> tuple[View, NDArray[Any]]:
        """Copies an input to where a CPU's code can read it. The next call's input of that name overwrites it."""
        place = self._places.get(name)
        if place is None or place.array.shape != array.shape:
            place = self._places[name] = _Place(device, array, place)
        place.array[...] = array
        return place.view, place.array


class _Place:
    buffer: Any
    data: NDArray[np.uint8]

    def __init__(self, device: Device, like: NDArray[Any], earlier: "_Place | None") -> None:
        if earlier is not None and earlier.data.size >= like.nbytes:
            self.buffer, self.data = earlier.buffer, earlier.data
        else:
            # An input that has grown once, as a cache of keys does, will grow again.
            self.buffer, self.data = device.empty(like.nbytes + (like.nbytes // 4 if earlier else 0))
        self.array: NDArray[Any] = self.data[: like.nbytes].view(like.dtype).reshape(like.shape)
        self.view = view_of(self.buffer, like).ref
