"""The way of an op that IREE lacks, or whose operands it trusts: the farm writes all of it, as loops for any target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.ways.generating import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.writer import Writer


@dataclass(frozen=True)
class Procedure(CodeWay):
    rule: Callable[[Writer], Array | Sequence[Array]]

    def apply(self, site: CodeSite) -> NodeCode:
        writer = Writer(site.block, site, site.driver, site.tensors())
        made = self.rule(writer)
        function = site.returning(*([made] if isinstance(made, Array) else made))
        return NodeCode(function, tuple(writer.exports), tuple(writer.functions))
