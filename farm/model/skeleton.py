"""Splits a model file into its graph and the places of its weights, without reading the weights.

In the skeleton each weight is external data whose location is its number. So two fine-tunes of one model
have the same skeleton, byte for byte, however each stores its weights.
"""

import hashlib
import math
import mmap
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.model.wire import LENGTH_DELIMITED, Field, WireError, bytes_field, fields, varint_field, varints
from farm_runtime.errors import UsageError

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_INLINE_ELEMENTS = 64
"""Smaller tensors stay in the graph, because shapes may be computed from them."""

_LFS_POINTER = b"version https://git-lfs"
_SHORT_NODE_BYTES = 4096
_MAY_HOLD_TENSORS = re.compile(rb"\xa0\x01[\x04\x05\x09-\x0c]|location")
"""An attribute's type field that says tensor or graph. Searching for it is quicker than parsing a node."""
_DIMS, _DATA_TYPE, _FLOAT_DATA, _NAME, _RAW_DATA, _DOUBLE_DATA = 1, 2, 4, 8, 9, 10
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
_DATA = (_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA)
_BITS = {
    **dict.fromkeys((25, 26), 2),
    **dict.fromkeys((21, 22, 23), 4),
    **dict.fromkeys((2, 3, 9, 17, 18, 19, 20, 24), 8),
    **dict.fromkeys((4, 5, 10, 16), 16),
    **dict.fromkeys((1, 6, 12), 32),
    **dict.fromkeys((7, 11, 13, 14), 64),
    15: 128,
}
"""By the number of an element type in onnx.proto."""


@dataclass(frozen=True)
class Extent:
    path: Path
    offset: int
    length: int

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            return file.read(min(self.length - start, self.length if length is None else length))


