"""onnxruntime: the yardstick for compiled code, and what runs the nodes that were not compiled."""

import ctypes
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from farm_runtime.forks import holding_off_forks

# Read once, on import. Without it onnxruntime reports each model that it loads to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as onnxruntime

if TYPE_CHECKING:
    import onnx

_NOWHERE = Path(os.devnull)
"""The file of a lent tensor. It must exist, and is never read."""
_BEYOND_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")
_SIGNS_OF_NO_MEMORY = (
    "bad_alloc",
    "Failed to allocate memory",
    "Cannot allocate memory",
    "Unable to allocate",
)


class OnnxRuntimeError(Exception):
    """onnxruntime refused a model or its inputs."""


class OnnxRuntimeMemoryError(OnnxRuntimeError):
    """The machine could not give it the memory."""


class Reference:
    def __init__(
        self,
        model: bytes | str,
        *,
        optimise: bool = False,
        threads: int = 0,
        data_folder: str | None = None,
        lent: Mapping[str, Any] = {},
    ) -> None:
        """The model's external data lie in `data_folder`. Or they are `lent`, each as `lend` has arranged it."""
        options, self._lent = onnxruntime.SessionOptions(), lent
        for name, value in lent.items():
            options.add_initializer(name, value)
            data_folder = _NOWHERE.parent.as_posix()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = optimise
        # Spinning threads would take the cores from the compiled code that runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if data_folder is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", data_folder
            )
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its exception classes have no base of their own.
            raise _translated(error) from error
        self.output_names = [output.name for output in self._session.get_outputs()]
        self.output_types: list[tuple[str, list[int | str | None]]] = [
            (each.type, each.shape) for each in self._session.get_outputs()
        ]
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self._beyond_numpy = any(name in end.type for end in ends for name in _BEYOND_NUMPY)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            if not self._beyond_numpy:
                return list(self._session.run(None, dict(feeds)))
            values = {name: _to_value(array) for name, array in feeds.items()}
            return [_from_value(value) for value in self._session.run_with_ort_values(None, values)]
        except Exception as error:
            raise _translated(error) from error


def lend(tensor: "onnx.TensorProto", data: np.ndarray[Any, Any]) -> Any:
    """Lets onnxruntime read the tensor's bytes where they lie. Its other ways copy them, or stop at 2 GiB."""
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=_NOWHERE.name)
    # It takes the address and the shape. Where elements share a byte, it reads only as far as they reach.
    words = data.view(f"u{max(data.size // math.prod(tensor.dims), 1)}")
    strides = [words.itemsize * math.prod(tensor.dims[axis + 1 :]) for axis in range(len(tensor.dims))]
    shaped = np.lib.stride_tricks.as_strided(words, tuple(tensor.dims), strides)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(shaped, tensor.data_type)


def _translated(error: Exception) -> OnnxRuntimeError:
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
        return OnnxRuntimeMemoryError(without_prefix(error) or "out of memory")
    return OnnxRuntimeError(without_prefix(error))


def without_prefix(error: Exception) -> str:
    return str(error).split(" : ", 3)[-1].strip()


def _to_value(array: np.ndarray[Any, Any]) -> Any:
    with holding_off_forks():
        import onnx

    tensor = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if tensor.raw_data:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _from_value(value: Any) -> np.ndarray[Any, Any]:
    with holding_off_forks():
        import onnx

    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    )
