"""onnxruntime: the yardstick for compiled code, and what runs the nodes that were not compiled."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from farm_runtime.forks import holding_off_forks

# Read once, on import. Without it onnxruntime reports each model that it loads to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_BEYOND_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")


class OnnxRuntimeError(Exception):
    """onnxruntime refused a model or its inputs."""


class Reference:
    def __init__(
        self,
        model: bytes | str,
        *,
        optimise: bool = False,
        threads: int = 0,
        data_folder: str | None = None,
        data_files: Mapping[str, bytes] = {},
    ) -> None:
        """The model's external data lie in `data_folder`, or are the `data_files` of those names."""
        options = onnxruntime.SessionOptions()
        if data_files:
            contents = list(data_files.values())
            options.add_external_initializers_from_files_in_memory(
                list(data_files), contents, list(map(len, contents))
            )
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
            raise OnnxRuntimeError(_without_prefix(error)) from error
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
            raise OnnxRuntimeError(_without_prefix(error)) from error


def empty_native_session() -> Any:
    """The C++ object of a session whose model returns its input."""
    x = b"\x0a\x01x\x12\x04\x0a\x02\x08\x01"
    graph = b"\x12\x01g" + b"\x5a\x09" + x + b"\x62\x09" + x
    return Reference(b"\x08\x08\x42\x02\x10\x11\x3a" + bytes([len(graph)]) + graph, threads=1)._session._sess


def _without_prefix(error: Exception) -> str:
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
