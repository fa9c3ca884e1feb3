"""The last kind of way: the farm writes a node's MLIR, as a function over tensors, or leaves the node to IREE."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.shapes import ShapeAnalysis
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.elements import tensor_type
from workers.iree_backend.mlir.listing import signature
from workers.iree_backend.mlir.loops import RankedTensor
from workers.iree_backend.ways.entry import Way
from workers.iree_backend.ways.narrow import held_as
from workers.iree_backend.ways.site import Site


@dataclass(frozen=True)
class NodeCode:
    """The importer puts the function's body in the node's place. Its arguments are the node's first operands."""

    function: str
    exports: tuple[str, ...] = ()
    routines: tuple[str, ...] = ()
    """Both are of a procedure's own kernels."""
    declaration: str = ""
    """Of a global that the function reads."""
    loading: str = ""
    """Fills that global when the module loads."""


class CodeSite(Site):
    """Has a block to write in, and gives the node's operands as MLIR's tensors."""

    def __init__(self, node: ir.Node, shapes: ShapeAnalysis, opset: int, target: Target, number: int) -> None:
        super().__init__(node, shapes, opset, has_doubles=target.is_cpu)
        self.driver = target.driver
        self.block = Block(f"f{number}", 'loc("{}")'.format(re.sub(r"\W", "_", node.name or "")))

    def type_of(self, value: ir.Value) -> str:
        return tensor_type(self.dims(value), held_as(self.dtype(value)))

    @property
    def arguments(self) -> dict[str, str]:
        """The types of the operands that are given, by their names in the function."""
        return {
            f"%operand{at}": self.type_of(value)
            for at, value in enumerate(self.node.inputs)
            if value is not None
        }

    def tensor(self, position: int) -> RankedTensor:
        value = self[position]
        return loops.measured(self.block, f"%operand{position}", held_as(self.dtype(value)), self.dims(value))

    def tensors(self) -> list[RankedTensor | None]:
        return [self.tensor(at) if self.has(at) else None for at in range(len(self.node.inputs))]

    def returning(self, *results: RankedTensor | Array) -> str:
        """All that the block holds, as a function."""
        names = []
        for result, output in zip(results, self.node.outputs, strict=True):
            name, declared = result.name, self.type_of(output)
            names.append(
                name
                if declared == result.type
                else self.block.add(f"tensor.cast {name} : {result.type} to {declared}")
            )
        return self.function(self.arguments, self.block.text, names)

    def function(self, arguments: Mapping[str, str], body: str, results: Sequence[str]) -> str:
        takes = signature(list(arguments.items()))
        gives = ", ".join(map(self.type_of, self.node.outputs))
        last = f"return {', '.join(results)} : {gives}"
        return f"func.func @{self.block.prefix}({takes}) -> ({gives}) {{\n{body}\n{last}\n}}"


class CodeWay(Way[CodeSite, NodeCode | None]):
    """The kind that the last stage asks for. A node that has reached it must have one that fits."""


class Iree(CodeWay):
    """IREE's own lowering of the op, for which the farm writes nothing."""

    def apply(self, site: CodeSite) -> None:
        return None


@dataclass(frozen=True)
class Loops(CodeWay):
    """Its rule writes loops over whole tensors, which IREE tiles and fuses like its own."""

    rule: Callable[[CodeSite], RankedTensor]

    def apply(self, site: CodeSite) -> NodeCode:
        return NodeCode(site.returning(self.rule(site)))
