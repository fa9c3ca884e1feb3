"""The ways of the nodes that stand for kernels: a dispatch in each call, or one when the module loads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from farm_runtime.bundle.parameters import parameter_key
from passes.shapes import Expr
from workers.iree_backend.kernels.routine import EXECUTABLE
from workers.iree_backend.link.conventions import WITNESS_MARK, succession_mark
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import dispatch, own_buffer, sized
from workers.iree_backend.mlir.elements import INDEX, bytes_of
from workers.iree_backend.mlir.listing import Listing
from workers.iree_backend.mlir.loops import RankedTensor, measured
from workers.iree_backend.mlir.sizes import greater
from workers.iree_backend.mlir.value import typed
from workers.iree_backend.ways.generated import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import held_as


@dataclass(frozen=True)
class KernelCall(CodeWay):
    kernel: str
    operands: int
    """The node's further inputs only tell sizes, each by one of its `size_axes`."""
    successions: Mapping[int, tuple[int, int]]
    """Results with a buffer of their own, each with the shard's input whose memory it may take, and its output."""
    has_room: bool
    """Its first result is made in the memory of the node's last input."""

    def apply(self, site: CodeSite) -> NodeCode:
        block, given = _opened(site)
        results = [self._result(block, site, number) for number in range(len(site.node.outputs))]
        if self.has_room:
            results[0] = given[-1].name, results[0][1]
        sizes = typed(*block.sizes.values())
        operands = [*((each.name, each.sized_type) for each in given[: self.operands]), *sizes]
        made = dispatch(
            block, f"@{EXECUTABLE}::@{self.kernel}", [name for name, _ in sizes], operands, results
        )
        return NodeCode(site.function(site.arguments, block.text, made))

    def _result(self, block: Block, site: CodeSite, number: int) -> tuple[str, str]:
        """The tensor in whose memory it is made, if there is one, and its type."""
        pair = self.successions.get(number)
        return _allocated(block, site, number, succession_mark(*pair) if pair else "")


class WitnessRoom(CodeWay):
    """Memory for a result that only the check reads. IREE would lay it in one with the outputs, which a caller keeps.

    It has a node of its own, ahead of all kernels, because IREE submits the work before an allocation apart.
    """

    def apply(self, site: CodeSite) -> NodeCode:
        block, _ = _opened(site)
        room, _ = _allocated(block, site, 0, WITNESS_MARK)
        return NodeCode(site.function(site.arguments, block.text, [room]))


def _opened(site: CodeSite) -> tuple[Block, list[RankedTensor]]:
    """A block that knows the node's sizes, and its operands."""
    block = Block("k", index=INDEX)
    given = [
        measured(block, name, held_as(site.dtype(site[at])), site.dims(site[at]))
        for at, name in enumerate(site.arguments)
    ]
    places = zip(site.attribute("size_operands", ()), site.attribute("size_axes", ()), strict=True)
    for number, (operand, axis) in enumerate(places):
        block.sizes[f"d{number}"] = block.number(given[operand].sizes[axis])
    return block, given


def _allocated(block: Block, site: CodeSite, number: int, mark: str) -> tuple[str, str]:
    """A result's own buffer, if it has a `mark`, and its type."""
    output, shape = site.node.outputs[number], site.attribute("shapes")[number]
    dims = [greater(block.size(Expr.parse(dim)), 0) for dim in shape.split(";") if dim]
    dynamic = [
        str(block.number(dims[axis])) for axis, static in enumerate(site.dims(output)) if static is None
    ]
    kind = sized(site.type_of(output), dynamic)
    if not mark:
        return "", kind
    length = block.number(math.prod(dims, start=bytes_of(site.dtype(output))))
    return own_buffer(block, str(length), kind, mark), kind


@dataclass(frozen=True)
class PackedAtLoad(CodeWay):
    """For a kernel that reads nothing but weights."""

    kernel: str
    number: int
    weights: tuple[int, ...]

    def apply(self, site: CodeSite) -> NodeCode:
        code, name, result = Listing(f"p{self.number}"), f"@packed{self.number}", site.type_of(site.result)
        operands = [
            (code.pure(f"util.global.load @{parameter_key(number)} : {kind}"), kind)
            for number, kind in zip(self.weights, site.arguments.values(), strict=True)
        ]
        (packed,) = dispatch(code, f"@{EXECUTABLE}::@{self.kernel}", [], operands, [("", result)])
        # The barrier keeps each packed weight in a buffer of its own, which variants can then share.
        apart = code.add(f"util.optimization_barrier {packed} : {result}")
        code.line(f"util.global.store {apart}, {name} : {result}")
        return NodeCode(
            site.function({}, f"%packed = util.global.load {name} : {result}", ["%packed"]),
            declaration=f"util.global private {name} : {result}",
            loading=code.text,
        )
