"""Copies a model file's protobuf messages, and lifts each tensor of numbers out of them."""

import mmap
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.model.storage import Extent, Stored, require_no_lfs_pointer
from farm.model.tensors import FLOAT, INT64, FileTensor, Lifted, TensorReader
from farm.model.usual_tensors import UsualTensors
from farm.model.wire import (
    LENGTH_DELIMITED,
    Field,
    WireError,
    bytes_field,
    few,
    fields,
    past_short_fields,
    varint_field,
)
from farm_runtime.errors import UsageError
from workers.planning.protocol.given import MAX_NESTING, MAX_NODES

_SEARCHED_BYTES = 16384
_SHORT_CONSTANT_BYTES = 64
_NODE_TAG = 0x0A
_IN_HEADER = (2, 10, 11, 12)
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


class Lifter:
    def __init__(self, source: Source, stamp: Callable[[Path], Stamp] = Stamp.of) -> None:
        self._stamp = stamp
        self._source = source
        self.weights: list[Stored] = []
        self.main_fields: list[bytes] = []
        """The main graph's name, description, inputs and outputs, and each weight of any graph as a bare name."""
        self.stamps: dict[Path, Stamp] = {}
        self.data_files: dict[str, Path] = {}
        self._short_constants: dict[bytes, Lifted | bytes] = {}
        self.is_settled, self.holds_tensors = True, False
        self._nodes = self._depth = self._kept_bytes = 0

    def read(self) -> bytes:
        if not self._open(self._source.path).size:
            raise WireError("the file is empty")
        with self._source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            self._data, self._tensors = data, TensorReader(self._source.path, data, self._external)
            self._usual = UsualTensors(data, self._tensors)
            data.madvise(mmap.MADV_RANDOM)
            # Fields 20 and 26 say how to train the model, with weights of their own, and how to spread it over devices.
            dropped: _Rewriters = dict.fromkeys((20, 26), lambda _: b"")
            return self._rewritten(
                0, len(data), {7: partial(self._graph, is_main=True), 25: self._function, **dropped}
            )

    def _open(self, path: Path) -> Stamp:
        if path not in self.stamps:
            self.stamps[path] = self._stamp(path)
            self.is_settled &= self.stamps[path].settle()
            require_no_lfs_pointer(path)
        return self.stamps[path]

    def _external(self, location: str, offset: int, length: int) -> Stored:
        if traced := self._source.traced(offset):
            return traced
        if location not in self.data_files:
            self.data_files[location] = self._source.data_file(location)
        if offset + length > self._open(self.data_files[location]).size:
            raise UsageError(f'{self._source.name}: its external data "{location}" is cut short')
        return Extent(self.data_files[location], offset, length)

    def _rewritten(self, start: int, end: int, rewriters: _Rewriters) -> bytes:
        parts = []
        for field in fields(self._data, start, end):
            if field.number in rewriters and field.wire_type == LENGTH_DELIMITED:
                parts += [self._data[start : field.start], rewriters[field.number](field)]
                start = field.end
        return b"".join([*parts, self._data[start:end]])

    def _message(self, field: Field, rewriters: _Rewriters) -> bytes:
        return bytes_field(field.number, self._rewritten(field.payload, field.end, rewriters))

    def _graph(self, field: Field, *, is_main: bool = False) -> bytes:
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise UsageError(f"{self._source.name}: its bodies are nested more than {MAX_NESTING} deep")
        rewriters: _Rewriters = {1: self._node, 5: self._dense, 15: self._sparse_initializer}
        data, at, parts = self._data, field.payload, []
        while at < field.end:
            start, at = at, self._past_plain_nodes(at, field.end)
            parts.append(data[start:at])
            for part in fields(data, at, field.end):
                rewriter = rewriters.get(part.number) if part.wire_type == LENGTH_DELIMITED else None
                parts.append(rewriter(part) if rewriter else data[at : part.end])
                at = part.end
                if part.number == 1:
                    break
                if is_main and part.number in _IN_HEADER:
                    self.main_fields.append(parts[-1])
                elif rewriter and part.number in (5, 15):
                    self._note_name(parts[-1], next(fields(parts[-1], 0, len(parts[-1]))), 8)
        self._depth -= 1
        return bytes_field(field.number, b"".join(parts))

    def _note_name(self, data: bytes | mmap.mmap, message: Field, number: int) -> None:
        for part in fields(data, message.payload, message.end):
            if part.number == number:
                self.main_fields.append(bytes_field(5, bytes_field(8, data[part.payload : part.end])))
                return

    def _past_plain_nodes(self, at: int, end: int) -> int:
        """Most nodes hold no tensor, and one search can show that for many of them."""
        end = min(end, at + _SEARCHED_BYTES)
        found = _MAY_HOLD_TENSORS.search(self._data, at, end)
        at, count = past_short_fields(self._data, _NODE_TAG, at, found.start() if found else end)
        self._count_nodes(count)
        return at

    def _count_nodes(self, more: int) -> None:
        self._nodes += more
        if self._nodes > MAX_NODES:
            raise UsageError(f"{self._source.name}: it has more than {MAX_NODES:,} nodes")

    def _function(self, field: Field) -> bytes:
        return self._message(field, {7: self._node, 11: self._attribute})

    def _node(self, field: Field) -> bytes:
        self._count_nodes(1)
        data = self._data
        if field.end - field.payload < _SEARCHED_BYTES and not _MAY_HOLD_TENSORS.search(
            data, field.payload, field.end
        ):
            return data[field.start : field.end]
        parts = few(fields(data, field.payload, field.end))
        op = {part.number: data[part.payload : part.end] for part in parts if part.number in (4, 7)}
        is_constant = op.get(4) == b"Constant" and op.get(7, b"") in (b"", b"ai.onnx")
        if is_constant:
            self._note_name(data, field, 2)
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

    def _value_of(self, field: Field) -> Lifted | bytes | None:
        last = {
            part.number: part for part in fields(self._data, field.payload, field.end) if part.number <= 22
        }
        name, reference = (self._data[last[n].payload : last[n].end] if n in last else b"" for n in (1, 21))
        if reference:
            return None
        if name == b"value" and 5 in last:
            return self._tensor(last[5])
        if name == b"sparse_value" and 22 in last:
            return self._tensors.sparse(last[22]).lifted()
        if name not in _LISTED:
            return None
        number, dtype = _LISTED[name]
        listed = (part for part in fields(self._data, field.payload, field.end) if part.number == number)
        return self._tensors.listed(listed, dtype, is_scalar=not name.endswith(b"s")).lifted()

    def _attribute(self, field: Field) -> bytes:
        """Every tensor is visited, or a later reader would open its external data unchecked."""
        graphs = {6: self._graph, 11: self._graph}
        return self._message(
            field, graphs | {5: self._dense, 10: self._kept, 22: self._kept_sparse, 23: self._kept_sparse}
        )

    def _dense(self, field: Field) -> bytes:
        return bytes_field(field.number, self._lifted(self._tensor(field)))

    def _sparse_initializer(self, field: Field) -> bytes:
        return bytes_field(5, self._lifted(self._tensors.sparse(field).lifted()))

    def _tensor(self, field: Field) -> Lifted | bytes:
        tensor = self._usual.read(field) or self._tensors.dense(field)
        return tensor.lifted() if isinstance(tensor, FileTensor) else tensor

    def _lifted(self, tensor: Lifted | bytes) -> bytes:
        if isinstance(tensor, bytes):
            self.holds_tensors = True
            return tensor
        if len(self.weights) == MAX_NODES:
            raise UsageError(f"{self._source.name}: it has more than {MAX_NODES:,} tensors")
        self.weights.append(tensor.stored)
        return tensor.placeholder(len(self.weights) - 1)

    def _kept(self, field: Field) -> bytes:
        tensor, self.holds_tensors = self._tensor(field), True
        if isinstance(tensor, bytes):
            return bytes_field(field.number, tensor)
        self._kept_bytes += tensor.stored.length
        if self._kept_bytes > _MOST_KEPT_BYTES:
            raise UsageError(f"{self._source.name}: its attributes' lists of tensors hold more than 256 MiB")
        return bytes_field(field.number, tensor.whole())

    def _kept_sparse(self, field: Field) -> bytes:
        return self._message(field, {1: self._kept, 2: self._kept})
