"""Splits a model file into its graph and the places of its tensors, without reading the large ones.

In the skeleton each tensor of numbers is external data whose location is its number. So two fine-tunes of one
model have the same skeleton, byte for byte, however each stores its weights.
"""

import contextlib
import hashlib
import mmap
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from farm.model.other_formats import not_a_model
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.model.storage import Extent, Stored, content_of
from farm.model.tensors import FLOAT, INT64, Tensor, TensorReader
from farm.model.wire import LENGTH_DELIMITED, Field, WireError, bytes_field, few, fields, varint_field
from farm_runtime.errors import UsageError
from workers.planning.given import MAX_NESTING, MAX_NODES, MOST_SCALAR_BYTES

_LFS_POINTER = b"version https://git-lfs"
_SHORT_NODE_BYTES = 4096
_SHORT_CONSTANT_BYTES = 64
_MOST_KEPT_BYTES = 256 << 20
_MAY_HOLD_TENSORS = re.compile(rb"\xa0\x01[\x04\x05\x09-\x0c]|location|\x22\x08Constant")
"""An attribute's type field that says tensor or graph. Searching for it is quicker than parsing a node."""
_TENSOR_NAMED_VALUE = bytes_field(1, b"value") + varint_field(20, 4)
_LISTED = {
    b"value_float": (2, FLOAT),
    b"value_int": (3, INT64),
    b"value_floats": (7, FLOAT),
    b"value_ints": (8, INT64),
}
"""A Constant's other attributes, with the field that holds their numbers."""

_Rewriters = Mapping[int, Callable[[Field], bytes]]
"""By the number of a field in onnx.proto."""


