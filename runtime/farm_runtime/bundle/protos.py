"""Reads ONNX's protobuf messages without the onnx package. The field numbers are those of onnx.proto."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.errors import UsageError, needing_extra
from farm_runtime.forks import holding_off_forks

STRING = 8
DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"},
    **{10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128"},
    **{16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"},
}
"""NumPy's names for ONNX's element types, but for strings and for those that share a byte."""

_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


@cache
def as_dtype(name: str) -> np.dtype[Any]:
    if name != "object" and not hasattr(np, name):
        with holding_off_forks():
            import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow types.)
    try:
        return np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"the bundle is damaged: {name!r} is not an element type; build it again") from None


class Message:
    """One message, with the messages inside it still unread. Raises ValueError if it is malformed."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._fields: defaultdict[int, list[Any]] = defaultdict(list)
        view, at = memoryview(data), 0
        while at < len(view):
            tag, at = _varint(view, at)
            kind = tag & 7
            if kind == _VARINT:
                number, at = _varint(view, at)
                self._fields[tag >> 3].append(number)
                continue
            length, at = _varint(view, at) if kind == _LENGTH else (_FIXED_BYTES.get(kind, -1), at)
            if not 0 <= length <= len(view) - at:
                raise ValueError("a field runs past the end of its message")
            self._fields[tag >> 3].append(view[at : at + length])
            at += length

    def has(self, field: int) -> bool:
        return bool(self._fields[field])

    def integer(self, field: int) -> int:
        return next(reversed(self.integers(field)), 0)

    def integers(self, field: int) -> list[int]:
        numbers = []
        for part in self._fields[field]:
            if isinstance(part, int):
                numbers.append(part)
                continue
            at = 0
            while at < len(part):
                number, at = _varint(part, at)
                numbers.append(number)
        return numbers

    def data(self, field: int) -> bytes:
        """A field of bytes, or the bytes of a list of floats."""
        return b"".join(self._fields[field])

    def text(self, field: int) -> str:
        return next(reversed(self.texts(field)), "")

    def texts(self, field: int) -> list[str]:
        return [str(part, "utf-8", "replace") for part in self._fields[field]]

    def message(self, field: int) -> "Message":
        parts = self._fields[field]
        return Message(parts[0] if len(parts) == 1 else b"".join(parts))

    def messages(self, field: int) -> list["Message"]:
        return [Message(part) for part in self._fields[field]]


def tensor_array(tensor: Message) -> NDArray[Any]:
    """The elements of a TensorProto."""
    shape, dtype = tensor.integers(1), tensor.integer(2)
    if dtype == STRING:
        return np.array(tensor.texts(6), object).reshape(shape)
    data = tensor.data(9) or tensor.data(4) or tensor.data(10)
    if not data and (numbers := tensor.integers(5) or tensor.integers(7) or tensor.integers(11)):
        # Each number holds the bits of one element, or of one byte of elements that share it.
        width = as_dtype(DTYPES.get(dtype, "uint8")).itemsize
        data = np.array(numbers, np.int64).astype(f"u{width}").tobytes()
    return raw_array(data, dtype, shape)


def raw_array(data: bytes, dtype: int, shape: list[int] | tuple[int, ...]) -> NDArray[Any]:
    if dtype in DTYPES:
        return np.frombuffer(data, as_dtype(DTYPES[dtype])).reshape(shape)
    with holding_off_forks(), needing_extra(f"a constant of ONNX's element type {dtype}"):
        import onnx

    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=dtype, dims=shape, raw_data=data))


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    """As a signed number of 64 bits, and where it ends."""
    number = 0
    for place, byte in enumerate(view[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return (number + (1 << 63)) % (1 << 64) - (1 << 63), at + place + 1
    raise ValueError("a number runs past the end of its message")
