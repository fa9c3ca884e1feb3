"""Writes a whole op as loops, in Python that reads like the code that it records.

A procedure has two sides. On the host it works out sizes, reads single numbers and refuses bad ones. Inside
`kernel` it writes code for the device, which may use any Scalar of the host.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from onnx_ir import DataType

from workers.iree_backend.link.conventions import DEVICE_LOCAL, TRANSFER_AND_STORAGE
from workers.iree_backend.mlir.loops import Tensor, as_integer, tensor_type
from workers.iree_backend.mlir.scalars import Block, Scalar, element_type
from workers.iree_backend.ways.narrow import held_as
from workers.iree_backend.ways.site import Site

EXECUTABLE = "procedures"
INT64 = DataType.INT64
Number = Scalar | int
LARGEST_DIM = 2**31 - 1
_MOST_ELEMENTS = 2**40
_MOST_WORKGROUPS = 4096
_WORK_OF_A_GROUP = 1 << 14
"""On a CPU, in elements. Less is not worth waking a thread for."""


@dataclass(eq=False)
class Array:
    """A tensor. One number indexes it as if it were flat. The one kernel that first uses a new array fills it."""

    writer: Writer
    dtype: DataType
    dims: Sequence[int | None]
    shape: Sequence[Scalar]
    name: str = ""
    storage: str = ""
    """A tensor in whose memory it is made."""
    count: Scalar = field(init=False)

    def __post_init__(self) -> None:
        self.count = self.writer.product(self.shape)

    @property
    def type(self) -> str:
        return tensor_type(self.dims, self.dtype)

    def __getitem__(self, index: Number | Sequence[Number]) -> Scalar:
        return self.load(index)

    def load(self, index: Number | Sequence[Number], lanes: int = 1) -> Scalar:
        block, (place, memory) = self.writer.block, self._place(index)
        if lanes > 1:
            vector = f"vector<{lanes}x{element_type(self.dtype)}>"
            return Scalar(block, block.add(f"vector.load {place} : {memory}, {vector}"), self.dtype, lanes)
        return Scalar(block, block.add(f"memref.load {place} : {memory}"), _stored(self.dtype)).to(self.dtype)

    def __setitem__(self, index: Number | Sequence[Number], value: Scalar | float) -> None:
        assert not self.name, "an earlier kernel made it"
        given = value if isinstance(value, Scalar) else self.writer.block.constant(value, self.dtype)
        stored, (place, memory) = given.to(self.dtype).to(_stored(self.dtype)), self._place(index)
        if stored.lanes > 1:
            self.writer.line(f"vector.store {stored.name}, {place} : {memory}, {stored.type}")
        else:
            self.writer.line(f"memref.store {stored.name}, {place} : {memory}")

    def _place(self, index: Number | Sequence[Number]) -> tuple[str, str]:
        flat = self.writer.flat(index, self.shape) if isinstance(index, Sequence) else index
        name, memory = self.writer.bound(self)
        return f"{name}[{self.writer.index(flat)}]", memory


@dataclass(frozen=True)
class Variable:
    writer: Writer
    name: str
    like: Scalar

    def get(self) -> Scalar:
        block = self.writer.block
        name = block.add(f"memref.load {self.name}[] : memref<{self.like.type}>")
        return Scalar(block, name, self.like.dtype, self.like.lanes)

    def set(self, value: Scalar | float) -> None:
        self.writer.line(
            f"memref.store {self.like.like(value).name}, {self.name}[] : memref<{self.like.type}>"
        )

    def add(self, term: Scalar | float) -> None:
        self.set(self.get() + term)


class Writer:
    def __init__(self, block: Block, site: Site, driver: str, operands: Sequence[Tensor | None]) -> None:
        self.block, self.site, self.is_cpu = block, site, driver.startswith("local")
        self.exports: list[str] = []
        self.functions: list[str] = []
        # IREE may give a tensor an offset in its binding. Only for SPIR-V does it add that by itself.
        self._layout = "" if driver == "vulkan" else ", strided<[1], offset: ?>"
        self._bound: dict[Array, str] = {}
        self._variables: list[str] = []
        self._operands = {place: self._array(tensor) for place, tensor in enumerate(operands) if tensor}

    def __getitem__(self, place: int) -> Array:
        return self._operands[place]

    def optional(self, place: int) -> Array | None:
        """None also for an operand that is empty, as some exporters write one that is left out."""
        array = self._operands.get(place)
        return None if array is None or list(array.dims) == [0] else array

    def number(self, number: Number) -> Scalar:
        return number if isinstance(number, Scalar) else self.block.constant(number, INT64)

    def product(self, factors: Iterable[Number]) -> Scalar:
        result = self.number(1)
        for factor in factors:
            result = result * factor
        return result

    def flat(self, index: Sequence[Number], shape: Sequence[Number]) -> Scalar:
        flat = self.number(0)
        for place, size in zip(index, shape, strict=True):
            flat = flat * size + place
        return flat

    def unravelled(self, flat: Scalar, shape: Sequence[Number]) -> list[Scalar]:
        """`flat` must be within `shape`, so that no dim is 0."""
        index = []
        for size in reversed(shape[1:]):
            index.append(flat % size)
            flat = flat / size
        return [flat, *reversed(index)][: len(shape)]

    # On the host.

    def integers(self, place: int) -> list[Scalar]:
        """A small operand's elements. The host waits for them, unless they are constants."""
        if (known := self.site.known(self.site[place])) is not None:
            return [self.number(int(number)) for number in known.ravel()]
        array = self[place]
        if None in array.dims:
            raise NotImplementedError(f"input {place} of {self.site.node.op_type} has no fixed length")
        if array.dtype in (INT64, DataType.INT32):
            return self._fetched(array)
        count = int(np.prod([dim or 0 for dim in array.dims]))
        return self.computed(count, lambda: [whole(array[at]) for at in range(count)])

    def computed(self, count: int, compute: Callable[[], Sequence[Scalar]]) -> list[Scalar]:
        """Integers that the device works out, and the host waits for."""
        found = Array(self, INT64, [count], [self.number(count)])
        with self.kernel():
            for place, number in zip(range(count), compute(), strict=True):
                found[place] = number
        return self._fetched(found)

    def require(self, condition: Scalar, complaint: str) -> None:
        self.assert_that(condition, f"{self.site.node.name} {self.site.node.op_type}: {complaint}")

    def assert_that(self, condition: Scalar, message: str) -> None:
        self.line(f'cf.assert {condition.name}, "{message}"')

    def require_of_each(self, count: Number, holds: Callable[[Scalar], Scalar], complaint: str) -> None:
        def misfits() -> list[Scalar]:
            found = self.variable(0)
            with self.loop(count) as place:
                found.add((~holds(place)).to(INT64))
            return [found.get()]

        self.require(self.computed(1, misfits)[0].equals(0), complaint)

    def require_equal(self, left: Sequence[Scalar], right: Sequence[Number], what: str) -> None:
        if len(left) != len(right):
            raise NotImplementedError(f"{what} of {self.site.node.op_type} has the wrong rank")
        for one, other in zip(left, right, strict=True):
            self.require(one.equals(other), f"{what} has the wrong shape")

    def scratch(self, dtype: DataType, *shape: Number) -> Array:
        return Array(self, dtype, [None] * len(shape), self._possible(shape))

    def result(self, shape: Sequence[Number], place: int = 0) -> Array:
        output = self.site.node.outputs[place]
        dims, sizes = self.site.dims(output), self._possible(shape)
        self.require_equal(
            sizes, [size if dim is None else dim for size, dim in zip(sizes, dims, strict=True)], "its result"
        )
        return Array(self, held_as(self.site.dtype(output)), dims, sizes)

    def apart(self, array: Array) -> Array:
        """Gives a new array an allocation of its own. IREE would lay it in one with the shard's other results."""
        add, length = self.block.add, self.index(array.count * _stored(array.dtype).bitwidth / 8)
        device = add(f"hal.devices.get {self.index(0)} : !hal.device")
        allocator = add(f"hal.device.allocator<{device} : !hal.device> : !hal.allocator")
        types, usage = (
            self.block.constant(bits, DataType.INT32) for bits in (DEVICE_LOCAL, TRANSFER_AND_STORAGE)
        )
        buffer = add(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> affinity({self.number(-1).name})"
            f" type({types.name}) usage({usage.name}) : !hal.buffer{{{length}}}"
        )
        array.storage = add(f"hal.tensor.import consume {buffer} : !hal.buffer -> {self._sized(array)}")
        return array

    def reshaped(self, array: Array, shape: Sequence[Number]) -> Array:
        """As the node's result, with no copy."""
        result = self.result(shape)
        self.require(result.count.equals(array.count), "the number of elements would change")
        types = f"{self._sized(array)} -> {self._sized(result)}"
        result.name = self.block.add(f"flow.tensor.reshape {array.name} : {types}")
        return result

    def filled(self, array: Array, element: Callable[..., Scalar], cost: Number = 1) -> Array:
        """`element` gets one index for each dim."""
        *outer, length = array.shape or [self.number(1)]
        with self.kernel(self.product(outer) * length.minimum(1), length * cost) as row:
            index = self.unravelled(row, outer)
            with self.loop(length) as last:
                array[row * length + last] = element(*[*index, last][: len(array.shape)])
        return array

    @contextmanager
    def kernel(self, count: Number = 1, cost: Number = _WORK_OF_A_GROUP) -> Iterator[Scalar]:
        """Its body runs once for each number below `count`, in any order. `cost` is one run's, in elements."""
        block, count = self.block, self.number(count)
        share = count / _MOST_WORKGROUPS + 1
        if self.is_cpu:
            share = share.maximum(_WORK_OF_A_GROUP / self.number(cost).maximum(1))
        groups = self.index((count + share - 1) / share)
        host, of_host, block.lines = block.lines, dict(block.types), []
        own = block.add("stream.dispatch.workgroup.id[0] : index")
        first = as_integer(block, own) * share
        with self.loop((first + share).minimum(count), start=first) as number:
            yield number
        body, block.lines = block.lines, self._variables
        for array, name in self._bound.items():
            memory = f"{self._memory(array)}{{{self.index(array.count)}}}"
            self.line(
                f"{name} = stream.binding.subspan {name}_in[{self.index(0)}] : !stream.binding -> {memory}"
            )
        text, block.lines = "\n".join([*block.lines, *body]), host
        used = dict.fromkeys(re.findall(r"%\w+", text))
        self._dispatch(text, groups, {name: of_host[name] for name in used if name in of_host})
        self._bound, self._variables = {}, []

    # On the device.

    @contextmanager
    def loop(self, stop: Number, *, start: Number = 0, step: Number = 1) -> Iterator[Scalar]:
        low, high, stride = (self.number(each).name for each in (start, stop, step))
        counter = Scalar(self.block, self.block.name(), INT64)
        self.block.lines.append(f"scf.for {counter.name} = {low} to {high} step {stride} : i64 {{")
        yield counter
        self.line("}")

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        self.block.lines.append(f"scf.if {condition.name} {{")
        yield
        self.line("}")

    @contextmanager
    def as_long_as(self, condition: Callable[[], Scalar]) -> Iterator[None]:
        self.block.lines.append("scf.while : () -> () {")
        self.line(f"scf.condition({condition().name})")
        self.block.lines.append("} do {")
        yield
        self.line("scf.yield")
        self.line("}")

    def variable(self, initial: Number) -> Variable:
        first = self.number(initial)
        made = Variable(self, self.block.name(), first)
        self._variables.append(f"{made.name} = memref.alloca() : memref<{first.type}>")
        made.set(first)
        return made

    def guarded(self, is_inside: Scalar, read: Callable[[], Scalar], otherwise: Scalar) -> Scalar:
        """`read` runs only where it may."""
        found = self.variable(otherwise.to(_stored(otherwise.dtype)))
        with self.when(is_inside):
            found.set(read().to(found.like.dtype))
        return found.get().to(otherwise.dtype)

    # For arrays and variables.

    def line(self, operation: str) -> None:
        self.block.lines.append(f"{operation} {self.block.location}")

    def index(self, number: Number) -> str:
        return self.block.add(f"arith.index_cast {self.number(number).name} : i64 to index")

    def bound(self, array: Array) -> tuple[str, str]:
        """The name and type of its memory in the kernel that is being written."""
        if array not in self._bound:
            self._bound[array] = self.block.name()
        return self._bound[array], self._memory(array)

    def _array(self, tensor: Tensor) -> Array:
        dims = [size if isinstance(size, int) else None for size in tensor.sizes]
        shape = [as_integer(self.block, size) for size in tensor.sizes]
        return Array(self, tensor.dtype, dims, shape, tensor.name)

    def _memory(self, array: Array) -> str:
        return f"memref<?x{element_type(_stored(array.dtype))}{self._layout}>"

    def _sized(self, array: Array) -> str:
        sizes = [self.index(size) for size, dim in zip(array.shape, array.dims, strict=True) if dim is None]
        return array.type + (f"{{{', '.join(sizes)}}}" if sizes else "")

    def _possible(self, shape: Sequence[Number]) -> list[Scalar]:
        """Checked dim by dim, so that no product wraps."""
        sizes, room = list(map(self.number, shape)), self.number(_MOST_ELEMENTS)
        for size in sizes:
            self.require((size >= 0) & (size <= room.minimum(LARGEST_DIM)), "a size is negative or too large")
            room = room / size.maximum(1)
        return sizes

    def _fetched(self, array: Array) -> list[Scalar]:
        found = []
        for index in np.ndindex(*(dim or 0 for dim in array.dims)):
            place = ", ".join(map(self.index, index))
            name = self.block.add(f"tensor.extract {array.name}[{place}] : {array.type}")
            found.append(Scalar(self.block, name, array.dtype).to(INT64))
        return found

    def _dispatch(self, body: str, groups: str, scalars: dict[str, str]) -> None:
        """The kernel is named after its node, as `kernel_origins` expects."""
        node = re.sub(r"\W", "_", self.site.node.name or "")
        name = f"{self.site.node.op_type.lower()}_{node}_{self.block.prefix}_{len(self.functions)}"
        read, written = (
            [array for array in self._bound if bool(array.name) == side] for side in (True, False)
        )
        before, after = ([f"{self._bound[a]}_in: !stream.binding" for a in side] for side in (read, written))
        arguments = ", ".join([*before, *(f"{each}: {kind}" for each, kind in scalars.items()), *after])
        self.functions.append(f"func.func @{name}({arguments}) {{\n{body}\nreturn\n}}")
        self.exports.append(
            f"stream.executable.export public @{name} workgroups(%groups: index) -> (index, index, index) {{\n"
            "%one = arith.constant 1 : index\nstream.return %groups, %one, %one : index, index, index\n}"
        )
        takes, gives = ([self._sized(array) for array in side] for side in (read, written))
        tied = {array.storage: self._sized(array) for array in written if array.storage}
        gives = [
            f"{a.storage} as {kind}" if a.storage else kind for a, kind in zip(written, gives, strict=True)
        ]
        for array in written:
            array.name = self.block.name()
        self.line(
            f"{', '.join(array.name for array in written)} = flow.dispatch @{EXECUTABLE}::@{name}[{groups}]"
            f"({', '.join([*(array.name for array in read), *scalars, *tied])})"
            f" : ({', '.join([*takes, *scalars.values(), *tied.values()])}) -> ({', '.join(gives)})"
        )


def whole(x: Scalar) -> Scalar:
    """Toward 0, as an int64. Any float has a result, which leaves room to compute an index with it."""
    return (x.is_nan().choose(0, widened(x).clamped(-(2.0**40), 2.0**40)) if x.is_float else x).to(INT64)


def widened(x: Scalar) -> Scalar:
    return x.to(working_type(x.dtype))


def working_type(dtype: DataType) -> DataType:
    return DataType.FLOAT if dtype.is_floating_point() and dtype.bitwidth < 32 else dtype


def _stored(dtype: DataType) -> DataType:
    return DataType.UINT8 if dtype == DataType.BOOL else dtype
