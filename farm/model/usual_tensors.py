"""Reads a tensor in a few steps if it is written as onnx and the exporters write it. Nearly all are.

For a decoder of 126 layers this takes reading the model from 81 ms to 36 ms, a tenth of a build with nothing changed.
"""

import math
import re

from farm.model.tensors import BITS, MAX_RANK, Lifted, TensorReader
from farm.model.wire import Data, Field, fields, read_varint

_NUMBER = rb"(?:[\x00-\x7f]|[\x80-\xff]{1,4}[\x01-\x7f])"
_TYPE_THEN_NAME = re.compile(rb"((?:\x08%s){0,%d}\x10[\x01-\x1a])\x42(%s)" % (_NUMBER, MAX_RANK, _NUMBER))
_RAW_DATA = 0x4A
_PLACE = re.compile(
    rb"\x6a(.)\x0a\x08location\x12(.)([^\x00-\x1f]{1,100})"
    rb"\x6a(.)\x0a\x06offset\x12(.)(\d{1,19})"
    rb"\x6a(.)\x0a\x06length\x12(.)(\d{1,19})\x70\x01",
    re.DOTALL,
)
_REMARKS = (12, 16)
"""The fields `doc_string` and `metadata_props`."""


class UsualTensors:
    def __init__(self, data: Data, reader: TensorReader) -> None:
        self._data, self._reader = data, reader
        self._lengths: dict[bytes, int] = {}

    def read(self, field: Field) -> Lifted | None:
        """None if it is written any other way, or is at fault. `TensorReader` then reads it, or says why not."""
        data, end = self._data, field.end
        head = _TYPE_THEN_NAME.match(data, field.payload, end)
        if head is None:
            return None
        length = self._lengths.get(head[1]) or self._lengths.setdefault(head[1], _length(head[1]))
        at = head.end() + read_varint(head[2], 0)[0]
        if not length or at >= end:
            return None
        if data[at] == _RAW_DATA:
            given, start = read_varint(data, at + 1)
            if given != length or not self._only_remarks(start + length, end):
                return None
            return Lifted(data[field.payload : at], self._reader.inside(start, length))
        place = _PLACE.match(data, at, end)
        if place is None or not self._only_remarks(place.end(), end):
            return None
        a, a_value, location, b, b_value, offset, c, c_value, given_text = place.groups()
        stated = (a[0] - 12, a_value[0], b[0] - 10, b_value[0], c[0] - 10, c_value[0])
        if (
            stated != (*(len(location),) * 2, *(len(offset),) * 2, *(len(given_text),) * 2)
            or int(given_text) != length
        ):
            return None
        return Lifted(data[field.payload : at], self._reader.outside(location, int(offset), length))

    def _only_remarks(self, start: int, end: int) -> bool:
        return start == end or (
            start < end and all(part.number in _REMARKS for part in fields(self._data, start, end))
        )


def _length(dims_and_type: bytes) -> int:
    """In bytes, or 0 for a type that holds no numbers and for 6-bit floats, which `TensorReader` tidies."""
    *dims, dtype = (
        read_varint(dims_and_type, part.payload)[0] for part in fields(dims_and_type, 0, len(dims_and_type))
    )
    bits = BITS.get(dtype, 0)
    return 0 if bits == 6 else (math.prod(dims) * bits + 7) // 8
