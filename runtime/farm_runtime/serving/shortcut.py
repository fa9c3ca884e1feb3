"""The executor's way for a wholly compiled CPU variant and sizes that recur, with all that can be prepared.

The model's weights push the interpreter out of the CPU's caches, so around a short call each line of Python
costs about ten times what it does in a loop.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from farm_runtime.bundle.program import Program
from farm_runtime.bundle.protos import as_dtype
from farm_runtime.engines.device import DeviceTensor, view_of
from farm_runtime.engines.iree_module import Context, list_of_views, views_in
from farm_runtime.serving.guards import Admitted
from farm_runtime.serving.results import WORTH_SHARING, hand_over

_MOST_BYTES, _BYTES_KEPT, _SIZES_KEPT = 2 << 20, 8 << 20, 256
"""The bytes are those of the inputs: of one call, and of all that a lane remembers."""


class Shortcuts:
    """A lane's. Sizes get one only when they come twice in a row, which a decoder's never do."""

    def __init__(self) -> None:
        self._last: Admitted | None = None
        self._made: dict[Admitted, Shortcut | None] = {}

    def get(self, admitted: Admitted, make: Callable[[], "Shortcut | None"]) -> "Shortcut | None":
        if admitted is self._last and admitted not in self._made:
            held = sum(each.nbytes for each in self._made.values() if each)
            if len(self._made) >= _SIZES_KEPT or held + _MOST_BYTES > _BYTES_KEPT:
                self._made.clear()
            self._made[admitted] = make()
        self._last = admitted
        return self._made.get(admitted)


def has_shortcut(program: Program, values: Mapping[int, Any], admitted: Admitted) -> bool:
    """For a CPU's variant. `values` are the inputs, defaults included."""
    return (
        program.is_whole
        and bool(program.steps)
        and not (admitted.unready or admitted.barred or program.guards.watched)
        and all(type(array) is not DeviceTensor and array.size for array in values.values())
        and sum(array.nbytes for array in values.values()) <= _MOST_BYTES
        and all(as_dtype(program.values[port.value].dtype).isbuiltin == 1 for port in program.outputs)
    )


class Shortcut:
    """For one lane, and for feeds of one set of names and shapes."""

    def __init__(
        self, context: Context, program: Program, values: Mapping[int, Any], admitted: Admitted
    ) -> None:
        self.context, self._check = context, admitted.check
        self._dtypes = [as_dtype(program.values[port.value].dtype) for port in program.outputs]
        self._by_name: dict[str, NDArray[Any]] = {}
        self._by_value: dict[int, NDArray[Any]] = {}
        views = []
        for port in program.main_inputs():
            given = values[port.value]
            buffer, data = context.device.empty(given.nbytes)
            array = self._by_name[port.name] = self._by_value[port.value] = data.view(given.dtype).reshape(
                given.shape
            )
            array[...] = given
            views.append(view_of(buffer, given))
        self._arguments = list_of_views(views)
        self.nbytes = sum(array.nbytes for array in self._by_value.values())
        # A result that lies in a smaller input is copied anyway.
        self._lent = [array for array in self._by_value.values() if array.nbytes >= WORTH_SHARING]

    def take(self, feeds: Mapping[str, Any]) -> bool:
        """Raises InputError for contents that the guards refuse. False if they bar a body: `run` could enter it."""
        for name, given in feeds.items():
            self._by_name[name][...] = given
        return not (self._check and self._check(self._by_value))

    def run(self, places: Sequence[int] | None) -> list[Any]:
        views = views_in(self.context.invoke("main", self._arguments))
        results, are_copies = [], True
        for place in places or range(len(views)):
            view = views[place]
            if 0 < view.byte_length < WORTH_SHARING:
                results.append(view.map().asarray(view.shape, self._dtypes[place]).copy())
            else:
                results.append(DeviceTensor(self.context.device, view, self._dtypes[place]))
                are_copies = False
        return results if are_copies else hand_over(results, self._lent, (), stay=False)
