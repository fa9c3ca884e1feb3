"""Writes a whole op as loops, in Python that reads like the code that it records.

A procedure has two sides. On the host it works out sizes, reads single numbers and refuses bad ones. Inside
`kernel` it writes code for the device, which may use any value of the host.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from onnx_ir import DataType

from workers.iree_backend.mlir.arrays import Array, Bindings, Variable
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import WORKGROUP, dispatch, export, own_buffer
from workers.iree_backend.mlir.elements import INDEX, INT64, bytes_of, stored
from workers.iree_backend.mlir.listing import Listing, Written, signature
from workers.iree_backend.mlir.loops import RankedTensor
from workers.iree_backend.mlir.sizes import Index, ravel
from workers.iree_backend.mlir.value import Value

EXECUTABLE = "procedures"
LARGEST_DIM = 2**31 - 1
_MOST_ELEMENTS = 2**40
_MOST_WORKGROUPS = 4096
_WORK_OF_A_GROUP = 1 << 14
"""On a CPU, in elements. Less is not worth waking a thread for."""


class LoopWriter:
    """Its kernels' names begin with `name`, and its complaints with `label`."""

    def __init__(self, block: Block, driver: str, name: str, label: str) -> None:
        self.block, self.is_cpu, self._name, self._label = block, driver.startswith("local"), name, label
        self.number, self.loop, self.when, self.as_long_as = (
            block.number,
            block.loop,
            block.when,
            block.as_long_as,
        )
        self.exports: list[str] = []
        self.functions: list[str] = []
        # IREE may give a tensor an offset in its binding. Only for SPIR-V does it add that by itself.
        self._bindings = Bindings(block, "" if driver == "vulkan" else ", strided<[1], offset: ?>")

    def product(self, factors: Iterable[Index]) -> Value:
        return self.number(math.prod(factors))

    def flat(self, index: Sequence[Index], shape: Sequence[Index]) -> Value:
        return self.number(ravel(index, shape))

    def unravelled(self, flat: Value, shape: Sequence[Index]) -> list[Value]:
        """`flat` must be within `shape`, so that no dim is 0."""
        index = []
        for size in reversed(shape[1:]):
            index.append(flat % size)
            flat = flat / size
        return [flat, *reversed(index)][: len(shape)]

    # Arrays, on the host.

    def array(self, tensor: RankedTensor) -> Array:
        shape = [size.to(INT64) if isinstance(size, Value) else self.number(size) for size in tensor.sizes]
        return Array(self._bindings, tensor.dtype, tensor.dims, shape, tensor.name)

    def scratch(self, dtype: DataType, *shape: Index) -> Array:
        return self.new(dtype, [None] * len(shape), shape)

    def new(self, dtype: DataType, dims: Sequence[int | None], shape: Sequence[Index]) -> Array:
        """Its shape is checked dim by dim, so that no product wraps."""
        sizes, room = list(map(self.number, shape)), self.number(_MOST_ELEMENTS)
        for size in sizes:
            self.require((size >= 0) & (size <= room.minimum(LARGEST_DIM)), "a size is negative or too large")
            room = room / size.maximum(1)
        return Array(self._bindings, dtype, dims, sizes)

    def apart(self, array: Array) -> Array:
        """Gives a new array an allocation of its own."""
        length = (array.count * bytes_of(array.dtype)).to(INDEX)
        array.storage = own_buffer(self.block, str(length), array.sized_type())
        return array

    def fetched(self, array: Array) -> list[Value]:
        """The integers in an array of a fixed shape. The host waits for them."""
        found = []
        for index in np.ndindex(*(dim or 0 for dim in array.dims)):
            place = ", ".join(str(self.block.constant(at, INDEX)) for at in index)
            name = self.block.add(f"tensor.extract {array.name}[{place}] : {array.type}")
            found.append(Value(self.block, name, array.dtype).to(INT64))
        return found

    def computed(self, count: int, compute: Callable[[], Sequence[Value]]) -> list[Value]:
        """Integers that the device works out, and the host waits for."""
        found = Array(self._bindings, INT64, [count], [self.number(count)])
        with self.kernel():
            for place, number in zip(range(count), compute(), strict=True):
                found[place] = number
        return self.fetched(found)

    # Refusals, on the host.

    def require(self, condition: Value, complaint: str) -> None:
        self.block.require(condition, f"{self._label}: {complaint}")

    def require_of_each(self, count: Index, holds: Callable[[Value], Value], complaint: str) -> None:
        def misfits() -> list[Value]:
            found = self.variable(0)
            with self.loop(count) as place:
                found.add((~holds(place)).to(INT64))
            return [found.get()]

        self.require(self.computed(1, misfits)[0].equals(0), complaint)

    # Kernels.

    def filled(self, array: Array, element: Callable[..., Value], cost: Index = 1) -> Array:
        """`element` gets one index for each dim."""
        *outer, length = array.shape or [self.number(1)]
        with self.kernel(self.product(outer) * length.minimum(1), length * cost) as row:
            index = self.unravelled(row, outer)
            with self.loop(length) as last:
                array[row * length + last] = element(*[*index, last][: len(array.shape)])
        return array

    @contextmanager
    def kernel(self, count: Index = 1, cost: Index = _WORK_OF_A_GROUP) -> Iterator[Value]:
        """Its body runs once for each number below `count`, in any order. `cost` is one run's, in elements."""
        block, count = self.block, self.number(count)
        share = count / _MOST_WORKGROUPS + 1
        if self.is_cpu:
            share = share.maximum(_WORK_OF_A_GROUP / self.number(cost).maximum(1))
        groups = ((count + share - 1) / share).to(INDEX)
        with block.isolated() as body:
            first = Value(block, block.add(WORKGROUP), INDEX).to(INT64) * share
            with self.loop((first + share).minimum(count), start=first) as number:
                yield number
        self._launch(body, groups)

    def _launch(self, body: Written, groups: Value) -> None:
        name, bindings = f"{self._name}_{self.block.prefix}_{len(self.functions)}", self._bindings
        read = [array for array in bindings.memories if array.name]
        written = [array for array in bindings.memories if not array.name]
        arguments = [*bindings.arguments(read), *body.captured.items(), *bindings.arguments(written)]
        self.functions.append(f"func.func @{name}({signature(arguments)}) {{\n{body.text}\nreturn\n}}")
        self.exports.append(export(name, [("%groups", INDEX)], Listing(), "%groups"))
        operands = [*((array.name, array.sized_type()) for array in read), *body.captured.items()]
        results = [(array.storage, array.sized_type()) for array in written]
        made = dispatch(self.block, f"@{EXECUTABLE}::@{name}", [str(groups)], operands, results)
        for array, result in zip(written, made, strict=True):
            array.name = result
        bindings.memories.clear()

    # On the device.

    def variable(self, initial: Index) -> Variable:
        return Variable(self.number(initial))

    def guarded(self, is_inside: Value, read: Callable[[], Value], otherwise: Value) -> Value:
        """`read` runs only where it may."""
        found = self.variable(otherwise.to(stored(otherwise.dtype)))
        with self.when(is_inside):
            found.set(read().to(found.like.dtype))
        return found.get().to(otherwise.dtype)
