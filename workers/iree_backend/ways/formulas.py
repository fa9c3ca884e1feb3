"""The way of an elementwise op that IREE gets wrong: a formula for one element, in a loop that IREE can fuse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.elements import INDEX
from workers.iree_backend.mlir.loops import RankedTensor
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.generated import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import held_as
from workers.iree_backend.ways.procedures import widened

Element = Callable[..., Value]
"""Takes the site, then a Value for each operand, or None for one that is left out."""


@dataclass(frozen=True)
class Formula(CodeWay):
    element: Element
    widens: bool = True
    """Whether it gets floats of 16 bits as float32."""

    def apply(self, site: CodeSite) -> NodeCode:
        operands, rank = site.tensors(), site.rank(site.result)
        given = {place: each for place, each in enumerate(operands) if each}
        sizes = _broadcast_sizes(site, given)

        def body(*elements: Value) -> Value:
            by_place = dict(zip(given, map(widened, elements) if self.widens else elements, strict=True))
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


def plain(function: Callable[..., Value]) -> Element:
    """For a formula that reads no attribute."""
    return lambda _site, *operands: function(*operands)


def _broadcast_sizes(site: CodeSite, given: Mapping[int, RankedTensor]) -> list[Index]:
    sizes: list[Index] = []
    for axis, static in enumerate(site.dims(site.result), -site.rank(site.result)):
        spanning = {
            site.symbolic(site[place])[axis]: tensor.sizes[axis]
            for place, tensor in given.items()
            if len(tensor.sizes) >= -axis and tensor.sizes[axis] != 1
        }
        first, *others = spanning.values() or [1]
        for other in others:
            # No analysis proved them equal, and a loop would read past the end of the shorter.
            size = first if isinstance(first, Value) else site.block.constant(first, INDEX)
            site.block.require(size.equals(other), "mismatched size for broadcast")
        sizes.append(first if static is None else static)
    return sizes
