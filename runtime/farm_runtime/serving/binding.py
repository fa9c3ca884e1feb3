"""onnxruntime's `OrtValue` and `IOBinding`: results that stay on their device, and are fed back from there."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.protos import DTYPES, STRING, as_dtype
from farm_runtime.engines.device import DeviceTensor, address
from farm_runtime.errors import InputError, UsageError, did_you_mean
from farm_runtime.forks import ProcessLocal
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.in_place import Caches

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class OrtValue:
    """One result. On a CPU, `numpy()` gives its own memory and not a copy."""

    def __init__(self, held: Any) -> None:
        self._held = held

    def numpy(self) -> NDArray[Any]:
        held = self._tensor("numpy")
        return held.copy() if isinstance(held, DeviceTensor) else held

    def shape(self) -> list[int]:
        return list(self._tensor("shape").shape)

    def data_type(self) -> str:
        name = self._tensor("data_type").dtype.name
        return f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"

    def element_type(self) -> int:
        name = self._tensor("element_type").dtype.name
        return next((number for number, known in DTYPES.items() if known == name), STRING)

    def tensor_size_in_bytes(self) -> int:
        held = self._tensor("tensor_size_in_bytes")
        return math.prod(held.shape) * held.dtype.itemsize

    def device_name(self) -> str:
        return self._held.device.driver if isinstance(self._held, DeviceTensor) else "cpu"

    def data_ptr(self) -> int:
        return address(self._on_cpu("data_ptr"))

    def update_inplace(self, np_arr: NDArray[Any]) -> None:
        _overwrite(self._on_cpu("update_inplace"), np_arr, "update_inplace")

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray | DeviceTensor)

    def has_value(self) -> bool:
        return self._held is not None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._on_cpu("__dlpack__").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._on_cpu("__dlpack_device__").__dlpack_device__()

    def _tensor(self, method: str) -> NDArray[Any] | DeviceTensor:
        if not isinstance(self._held, np.ndarray | DeviceTensor):
            raise UsageError(f"{method} needs a tensor, and this value is a {type(self._held).__name__}")
        return self._held

    def _on_cpu(self, method: str) -> NDArray[Any]:
        if isinstance(held := self._tensor(method), DeviceTensor):
            raise UsageError(
                f"{method} needs a value in the CPU's memory, and this one is on {held.device.driver}"
            )
        return held


def unwrapped(given: Any) -> Any:
    """What is inside one of our OrtValues, or one of onnxruntime's. Anything else is returned as it is."""
    if isinstance(given, OrtValue):
        return given._held
    if not hasattr(given, "data_ptr") or not hasattr(given, "device_name"):
        return given
    if not given.is_tensor():
        raise UsageError(
            f"a bundle cannot take onnxruntime's OrtValue of {given.data_type()}; pass it as a list"
        )
    if given.element_type() not in DTYPES:
        return given.numpy()
    return _at(given.data_ptr(), given.device_name(), given.element_type(), given.shape(), owner=given)


class IOBinding:
    """Inputs and outputs that are named once for many calls. Like onnxruntime's, it is for one thread."""

    def __init__(self, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        self._names = {"input": input_names, "output": output_names}
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, NDArray[Any] | str] = {}
        self._results: list[OrtValue] | None = None
        # A parent's are tensors of its own device, which a child's would copy before each call.
        self._caches: ProcessLocal[dict[Executor, Caches]] = ProcessLocal(dict)

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[self._known("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[self._known("input", name)] = unwrapped(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[self._known("input", name)] = _at(buffer_ptr, device_type, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, the result is left where it was computed, unless `device_type` is the CPU."""
        if device_id:
            raise UsageError(
                f"bind_output cannot honour device_id={device_id}: a session uses the first device"
            )
        if buffer_ptr is None:
            self._targets[self._known("output", name)] = device_type.lower()
        elif element_type is None or shape is None:
            raise UsageError("bind_output needs element_type and shape with buffer_ptr")
        else:
            self._targets[self._known("output", name)] = _at(buffer_ptr, device_type, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._targets[self._known("output", name)] = OrtValue(unwrapped(ortvalue))._on_cpu(
            "bind_ortvalue_output"
        )

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound. A later call leaves them alone, unless they lie in bound memory."""
        if self._results is None:
            raise UsageError("there are no outputs yet; call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        held = map(unwrapped, self.get_outputs())
        return [each.copy() if isinstance(each, np.ndarray | DeviceTensor) else each for each in held]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._caches.get().clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._caches.get().clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """A call reads its inputs only once it has begun, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A call returns only once its results are complete, so there is nothing to wait for."""

    def bound(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """For the session: the inputs, and where each output goes."""
        if not self._targets:
            raise UsageError("no output is bound; call bind_output first")
        return self._inputs, self._targets

    def caches(self, executor: Executor, feeds: Mapping[str, Any]) -> Caches | None:
        """For the session. An empty input may send the call to onnxruntime, which makes results of its own."""
        known = self._caches.get()
        if executor not in known and (found := executor.caches(feeds, self._targets)):
            known[executor] = found
        caches = known.get(executor)
        return caches if caches and all(0 not in each.shape for each in feeds.values()) else None

    def deliver(self, results: Mapping[str, Any]) -> None:
        """For the session. An output that is not among `results` is in its bound memory already."""
        self._results = [
            _delivered(name, target, OrtValue(results[name])) if name in results else OrtValue(target)
            for name, target in self._targets.items()
        ]

    def _known(self, side: str, name: str) -> str:
        """Of a name that is about to be bound."""
        if name not in self._names[side]:
            raise InputError(f'the model has no {side} "{name}"{did_you_mean(str(name), self._names[side])}')
        if any(name in each.inputs or name in each.outputs for each in self._caches.get().values()):
            self._caches.get().clear()
        return name


def _delivered(name: str, target: NDArray[Any] | str, result: OrtValue) -> OrtValue:
    if isinstance(target, np.ndarray):
        _overwrite(target, result.numpy(), f'output "{name}"')
        return OrtValue(target)
    if target == result.device_name():
        return result
    if target == "cpu":
        return OrtValue(result.numpy())
    raise UsageError(
        f'output "{name}" cannot be left on "{target}": it was computed on {result.device_name()}'
    )


def _overwrite(target: NDArray[Any], source: NDArray[Any], what: str) -> None:
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise InputError(
            f"{what}: the memory holds {target.dtype} {list(target.shape)}, and the tensor is"
            f" {source.dtype} {list(source.shape)}"
        )
    target[...] = source


def _at(
    pointer: int, device: str, element_type: Any, shape: Sequence[int], owner: object = None
) -> NDArray[Any]:
    """The caller's memory as an array. `element_type` is NumPy's, or ONNX's number."""
    if device.lower() != "cpu":
        raise UsageError(
            f'a bundle cannot take a pointer into the memory of "{device}"; bind an array, or a result'
        )
    if isinstance(element_type, int) and element_type not in DTYPES:
        raise UsageError(f"a bundle cannot take a pointer to elements of ONNX's type {element_type}")
    dtype = as_dtype(DTYPES[element_type]) if isinstance(element_type, int) else np.dtype(element_type)
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    if not pointer or min(shape, default=1) < 0 or dtype.hasobject:
        raise UsageError(f"buffer_ptr={pointer} cannot hold {dtype} {list(shape)}")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(pointer)
    memory.owner = owner  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