@dataclass(frozen=True)
class Skeleton:
    source: Source
    graph: bytes
    weights: tuple[Extent, ...]
    stamps: tuple[Stamp, ...]
    """Of every file, taken before it was read."""
    is_settled: bool
    """Whether any later change to those files will show in their stamps."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()


def read_skeleton(source: Source) -> Skeleton:
    try:
        return _Reader(source).read()
    except WireError as error:
        raise UsageError(f"{source.name}: not an ONNX model, or a damaged one: {error}") from None
    except OSError as error:
        raise UsageError(f"{source.name}: cannot read {error.filename}: {error.strerror}") from None


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._weights: list[Extent] = []
        self._stamps: dict[Path, Stamp] = {}
        self._data_files: dict[str, Path] = {}
        self._is_settled = True
        self._nodes = self._depth = 0

    def read(self) -> Skeleton:
        if not self._open(self._source.path).size:
            raise WireError("the file is empty")
        with self._source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            self._data = data
            data.madvise(mmap.MADV_RANDOM)
            graph = self._rewritten(0, len(data), {7: self._graph, 25: self._function})
        return Skeleton(
            self._source, graph, tuple(self._weights), tuple(self._stamps.values()), self._is_settled
        )

    def _open(self, path: Path) -> Stamp:
        if path not in self._stamps:
            self._stamps[path] = Stamp.of(path)
            self._is_settled &= self._stamps[path].is_settled()
            if Extent(path, 0, len(_LFS_POINTER)).read() == _LFS_POINTER:
                raise UsageError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return self._stamps[path]

    def _rewritten(self, start: int, end: int, rewriters: Mapping[int, Callable[[Field], bytes]]) -> bytes:
        parts = []
        for field in fields(self._data, start, end):
            if field.number in rewriters and field.wire_type == LENGTH_DELIMITED:
                parts += [self._data[start : field.start], rewriters[field.number](field)]
                start = field.end
        return b"".join([*parts, self._data[start:end]])

    def _message(self, field: Field, rewriters: Mapping[int, Callable[[Field], bytes]]) -> bytes:
        return bytes_field(field.number, self._rewritten(field.payload, field.end, rewriters))

    def _graph(self, field: Field) -> bytes:
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise UsageError(f"{self._source.name}: its bodies are nested more than {MAX_NESTING} deep")
        graph = self._message(field, {1: self._node, 5: self._weight, 15: self._sparse})
        self._depth -= 1
        return graph

    def _function(self, field: Field) -> bytes:
        return self._message(field, {7: self._node, 11: self._attribute})

    def _node(self, field: Field) -> bytes:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise UsageError(f"{self._source.name}: it has more than {MAX_NODES:,} nodes")
        data = self._data
        if field.end - field.payload < _SHORT_NODE_BYTES and not _MAY_HOLD_TENSORS.search(
            data, field.payload, field.end
        ):
            return data[field.start : field.end]
        parts = list(fields(data, field.payload, field.end))
        if not any(part.number == 5 for part in parts):
            return data[field.start : field.end]
        is_constant = any(part.number == 4 and data[part.payload : part.end] == b"Constant" for part in parts)
        return self._message(field, {5: lambda attribute: self._attribute(attribute, is_weight=is_constant)})

    def _attribute(self, field: Field, *, is_weight: bool = False) -> bytes:
        """Every tensor is visited, or a later reader would open its external data unchecked."""
        tensors = {5: self._weight if is_weight else self._inlined, 10: self._inlined}
        return self._message(field, tensors | {6: self._graph, 11: self._graph, 22: self._sparse})

    def _sparse(self, field: Field) -> bytes:
        return self._message(field, {1: self._inlined, 2: self._inlined})

    def _weight(self, field: Field) -> bytes:
        return self._tensor(field, MAX_INLINE_ELEMENTS)

    def _inlined(self, field: Field) -> bytes:
        return self._tensor(field, math.inf)

    def _tensor(self, field: Field, most_inline: float) -> bytes:
        data = self._data
        parts = list(fields(data, field.payload, field.end))
        by_number = {part.number: part for part in parts}
        elements = math.prod(dim for part in parts if part.number == _DIMS for dim in varints(data, part))
        stored = [part for part in parts if part.number in _DATA]
        is_external = _DATA_LOCATION in by_number and any(varints(data, by_number[_DATA_LOCATION]))
        is_one_block = len(stored) == 1 and stored[0].wire_type == LENGTH_DELIMITED
        if not is_external and (elements <= most_inline or not is_one_block):
            return data[field.start : field.end]
        name = data[by_number[_NAME].payload : by_number[_NAME].end] if _NAME in by_number else b""
        data_type = next(varints(data, by_number[_DATA_TYPE]), 0) if _DATA_TYPE in by_number else 0
        if data_type not in _BITS:
            raise WireError(f"tensor {name!r} has the unknown element type {data_type}")
        length = (elements * _BITS[data_type] + 7) // 8
        if is_external:
            extent = self._external([part for part in parts if part.number == _EXTERNAL_DATA], length)
        else:
            extent = Extent(self._source.path, stored[0].payload, stored[0].end - stored[0].payload)
        if extent.length != length:
            raise WireError(f"tensor {name!r} needs {length} bytes and has {extent.length}")
        head = b"".join(data[p.start : p.end] for p in parts if p.number in (_DIMS, _DATA_TYPE, _NAME))
        if elements <= most_inline:
            return bytes_field(field.number, head + bytes_field(_RAW_DATA, extent.read()))
        place = bytes_field(1, b"location") + bytes_field(2, b"%d" % len(self._weights))
        self._weights.append(extent)
        return bytes_field(
            field.number, head + bytes_field(_EXTERNAL_DATA, place) + varint_field(_DATA_LOCATION, 1)
        )

    def _external(self, entries: list[Field], length: int) -> Extent:
        texts = [
            {
                part.number: self._data[part.payload : part.end]
                for part in fields(self._data, entry.payload, entry.end)
            }
            for entry in entries
        ]
        given = {text.get(1): text.get(2, b"") for text in texts}
        location = given.get(b"location", b"").decode(errors="surrogateescape")
        numbers = [given.get(b"offset") or b"0", given.get(b"length") or b"%d" % length]
        if not all(number.isdigit() for number in numbers):
            raise WireError(f'a place in "{location}" is not a number')
        if location not in self._data_files:
            self._data_files[location] = self._source.data_file(location)
        extent = Extent(self._data_files[location], *map(int, numbers))
        if extent.offset + extent.length > self._open(extent.path).size:
            raise UsageError(f'{self._source.name}: its external data "{location}" is cut short')
        return extent
