"""Finds a tensor's type, shape and storage in its protobuf message, without reading a large one."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from mmap import MADV_RANDOM, PROT_READ, mmap
from pathlib import Path
from typing import NamedTuple

from farm.model.storage import Extent, Held, Sparse, Stored, Varints, content_of
from farm.model.wire import (
    Data,
    Field,
    WireError,
    bytes_field,
    few,
    fields,
    varint_field,
    varints,
)

MAX_RANK = 64
MOST_HELD_BYTES = 1024
_MOST_DENSE_BYTES = 1 << 30

# The numbers of fields and of element types are those of onnx.proto.
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_FLOAT_DATA, _INT32_DATA, _INT64_DATA, _DOUBLE_DATA, _UINT64_DATA = 4, 5, 7, 10, 11
_LOCATION, _IS_EXTERNAL = bytes_field(1, b"location"), varint_field(_DATA_LOCATION, 1)
_TENSOR_WIRE_TYPES = {
    **dict.fromkeys((_DATA_TYPE, _DATA_LOCATION), (0,)),
    **dict.fromkeys((_NAME, _RAW_DATA, _EXTERNAL_DATA), (2,)),
    **dict.fromkeys((_DIMS, _INT32_DATA, _INT64_DATA, _UINT64_DATA), (0, 2)),
    _FLOAT_DATA: (5, 2),
    _DOUBLE_DATA: (1, 2),
}
FLOAT, INT64 = 1, 7
_SIGNED_INTEGERS = (3, 5, 6, 7)
BITS = {
    **dict.fromkeys((25, 26), 2),
    **dict.fromkeys((21, 22, 23), 4),
    **dict.fromkeys((27, 28), 6),
    **dict.fromkeys((2, 3, 9, 17, 18, 19, 20, 24), 8),
    **dict.fromkeys((4, 5, 10, 16), 16),
    **dict.fromkeys((1, 6, 12), 32),
    **dict.fromkeys((7, 11, 13, 14), 64),
    15: 128,
}
_TYPED_FIELD = {
    **dict.fromkeys(BITS, _INT32_DATA),
    **dict.fromkeys((1, 14), _FLOAT_DATA),
    **dict.fromkeys((11, 15), _DOUBLE_DATA),
    **dict.fromkeys((12, 13), _UINT64_DATA),
    7: _INT64_DATA,
}


class Lifted(NamedTuple):
    head: bytes
    """Its dims, type and name, as fields of a TensorProto."""
    stored: Stored

    def placeholder(self, number: int) -> bytes:
        """A TensorProto of external data whose location is `number`. An empty tensor needs none."""
        if not self.stored.length:
            return self.head
        entry = _LOCATION + bytes_field(2, b"%d" % number)
        return self.head + bytes_field(_EXTERNAL_DATA, entry) + _IS_EXTERNAL

    def whole(self) -> bytes:
        return self.head + bytes_field(_RAW_DATA, content_of(self.stored))


class FileTensor(NamedTuple):
    name: bytes
    dtype: int
    dims: Sequence[int]
    stored: Stored

    def lifted(self) -> Lifted:
        dims = b"".join([varint_field(_DIMS, dim) for dim in self.dims])
        return Lifted(
            dims + varint_field(_DATA_TYPE, self.dtype) + bytes_field(_NAME, self.name), self.stored
        )


class TensorReader:
    def __init__(self, path: Path, data: Data, external: Callable[[str, int, int], Stored]) -> None:
        """`external` checks a location, an offset and a length."""
        self._path, self._data, self._external = path, data, external
        self._beside: tuple[Path, mmap] | None = None
        """The data file that was read last. A system call for each small tensor would keep handing over the GIL."""

    def dense(self, field: Field) -> FileTensor | bytes:
        """A tensor that holds no numbers, such as one of strings, comes back as its message."""
        data, parts = self._data, self._parts(field, _TENSOR_WIRE_TYPES)
        name = self._text(parts.get(_NAME, ()))
        dtype = self._last(parts.get(_DATA_TYPE, ()))
        is_external = self._last(parts.get(_DATA_LOCATION, ()))
        dims = self._dims(parts.get(_DIMS, ()), name)
        if dtype not in BITS:
            if is_external:
                raise WireError(f"tensor {name!r} has the unknown element type {dtype}")
            kept = bytearray()
            for part in fields(data, field.payload, field.end):
                if part.number not in (_EXTERNAL_DATA, _DATA_LOCATION):
                    kept += data[part.start : part.end]
            return bytes(kept)
        length = (math.prod(dims) * BITS[dtype] + 7) // 8
        if is_external:
            stored = self._outside(parts.get(_EXTERNAL_DATA, ()), length)
        elif self._has_content(raw := parts.get(_RAW_DATA, ())[-1:]):
            stored = self._bytes(raw)
        else:
            stored = self._typed(parts.get(_TYPED_FIELD[dtype], ()), dtype, length)
        if stored.length != length:
            raise WireError(f"tensor {name!r} needs {length} bytes and has {stored.length}")
        if BITS[dtype] == 6 and length and isinstance(stored, Held):
            # onnx ignores the bits after the last element, and onnx_ir refuses them.
            content, spare = content_of(stored), 8 * length - 6 * math.prod(dims)
            stored = Held(content[:-1] + bytes([content[-1] & 0xFF >> spare]))
        return FileTensor(name, dtype, dims, stored)

    def listed(self, parts: Iterable[Field], dtype: int, *, is_scalar: bool) -> FileTensor:
        """The floats or integers of an attribute. A scalar that is left out is 0."""
        width = BITS[dtype] // 8
        stored = self._joined(parts) if dtype == FLOAT else self._decoded(parts, width)
        if stored.length % width:
            raise WireError("an attribute's numbers are cut short")
        if is_scalar:
            return FileTensor(b"", dtype, (), Held(content_of(stored)[-width:] or bytes(width)))
        return FileTensor(b"", dtype, (stored.length // width,), stored)

    def sparse(self, field: Field) -> FileTensor:
        """As a dense tensor, which is how onnxruntime reads it."""
        import numpy as np

        parts = self._parts(field, {1: (2,), 2: (2,), 3: (0, 2)})
        values, indices = (self.dense(parts[n][-1]) if n in parts else None for n in (1, 2))
        if not isinstance(values, FileTensor) or BITS[values.dtype] < 8:
            raise WireError("a sparse tensor's values must be numbers of 8 bits or more")
        name, width, dims = values.name, BITS[values.dtype] // 8, self._dims(parts.get(3, ()), values.name)
        count, given = math.prod(dims), values.stored.length // width
        if count * width > _MOST_DENSE_BYTES:
            raise WireError(f"sparse tensor {name!r} would fill more than 1 GiB; store it dense")
        if not given:
            return FileTensor(name, values.dtype, dims, Sparse(b"", b"", width, count * width))
        misfit = WireError(f"the indices of sparse tensor {name!r} do not fit its values or its shape")
        if not isinstance(indices, FileTensor) or indices.dtype not in _SIGNED_INTEGERS:
            raise misfit
        places = np.frombuffer(content_of(indices.stored), f"<i{BITS[indices.dtype] // 8}").astype(np.int64)
        try:
            limits = (count,) if len(indices.dims) == 1 else tuple(dims)
            places = np.ravel_multi_index(tuple(places.reshape(given, len(limits)).T), limits).reshape(given)
        except ValueError:
            raise misfit from None
        order = places.argsort(kind="stable")
        rows = np.frombuffer(content_of(values.stored), np.uint8).reshape(given, width)
        stored = Sparse(rows[order].tobytes(), places[order].tobytes(), width, count * width)
        return FileTensor(name, values.dtype, dims, stored)

    def inside(self, start: int, length: int) -> Stored:
        """Raw data in the model's own file."""
        if length > MOST_HELD_BYTES:
            return Extent(self._path, start, length)
        return Held(self._data[start : start + length])

    def outside(self, location: bytes, offset: int, length: int) -> Stored:
        extent = self._external(location.decode(errors="surrogateescape"), offset, length)
        if extent.length > MOST_HELD_BYTES or not isinstance(extent, Extent):
            return extent
        if self._beside is None or self._beside[0] != extent.path:
            with extent.path.open("rb") as file:
                self._beside = extent.path, mmap(file.fileno(), 0, prot=PROT_READ)
            self._beside[1].madvise(MADV_RANDOM)
        return Held(self._beside[1][offset : offset + length])

    def _parts(
        self, field: Field, wire_types: Mapping[int, tuple[int, ...]]
    ) -> Mapping[int, Sequence[Field]]:
        """Protobuf skips a field of the wrong wire type, so to read one would give another tensor than it does."""
        parts: dict[int, list[Field]] = {}
        for part in few(
            each for each in fields(self._data, field.payload, field.end) if each.number in wire_types
        ):
            if part.wire_type not in wire_types[part.number]:
                raise WireError(f"the field at byte {part.start} has the wrong type")
            parts.setdefault(part.number, []).append(part)
        return parts

    def _text(self, parts: Sequence[Field]) -> bytes:
        return self._data[parts[-1].payload : parts[-1].end] if parts else b""

    def _last(self, parts: Sequence[Field]) -> int:
        return next(varints(self._data, parts[-1]), 0) if parts else 0

    def _has_content(self, parts: Sequence[Field]) -> bool:
        return bool(parts) and parts[0].end > parts[0].payload

    def _dims(self, parts: Sequence[Field], name: bytes) -> list[int]:
        dims = list(islice((dim for part in parts for dim in varints(self._data, part)), MAX_RANK + 1))
        if len(dims) > MAX_RANK or max(dims, default=0) >> 63:
            raise WireError(f"tensor {name!r} has a negative dim, or more than {MAX_RANK} dims")
        return dims

    def _bytes(self, parts: Sequence[Field]) -> Stored:
        if len(parts) == 1:
            return self.inside(parts[0].payload, parts[0].end - parts[0].payload)
        return self._joined(parts)

    def _joined(self, parts: Iterable[Field]) -> Held:
        content = bytearray()
        for part in parts:
            content += self._data[part.payload : part.end]
        return Held(bytes(content))

    def _typed(self, parts: Sequence[Field], dtype: int, length: int) -> Stored:
        if _TYPED_FIELD[dtype] in (_FLOAT_DATA, _DOUBLE_DATA):
            return self._bytes(parts)
        if BITS[dtype] == 6:
            return _packed_in_six_bits(self._decoded(parts, 1))
        width = max(1, BITS[dtype] // 8)  # Narrower elements are packed into bytes first.
        if len(parts) == 1 and MOST_HELD_BYTES < length <= (parts[0].end - parts[0].payload) * width:
            return Varints(
                Extent(self._path, parts[0].payload, parts[0].end - parts[0].payload), width, length
            )
        return self._decoded(parts, width)

    def _decoded(self, parts: Iterable[Field], width: int) -> Held:
        mask, content = (1 << 8 * width) - 1, bytearray()
        for part in parts:
            for number in varints(self._data, part):
                content += (number & mask).to_bytes(width, "little")
        return Held(bytes(content))

    def _outside(self, entries: Sequence[Field], length: int) -> Stored:
        if not length:
            return Held(b"")
        pairs = (self._parts(entry, {1: (2,), 2: (2,)}) for entry in entries)
        given = {self._text(pair.get(1, ())): self._text(pair.get(2, ())) for pair in pairs}
        location = given.get(b"location", b"")
        numbers = [given.get(key) or b"0" for key in (b"offset", b"length")]
        if not all(number.isdigit() and len(number) < 20 for number in numbers):
            raise WireError(f"a place in {location!r} is not a number")
        # To onnx and onnxruntime, a length of 0 means that none was given.
        return self.outside(location, int(numbers[0]), int(numbers[1]) or length)


def _packed_in_six_bits(elements: Held) -> Held:
    """Unlike the other narrow types, these have an entry of `int32_data` each."""
    import numpy as np

    codes = np.frombuffer(content_of(elements), np.uint8)
    bits = np.unpackbits(codes[:, None], axis=1, count=6, bitorder="little")
    return Held(np.packbits(bits, bitorder="little").tobytes())
