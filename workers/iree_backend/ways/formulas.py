"""The way of an elementwise op that IREE gets wrong: a formula for one element, in a loop that IREE can fuse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx_ir import DataType

from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.loops import Size, Tensor
from workers.iree_backend.mlir.scalars import Block, Scalar
from workers.iree_backend.ways.generating import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import held_as

Element = Callable[..., Scalar]
"""Takes the site, then a Scalar for each operand, or None for one that is left out."""


@dataclass(frozen=True)
class Formula(CodeWay):
    element: Element
    widens: bool = True
    """Whether it gets floats of 16 bits as float32."""

    def apply(self, site: CodeSite) -> NodeCode:
        operands, rank = site.tensors(), site.rank(site.result)
        given = {place: each for place, each in enumerate(operands) if each}
        sizes = _broadcast_sizes(site, given)

        def body(*elements: Scalar) -> Scalar:
            by_place = dict(zip(given, map(_widened, elements) if self.widens else elements, strict=True))
            return self.element(site, *map(by_place.get, range(len(operands))))

        reads = [
            (
                each,
                [None if size == 1 else loop for loop, size in enumerate(each.sizes, rank - len(each.sizes))],
            )
            for each in given.values()
        ]
        return NodeCode(
            site.returning(loops.mapped(site.block, reads, held_as(site.dtype(site.result)), sizes, body))
        )


def plain(function: Callable[..., Scalar]) -> Element:
    """For a formula that reads no attribute."""
    return lambda _site, *operands: function(*operands)


def _broadcast_sizes(site: CodeSite, given: Mapping[int, Tensor]) -> list[Size]:
    sizes: list[Size] = []
    for axis, static in enumerate(site.dims(site.result), -site.rank(site.result)):
        spanning = {
            site.symbolic(site[place])[axis]: tensor.sizes[axis]
            for place, tensor in given.items()
            if len(tensor.sizes) >= -axis and tensor.sizes[axis] != 1
        }
        first, *others = spanning.values() or [1]
        for other in others:
            _require_equal(site.block, first, other)
        sizes.append(first if static is None else static)
    return sizes


def _require_equal(block: Block, first: Size, second: Size) -> None:
    """For dims that no analysis proved equal. A loop would read past the end of the shorter."""
    equal = block.add(f"arith.cmpi eq, {loops.index(block, first)}, {loops.index(block, second)} : index")
    block.lines.append(f'cf.assert {equal}, "mismatched size for broadcast" {block.location}')


def _widened(element: Scalar) -> Scalar:
    return element.to(DataType.FLOAT) if element.is_float and element.dtype.bitwidth < 32 else element
