"""Tensors and variables as a procedure's kernels see them, on any device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnx_ir import DataType

from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import BINDING, sized
from workers.iree_backend.mlir.elements import INDEX, stored, tensor_type, type_of
from workers.iree_backend.mlir.sizes import Index, ravel
from workers.iree_backend.mlir.value import Value


@dataclass
class Bindings:
    """The arrays that the kernel which is being written has used so far."""

    block: Block
    layout: str
    """The end of each memref's type."""
    memories: dict[Array, str] = field(default_factory=dict)

    def memory(self, array: Array) -> tuple[str, str]:
        """Its name and its type."""
        block, kind = self.block, f"memref<?x{type_of(stored(array.dtype))}{self.layout}>"
        if array not in self.memories:
            count = block.hoisted(f"arith.index_cast {array.count} : i64 to index")
            start = f"{self._binding(len(self.memories))}[{block.constant(0, INDEX)}]"
            self.memories[array] = block.at_entry(
                f"stream.binding.subspan {start} : {BINDING} -> {kind}{{{count}}}"
            )
        return self.memories[array], kind

    def arguments(self, arrays: Sequence[Array]) -> list[tuple[str, str]]:
        return [(self._binding(list(self.memories).index(array)), BINDING) for array in arrays]

    @staticmethod
    def _binding(number: int) -> str:
        return f"%buffer{number}"


@dataclass(eq=False)
class Array:
    """A tensor. One number indexes it as if it were flat. The one kernel that first uses a new array fills it."""

    bindings: Bindings
    dtype: DataType
    dims: Sequence[int | None]
    shape: Sequence[Value]
    name: str = ""
    storage: str = ""
    """A tensor in whose memory it is made."""
    count: Value = field(init=False)

    def __post_init__(self) -> None:
        self.count = math.prod(self.shape, start=self.block.number(1))

    @property
    def block(self) -> Block:
        return self.bindings.block

    @property
    def type(self) -> str:
        return tensor_type(self.dims, self.dtype)

    def sized_type(self) -> str:
        pairs = zip(self.shape, self.dims, strict=True)
        return sized(self.type, [str(size.to(INDEX)) for size, dim in pairs if dim is None])

    def __getitem__(self, index: Index | Sequence[Index]) -> Value:
        return self.load(index)

    def load(self, index: Index | Sequence[Index], lanes: int = 0) -> Value:
        place, element = self._place(index), stored(self.dtype)
        text = f"vector.load {place}, {type_of(element, lanes)}" if lanes else f"memref.load {place}"
        return Value(self.block, self.block.add(text), element, lanes).to(self.dtype)

    def __setitem__(self, index: Index | Sequence[Index], value: Value | float) -> None:
        assert not self.name, "an earlier kernel made it"
        given = value if isinstance(value, Value) else self.block.constant(value, self.dtype)
        given, place = given.to(self.dtype).to(stored(self.dtype)), self._place(index)
        self.block.line(
            f"vector.store {given}, {place}, {given.type}"
            if given.lanes
            else f"memref.store {given}, {place}"
        )

    def _place(self, index: Index | Sequence[Index]) -> str:
        flat = ravel(index, self.shape) if isinstance(index, Sequence) else index
        name, kind = self.bindings.memory(self)
        return f"{name}[{self.block.number(flat).to(INDEX)}] : {kind}"


class Variable:
    """Unlike a value, it can be changed inside any loop or branch."""

    def __init__(self, initial: Value) -> None:
        self.like, kind = initial, f"memref<{initial.type}>"
        self._place = f"{initial.block.at_entry(f'memref.alloca() : {kind}')}[] : {kind}"
        self.set(initial)

    def get(self) -> Value:
        return replace(self.like, name=self.like.block.add(f"memref.load {self._place}"))

    def set(self, value: Value | float) -> None:
        self.like.block.line(f"memref.store {self.like.like(value)}, {self._place}")

    def add(self, term: Value | float) -> None:
        self.set(self.get() + term)
