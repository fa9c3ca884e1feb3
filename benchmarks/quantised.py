"""Quantises a model with onnxruntime's own tools."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx


class _Images:
    """What the quantiser calibrates on."""

    def __init__(self) -> None:
        self._left = list(np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32))

    def get_next(self) -> dict[str, Any] | None:
        return {"pixel_values": self._left.pop()} if self._left else None


def quantise(
    source: Path, path: Path, form: str = "QDQ", activations: str = "QInt8", *, per_channel: bool = True
) -> Path:
    from farm_runtime.engines import reference  # noqa: F401  (It switches onnxruntime's telemetry off.)
    from onnxruntime import quantization  # isort: skip

    onnx.save(onnx.load(source), path)  # In one file, which the quantiser then replaces.
    quantization.quantize_static(
        path,
        path,
        _Images(),
        quant_format=quantization.QuantFormat[form],
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType.QInt8,
    )
    return path


def quantise_dynamically(source: Path, path: Path) -> None:
    """Convolutions stay in float32, which onnxruntime runs faster than its ConvInteger."""
    from farm_runtime.engines import reference  # noqa: F401  (It switches onnxruntime's telemetry off.)
    from onnxruntime import quantization  # isort: skip

    model = onnx.load(source)
    model.graph.ClearField("value_info")  # The tool transposes weights, and trips over their stored shapes.
    quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"], per_channel=True)
