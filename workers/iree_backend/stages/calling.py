"""The ways of the nodes that stand for kernels: a dispatch in each call, or one when the module loads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from farm_runtime.bundle.parameters import parameter_key
from passes.shapes import Expr
from workers.iree_backend.kernels.routine import EXECUTABLE
from workers.iree_backend.link.conventions import succession_mark
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import dispatch, own_buffer, queued_buffer, sized
from workers.iree_backend.mlir.elements import INDEX, bytes_of
from workers.iree_backend.mlir.listing import Listing
from workers.iree_backend.mlir.loops import measured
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
    witnesses: tuple[int, ...]
    """Results that only the check reads. They stay out of the memory of the shard's outputs, which a caller may get."""

    def apply(self, site: CodeSite) -> NodeCode:
        block = Block("k", index=INDEX)
        given = [
            measured(block, name, held_as(site.dtype(site[at])), site.dims(site[at]))
            for at, name in enumerate(site.arguments)
        ]
        for number, axis in enumerate(site.attribute("size_axes", ())):
            block.sizes[f"d{number}"] = block.number(given[self.operands + number].sizes[axis])
        results = [self._result(block, site, number) for number in range(len(site.node.outputs))]
        sizes = typed(*block.sizes.values())
        operands = [*((each.name, each.sized_type) for each in given[: self.operands]), *sizes]
        made = dispatch(
            block, f"@{EXECUTABLE}::@{self.kernel}", [name for name, _ in sizes], operands, results
        )
        return NodeCode(site.function(site.arguments, block.text, made))

    def _result(self, block: Block, site: CodeSite, number: int) -> tuple[str, str]:
        """The tensor in whose memory it is made, if there is one, and its type."""
        output, shape = site.node.outputs[number], site.attribute("shapes")[number]
        dims = [greater(block.size(Expr.parse(dim)), 0) for dim in shape.split(";") if dim]
        dynamic = [
            str(block.number(dims[axis])) for axis, static in enumerate(site.dims(output)) if static is None
        ]
        kind = sized(site.type_of(output), dynamic)
        if number not in (*self.successions, *self.witnesses):
            return "", kind
        length = block.number(math.prod(dims, start=bytes_of(site.dtype(output))))
        if number in self.witnesses:
            return queued_buffer(block, str(length), kind), kind
        return own_buffer(block, str(length), kind, succession_mark(*self.successions[number])), kind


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
