"""Loops over tensors, as `linalg.generic`, which IREE tiles and fuses like those that it makes itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from workers.iree_backend.mlir.scalars import Block, Scalar, element_type

Size = int | str
"""A number, or the name of a value of type `index`."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DataType
    sizes: tuple[Size, ...]

    @property
    def type(self) -> str:
        return tensor_type([size if isinstance(size, int) else None for size in self.sizes], self.dtype)


Read = tuple[Tensor, Sequence[int | None]]
"""A tensor, and for each of its dims the loop that runs along it. None stays at 0."""


def tensor_type(dims: Sequence[int | None], dtype: DataType) -> str:
    return f"tensor<{''.join('?x' if dim is None else f'{dim}x' for dim in dims)}{element_type(dtype)}>"


def measured(block: Block, name: str, dtype: DataType, dims: Sequence[int | None]) -> Tensor:
    def size(axis: int) -> str:
        return block.add(f"tensor.dim {name}, {index(block, axis)} : {tensor_type(dims, dtype)}")

    return Tensor(name, dtype, tuple(size(axis) if dim is None else dim for axis, dim in enumerate(dims)))


def index(block: Block, size: Size) -> str:
    return block.add(f"arith.constant {size} : index") if isinstance(size, int) else size


def as_integer(block: Block, size: Size) -> Scalar:
    if isinstance(size, int):
        return block.constant(size, DataType.INT64)
    return Scalar(block, block.add(f"arith.index_cast {size} : index to i64"), DataType.INT64)


def mapped(
    block: Block, reads: Sequence[Read], dtype: DataType, sizes: Sequence[Size], body: Callable[..., Scalar]
) -> Tensor:
    """`body` gets an element of each tensor."""
    written = (_empty(block, dtype, sizes), range(len(sizes)))
    return _generic(block, reads, written, len(sizes), lambda *elements: body(*elements[:-1]))


def folded(
    block: Block, x: Tensor, axes: Sequence[int], start: Scalar, step: Callable[[Scalar, Scalar], Scalar]
) -> Tensor:
    """Drops `axes`. `step` gets an element and the running result, which has the type of `start`."""
    rank = len(x.sizes)
    kept = [axis for axis in range(rank) if axis not in axes]
    empty = _empty(block, start.dtype, [x.sizes[axis] for axis in kept])
    operands = f"ins({start.name} : {element_type(start.dtype)}) outs({empty.name} : {empty.type})"
    filled = Tensor(block.add(f"linalg.fill {operands} -> {empty.type}"), empty.dtype, empty.sizes)
    return _generic(block, [(x, range(rank))], (filled, kept), rank, step)


def _empty(block: Block, dtype: DataType, sizes: Sequence[Size]) -> Tensor:
    unnamed = Tensor("", dtype, tuple(sizes))
    dynamic = ", ".join(size for size in sizes if isinstance(size, str))
    return Tensor(block.add(f"tensor.empty({dynamic}) : {unnamed.type}"), dtype, unnamed.sizes)


def _generic(
    block: Block, reads: Sequence[Read], written: Read, depth: int, body: Callable[..., Scalar]
) -> Tensor:
    inner, (result, result_loops) = Block(block.name().removeprefix("%"), block.location), written
    elements = [
        Scalar(inner, f"%{inner.prefix}_e{place}", tensor.dtype)
        for place, (tensor, _) in enumerate((*reads, written))
    ]
    value = body(*elements).to(result.dtype)
    loops = ", ".join(f"d{loop}" for loop in range(depth))
    maps = ", ".join(
        f"affine_map<({loops}) -> ({', '.join('0' if loop is None else f'd{loop}' for loop in along)})>"
        for _, along in (*reads, written)
    )
    kinds = ", ".join('"parallel"' if loop in result_loops else '"reduction"' for loop in range(depth))
    names, types = (", ".join(getattr(tensor, part) for tensor, _ in reads) for part in ("name", "type"))
    arguments = ", ".join(f"{each.name}: {element_type(each.dtype)} {block.location}" for each in elements)
    lines = [
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        f" ins({names} : {types}) outs({result.name} : {result.type}) {{",
        f"^bb0({arguments}):",
        *inner.lines,
        f"linalg.yield {value.name} : {element_type(result.dtype)} {block.location}",
        f"}} -> {result.type}",
    ]
    return Tensor(block.add("\n".join(lines)), result.dtype, result.sizes)