@dataclass(frozen=True)
class Skeleton:
    """It is the `Outline` of planning that happens on the driver."""

    source: Source
    graph: bytes
    weights: tuple[Stored, ...]
    """Every tensor that was taken out of the graph, whether or not it proves to be a weight."""
    stamps: tuple[Stamp, ...]
    """Of every file, taken before it was read."""
    is_settled: bool
    """Whether any later change to those files will show in their stamps."""
    may_hold_weights: bool
    """In the graph itself, as a tree model's attributes do. Then no worker may get it."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    @cached_property
    def likenesses(self) -> dict[int, int]:
        """For each tensor that may be a scalar, the number of the first with the same bytes."""
        first: dict[bytes, int] = {}
        small = (n for n, tensor in enumerate(self.weights) if tensor.length <= MOST_SCALAR_BYTES)
        return {n: first.setdefault(content_of(self.weights[n]), n) for n in small}

    @property
    def name(self) -> str:
        return self.source.name

    def length(self, number: int) -> int:
        return self.weights[number].length

    def likeness(self, number: int) -> int:
        return self.likenesses[number]

    def content(self, number: int, *, is_weight: bool) -> bytes:
        return content_of(self.weights[number])

    def gathering(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def damaged(self, cause: str) -> UsageError:
        return not_a_model(self.source, cause)


def read_skeleton(source: Source) -> Skeleton:
    try:
        return _Reader(source).read()
    except WireError as error:
        raise not_a_model(source, str(error)) from None
    except OSError as error:
        raise UsageError(f"{source.name}: cannot read {error.filename}: {error.strerror}") from None


def _has_learnt_lists(graph: bytes) -> bool:
    """A node of the domain for trees and linear models, or a Constant that gets its list from a function's caller."""
    return bytes_field(7, b"ai.onnx.ml") in graph or bytes_field(1, b"value_floats") in graph


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._weights: list[Stored] = []
        self._stamps: dict[Path, Stamp] = {}
        self._data_files: dict[str, Path] = {}
        self._short_constants: dict[bytes, Tensor | bytes] = {}
        self._is_settled, self._holds_tensors = True, False
        self._nodes = self._depth = self._kept_bytes = 0

    def read(self) -> Skeleton:
        if not self._open(self._source.path).size:
            raise WireError("the file is empty")
        with self._source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            self._data, self._tensors = data, TensorReader(self._source.path, data, self._external)
            data.madvise(mmap.MADV_RANDOM)
            # Fields 20 and 26 say how to train the model, with weights of their own, and how to spread it over devices.
            dropped: _Rewriters = dict.fromkeys((20, 26), lambda _: b"")
            graph = self._rewritten(0, len(data), {7: self._graph, 25: self._function, **dropped})
        return Skeleton(
            self._source,
            graph,
            tuple(self._weights),
            tuple(self._stamps.values()),
            self._is_settled,
            self._holds_tensors or _has_learnt_lists(graph),
        )

    def _open(self, path: Path) -> Stamp:
        if path not in self._stamps:
            self._stamps[path] = Stamp.of(path)
            self._is_settled &= self._stamps[path].is_settled()
            if Extent(path, 0, len(_LFS_POINTER)).read() == _LFS_POINTER:
                raise UsageError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return self._stamps[path]

    def _external(self, location: str, offset: int, length: int) -> Extent:
        if location not in self._data_files:
            self._data_files[location] = self._source.data_file(location)
        if offset + length > self._open(self._data_files[location]).size:
            raise UsageError(f'{self._source.name}: its external data "{location}" is cut short')
        return Extent(self._data_files[location], offset, length)

    def _rewritten(self, start: int, end: int, rewriters: _Rewriters) -> bytes:
        parts = []
        for field in fields(self._data, start, end):
            if field.number in rewriters and field.wire_type == LENGTH_DELIMITED:
                parts += [self._data[start : field.start], rewriters[field.number](field)]
                start = field.end
        return b"".join([*parts, self._data[start:end]])

    def _message(self, field: Field, rewriters: _Rewriters) -> bytes:
        return bytes_field(field.number, self._rewritten(field.payload, field.end, rewriters))

    def _graph(self, field: Field) -> bytes:
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise UsageError(f"{self._source.name}: its bodies are nested more than {MAX_NESTING} deep")
        graph = self._message(field, {1: self._node, 5: self._dense, 15: self._sparse_initializer})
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
        parts = few(fields(data, field.payload, field.end))
        op = {part.number: data[part.payload : part.end] for part in parts if part.number in (4, 7)}
        is_constant = op.get(4) == b"Constant" and op.get(7, b"") in (b"", b"ai.onnx")
        attribute = self._constant if is_constant else self._attribute
        rewritten = [
            attribute(part)
            if part.number == 5 and part.wire_type == LENGTH_DELIMITED
            else data[part.start : part.end]
            for part in parts
        ]
        return bytes_field(field.number, b"".join(rewritten))

    def _constant(self, field: Field) -> bytes:
        """However a Constant holds its numbers, they become its `value`."""
        # Exporters repeat a few small constants thousands of times.
        text = self._data[field.start : field.end] if field.end - field.start < _SHORT_CONSTANT_BYTES else b""
        tensor = self._short_constants.get(text) or self._value_of(field)
        if tensor is None:
            return self._attribute(field)
        if text:
            self._short_constants[text] = tensor
        return bytes_field(field.number, _TENSOR_NAMED_VALUE + bytes_field(5, self._lifted(tensor)))

    def _value_of(self, field: Field) -> Tensor | bytes | None:
        last = {
            part.number: part for part in fields(self._data, field.payload, field.end) if part.number <= 22
        }
        name, reference = (self._data[last[n].payload : last[n].end] if n in last else b"" for n in (1, 21))
        if reference:
            return None
        if name == b"value" and 5 in last:
            return self._tensors.dense(last[5])
        if name == b"sparse_value" and 22 in last:
            return self._tensors.sparse(last[22])
        if name not in _LISTED:
            return None
        number, dtype = _LISTED[name]
        listed = (part for part in fields(self._data, field.payload, field.end) if part.number == number)
        return self._tensors.listed(listed, dtype, is_scalar=not name.endswith(b"s"))

    def _attribute(self, field: Field) -> bytes:
        """Every tensor is visited, or a later reader would open its external data unchecked."""
        graphs = {6: self._graph, 11: self._graph}
        return self._message(
            field, graphs | {5: self._dense, 10: self._kept, 22: self._kept_sparse, 23: self._kept_sparse}
        )

    def _dense(self, field: Field) -> bytes:
        return bytes_field(field.number, self._lifted(self._tensors.dense(field)))

    def _sparse_initializer(self, field: Field) -> bytes:
        return bytes_field(5, self._lifted(self._tensors.sparse(field)))

    def _lifted(self, tensor: Tensor | bytes) -> bytes:
        if isinstance(tensor, bytes):
            self._holds_tensors = True
            return tensor
        if len(self._weights) == MAX_NODES:
            raise UsageError(f"{self._source.name}: it has more than {MAX_NODES:,} tensors")
        self._weights.append(tensor.stored)
        return tensor.placeholder(len(self._weights) - 1)

    def _kept(self, field: Field) -> bytes:
        tensor, self._holds_tensors = self._tensors.dense(field), True
        if isinstance(tensor, bytes):
            return bytes_field(field.number, tensor)
        self._kept_bytes += tensor.stored.length
        if self._kept_bytes > _MOST_KEPT_BYTES:
            raise UsageError(f"{self._source.name}: its attributes' lists of tensors hold more than 256 MiB")
        return bytes_field(field.number, tensor.whole())

    def _kept_sparse(self, field: Field) -> bytes:
        return self._message(field, {1: self._kept, 2: self._kept})
