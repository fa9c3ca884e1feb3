"""Just enough of protobuf's wire format to step over a field without reading it."""

import itertools
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import NamedTuple

Data = bytes | mmap
LENGTH_DELIMITED = 2
MAX_FIELDS = 1_000_000
_FIXED_LENGTHS = {1: 8, 5: 4}


class WireError(ValueError):
    """The bytes are no protobuf message."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    payload: int
    end: int


def fields(data: Data, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, payload = (data[start], start + 1) if data[start] < 0x80 else read_varint(data, start)
        wire_type = tag & 7
        if wire_type == LENGTH_DELIMITED:
            # Nearly every tag and length is one byte, and a call for each would double the time.
            is_short = payload < end and data[payload] < 0x80
            length, payload = (data[payload], payload + 1) if is_short else read_varint(data, payload)
            stop = payload + length
        elif wire_type == 0:
            stop = read_varint(data, payload)[1]
        elif wire_type in _FIXED_LENGTHS:
            stop = payload + _FIXED_LENGTHS[wire_type]
        else:
            raise WireError(f"byte {start} starts no protobuf field")
        if stop > end or tag < 8:
            raise WireError(
                f"the field at byte {start} is cut short" if tag >= 8 else f"byte {start} is no tag"
            )
        yield Field(tag >> 3, wire_type, start, payload, stop)
        start = stop


def past_short_fields(data: Data, tag: int, at: int, end: int) -> tuple[int, int]:
    """Steps over the messages under 16 KiB that have this tag and end by `end`. Gives the place, and their count."""
    count = 0
    while at + 2 < end and data[at] == tag:
        low = data[at + 1]
        stop = at + 2 + low if low < 0x80 else at + 3 + (low & 0x7F | data[at + 2] << 7)
        if stop > end or low & data[at + 2] & 0x80:
            break
        at, count = stop, count + 1
    return at, count


def few(parts: Iterable[Field]) -> list[Field]:
    """Each takes far more memory than its bytes in the file, so a message may have only so many."""
    listed = list(itertools.islice(parts, MAX_FIELDS + 1))
    if len(listed) > MAX_FIELDS:
        raise WireError(f"the message around byte {listed[-1].start} has more than {MAX_FIELDS:,} fields")
    return listed


def read_varint(data: Data, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise WireError(f"the number before byte {at} is cut short")


def varints(data: Data, field: Field) -> Iterator[int]:
    """One number, or several if the field is packed."""
    at = field.payload
    while at < field.end:
        number, at = read_varint(data, at)
        yield number


def varint_field(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def bytes_field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(len(payload)) + payload


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes((number,))
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
