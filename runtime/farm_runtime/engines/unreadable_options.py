"""Weights that a caller has put into onnxruntime's options. Python cannot read them back, but tiny models show them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from farm_runtime.engines.reference import onnxruntime, without_prefix
from farm_runtime.errors import UsageError

_UINT8, _MARK = 2, b"unchanged"
_ABSENT = "no such name"


def weights_in_session_options(options: Any, names: Sequence[str]) -> str | None:
    """The method that put some there. `add_initializer` acts only on weights that have these `names`."""
    names = list(dict.fromkeys(names)) or [_ABSENT]
    try:
        _opened(_model([_ABSENT], is_external=True), options)
    except (
        Exception
    ) as error:  # It always fails, and how it does tells. Its exceptions have no base of their own.
        if "FromFilesInMemory" in str(error):
            return "add_external_initializers_from_files_in_memory"
        if "ReplaceInitializedTensor" in str(error):
            return "add_external_initializers"
    try:
        values = _opened(_model(names), options).run_with_ort_values(names, {})
    except Exception as error:
        raise UsageError(f"onnxruntime itself refuses these sess_options: {without_prefix(error)}") from None
    for name, value in zip(names, values, strict=True):
        if value.element_type() != _UINT8 or value.numpy().tobytes() != _MARK:
            return f'add_initializer, here of "{name}"'
    return None


def has_adapter(options: Any) -> bool:
    """onnxruntime feeds an adapter's weights as inputs, and this model has none."""
    try:
        bare_session().run(None, {}, options)
    except Exception as error:
        return "Invalid input name" in str(error)
    return False


@cache
def bare_session() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return _opened(_model(["w"]), options)


def _opened(model: bytes, options: Any) -> Any:
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _model(names: Sequence[str], *, is_external: bool = False) -> bytes:
    """It has no nodes, and returns its weights. The numbers are those of onnx.proto: onnx may not be installed."""
    elsewhere = _field(13, _field(1, "location") + _field(2, _ABSENT)) + _field(14, 1)
    tensor = _field(1, len(_MARK)) + _field(2, _UINT8) + (elsewhere if is_external else _field(9, _MARK))
    kind = _field(2, _field(1, _field(1, _UINT8)))
    graph = b"".join(
        _field(5, tensor + _field(8, name)) + _field(12, _field(1, name) + kind) for name in names
    )
    return _field(1, 8) + _field(8, _field(2, 17)) + _field(7, _field(2, "g") + graph)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
