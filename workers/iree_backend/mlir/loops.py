"""Loops over tensors, as `linalg.generic`, which IREE tiles and fuses like those that it makes itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnx_ir import DataType

from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import sized
from workers.iree_backend.mlir.elements import INDEX, INT64, tensor_type
from workers.iree_backend.mlir.listing import names_of, types_of
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value


@dataclass(frozen=True)
class RankedTensor:
    name: str
    dtype: DataType
    sizes: tuple[Index, ...]
    """Those that are values have the type `index`."""

    @property
    def dims(self) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in self.sizes]

    @property
    def dynamic_sizes(self) -> list[str]:
        return [str(size) for size in self.sizes if isinstance(size, Value)]

    @property
    def type(self) -> str:
        return tensor_type(self.dims, self.dtype)

    @property
    def sized_type(self) -> str:
        return sized(self.type, self.dynamic_sizes)


Read = tuple[RankedTensor, Sequence[int | None]]
"""A tensor, and for each of its dims the loop that runs along it. None stays at 0."""


def measured(block: Block, name: str, dtype: DataType, dims: Sequence[int | None]) -> RankedTensor:
    def size(axis: int) -> Value:
        place = block.constant(axis, INDEX)
        return place.made(f"tensor.dim {name}, {place} : {tensor_type(dims, dtype)}")

    return RankedTensor(
        name, dtype, tuple(size(axis) if dim is None else dim for axis, dim in enumerate(dims))
    )


def mapped(
    block: Block, reads: Sequence[Read], dtype: DataType, sizes: Sequence[Index], body: Callable[..., Value]
) -> RankedTensor:
    """`body` gets an element of each tensor."""
    written = (_empty(block, dtype, sizes), range(len(sizes)))
    return _generic(block, reads, written, len(sizes), lambda *elements: body(*elements[:-1]))


def folded(
    block: Block, x: RankedTensor, axes: Sequence[int], start: Value, step: Callable[[Value, Value], Value]
) -> RankedTensor:
    """Drops `axes`. `step` gets an element and the running result, which has the type of `start`."""
    rank = len(x.sizes)
    kept = [axis for axis in range(rank) if axis not in axes]
    empty = _empty(block, start.dtype, [x.sizes[axis] for axis in kept])
    filled = block.add(
        f"linalg.fill ins({start} : {start.type}) outs({empty.name} : {empty.type}) -> {empty.type}"
    )
    return _generic(block, [(x, range(rank))], (replace(empty, name=filled), kept), rank, step)


def place_along(block: Block, loop: int) -> Value:
    """Inside a body, which turn of that loop this is."""
    return Value(block, block.add(f"linalg.index {loop} : index"), INDEX).to(INT64)


def _empty(block: Block, dtype: DataType, sizes: Sequence[Index]) -> RankedTensor:
    unnamed = RankedTensor("", dtype, tuple(sizes))
    return replace(
        unnamed, name=block.add(f"tensor.empty({', '.join(unnamed.dynamic_sizes)}) : {unnamed.type}")
    )


def _generic(
    block: Block, reads: Sequence[Read], written: Read, depth: int, body: Callable[..., Value]
) -> RankedTensor:
    (start, result_loops), name = written, block.name()
    loops = ", ".join(f"d{loop}" for loop in range(depth))
    maps = ", ".join(
        f"affine_map<({loops}) -> ({', '.join('0' if loop is None else f'd{loop}' for loop in along)})>"
        for _, along in (*reads, written)
    )
    kinds = ", ".join('"parallel"' if loop in result_loops else '"reduction"' for loop in range(depth))
    given = [(tensor.name, tensor.type) for tensor, _ in reads]
    head = (
        f"{name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        f" ins({names_of(given)} : {types_of(given)}) outs({start.name} : {start.type})"
    )
    elements = [Value(block, block.name(), tensor.dtype) for tensor, _ in (*reads, written)]
    with block.region(head, f"-> {start.type}"):
        block.verbatim(f"^bb0({', '.join(f'{each}: {each.type} {block.location}' for each in elements)}):")
        value = body(*elements).to(start.dtype)
        block.line(f"linalg.yield {value} : {value.type}")
    return replace(start, name=name)
