"""The ways of the nodes that stand for kernels: a dispatch in each call, or one when the module loads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm_runtime.bundle.parameters import parameter_key
from passes.ops import opaque
from passes.shapes import Expr
from workers.iree_backend.kernels.routine import EXECUTABLE
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import dispatch, own_buffer, sized
from workers.iree_backend.mlir.elements import INDEX, bytes_of
from workers.iree_backend.mlir.listing import Listing
from workers.iree_backend.mlir.loops import RankedTensor, measured
from workers.iree_backend.mlir.sizes import Index, greater
from workers.iree_backend.mlir.value import typed
from workers.iree_backend.ways.generated import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import held_as


@dataclass(frozen=True)
class KernelCall(CodeWay):
    kernel: str
    operands: int
    """The node's further inputs only tell sizes, each by one of its `size_axes`."""
    rooms: Sequence[int]
    """The results that are made in the memory of the node's last inputs."""

    def apply(self, site: CodeSite) -> NodeCode:
        block, given = _opened(site)
        rooms = {number: room.name for number, room in zip(self.rooms[::-1], given[::-1], strict=False)}
        results = [(rooms.get(at, ""), _measured(block, site, at)[0]) for at in range(len(site.node.outputs))]
        sizes = typed(*block.sizes.values())
        operands = [*((each.name, each.sized_type) for each in given[: self.operands]), *sizes]
        made = dispatch(
            block, f"@{EXECUTABLE}::@{self.kernel}", [name for name, _ in sizes], operands, results
        )
        return NodeCode(site.function(site.arguments, block.text, made))


class Room(CodeWay):
    """Memory for one result, which IREE would lay in one with the outputs: a decoder's cache, or a witness.

    It has a node of its own, ahead of all kernels, because IREE submits the work before an allocation apart.
    """

    def apply(self, site: CodeSite) -> NodeCode:
        block, _ = _opened(site)
        kind, dims = _measured(block, site, 0)
        length = block.number(math.prod(dims, start=bytes_of(site.dtype(site.result))))
        room = own_buffer(block, str(length), kind, site.attribute(opaque.MARK))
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


def _measured(block: Block, site: CodeSite, number: int) -> tuple[str, list[Index]]:
    """A result's type, and its dims."""
    output, shape = site.node.outputs[number], site.attribute("shapes")[number]
    dims = [greater(block.size(Expr.parse(dim)), 0) for dim in shape.split(";") if dim]
    dynamic = [
        str(block.number(dims[axis])) for axis, static in enumerate(site.dims(output)) if static is None
    ]
    return sized(site.type_of(output), dynamic), dims


@dataclass(frozen=True)
class Preparation:
    """A kernel that reads nothing but weights, given by their numbers, and what other such kernels make of them."""

    kernel: str
    operands: tuple["int | Preparation", ...]
    result_type: str

    def weights(self) -> list[int]:
        found = (each.weights() if isinstance(each, Preparation) else [each] for each in self.operands)
        return list(dict.fromkeys(itertools.chain(*found)))

    def write(self, code: Listing, types: Mapping[int, str]) -> tuple[str, str]:
        """Returns its result, with the type of that."""
        operands = [
            each.write(code, types)
            if isinstance(each, Preparation)
            else (code.pure(f"util.global.load @{parameter_key(each)} : {types[each]}"), types[each])
            for each in self.operands
        ]
        (made,) = dispatch(code, f"@{EXECUTABLE}::@{self.kernel}", [], operands, [("", self.result_type)])
        return made, self.result_type


@dataclass(frozen=True)
class PackedAtLoad(CodeWay):
    """The node's operands are the preparation's weights."""

    preparation: Preparation
    number: int

    def apply(self, site: CodeSite) -> NodeCode:
        code, name = Listing(f"p{self.number}"), f"@packed{self.number}"
        types = dict(zip(self.preparation.weights(), site.arguments.values(), strict=True))
        packed, result = self.preparation.write(code, types)
        # The barrier keeps each packed weight in a buffer of its own, which variants can then share.
        apart = code.add(f"util.optimization_barrier {packed} : {result}")
        code.line(f"util.global.store {apart}, {name} : {result}")
        return NodeCode(
            site.function({}, f"%packed = util.global.load {name} : {result}", ["%packed"]),
            declaration=f"util.global private {name} : {result}",
            loading=code.text,
        )
