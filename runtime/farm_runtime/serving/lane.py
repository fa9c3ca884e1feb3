"""What one call in progress needs for itself. A session keeps as many lanes as it has had calls at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.engines.device import Device, view_of
from farm_runtime.engines.iree_module import Arena, Context, LoadedModule, View
from farm_runtime.serving.guards import Admitted
from farm_runtime.serving.shortcut import Shortcut


class Lane:
    """All variants share its arena and its places for inputs."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._contexts: dict[tuple[LoadedModule, bool], Context] = {}
        self._places: dict[str, _Place] = {}
        self.shortcuts: dict[Admitted, Shortcut | None] = {}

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
