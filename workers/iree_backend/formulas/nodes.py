"""The code of one node, over operands that are already MLIR's tensors."""

import math
import operator
from collections.abc import Callable, Sequence

from onnx_ir import DataType

from workers.iree_backend.formulas.elementwise import FORMULAS
from workers.iree_backend.formulas.narrow import held_as
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.loops import Size, Tensor
from workers.iree_backend.mlir.scalars import Block, Scalar
from workers.iree_backend.rewrites.reductions import reduced_axes
from workers.iree_backend.rewrites.site import Site

FOLDS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "ReduceMax": Scalar.maximum,
    "ReduceMean": operator.add,
    "ReduceMin": Scalar.minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


def elementwise(block: Block, site: Site, operands: Sequence[Tensor | None]) -> Tensor:
    (output,) = site.node.outputs
    rank, given = site.rank(output), [(place, each) for place, each in enumerate(operands) if each]
    sizes: list[Size] = []
    for axis, static in enumerate(site.dims(output), -rank):
        spanning = {
            site.symbolic(site[place])[axis]: tensor.sizes[axis]
            for place, tensor in given
            if len(tensor.sizes) >= -axis and tensor.sizes[axis] != 1
        }
        first, *others = spanning.values() or [1]
        for other in others:
            _require_equal(block, first, other)
        sizes.append(first if static is None else static)

    def body(*elements: Scalar) -> Scalar:
        if site.node.op_type == "BitCast":  # Widening could change the bits of a NaN.
            return FORMULAS["BitCast"](site, *elements)
        wide = {place: _widened(element) for (place, _), element in zip(given, elements, strict=True)}
        return FORMULAS[site.node.op_type](site, *map(wide.get, range(len(operands))))

    reads = [
        (each, [None if size == 1 else loop for loop, size in enumerate(each.sizes, rank - len(each.sizes))])
        for _, each in given
    ]
    return loops.mapped(block, reads, held_as(site.dtype(output)), sizes, body)


def reduction(block: Block, site: Site, x: Tensor) -> Tensor:
    op, axes = site.node.op_type, reduced_axes(site) or []
    running = DataType.FLOAT if x.dtype in (DataType.FLOAT16, DataType.BFLOAT16) else x.dtype
    # A float32 sum drifts: once it is large, each term is rounded in the same direction.
    if running == DataType.FLOAT and FOLDS[op] is operator.add and site.has_doubles:
        running = DataType.DOUBLE
    elif op == "ReduceMean" and running.is_integer():
        running = DataType.INT64 if running.is_signed() else DataType.UINT64
    start = block.constant(_neutral(op, running), running)
    total = loops.folded(
        block, x, axes, start, lambda element, so_far: FOLDS[op](element.to(running), so_far)
    )
    count = _count(block, [x.sizes[axis] for axis in axes]) if op == "ReduceMean" else None

    def finished(element: Scalar) -> Scalar:
        if count is None:
            return element
        # onnxruntime's mean of nothing is 0.
        return element / Scalar(element.block, count.name, count.dtype).maximum(1).to(running)

    keeps = site.attribute("keepdims", 1)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.sizes)] if keeps else total.sizes
    along = [axis for axis in range(len(sizes)) if not (keeps and axis in axes)]
    return loops.mapped(block, [(total, along)], x.dtype, sizes, finished)


def _neutral(op: str, dtype: DataType) -> float:
    least, most = (-math.inf, math.inf) if dtype.is_floating_point() else (int(dtype.min), int(dtype.max))
    return {"ReduceMax": least, "ReduceMin": most, "ReduceProd": 1}.get(op, 0)


def _count(block: Block, sizes: Sequence[Size]) -> Scalar:
    count = block.constant(math.prod(size for size in sizes if isinstance(size, int)), DataType.INT64)
    for size in sizes:
        if isinstance(size, str):
            count = count * loops.as_integer(block, size)
    return count


def _require_equal(block: Block, first: Size, second: Size) -> None:
    """For dims that no analysis proved equal. A loop would read past the end of the shorter."""
    equal = block.add(f"arith.cmpi eq, {loops.index(block, first)}, {loops.index(block, second)} : index")
    block.lines.append(f'cf.assert {equal}, "mismatched size for broadcast" {block.location}')


def _widened(element: Scalar) -> Scalar:
    return element.to(DataType.FLOAT) if element.is_float and element.dtype.bitwidth < 32 else element
