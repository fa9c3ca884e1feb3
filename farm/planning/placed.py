"""Where each node ended up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from farm.compiling.bisect import SettledCluster
from passes.shards import Use
from workers.messages.results import Code


@dataclass(frozen=True)
class Outside:
    node: ir.Node
    reason: str
    shard: str = ""
    """The shard of this node alone, if IREE failed on it."""
    reproducer: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    """One step of a variant: a compiled `part`, or a run of nodes `outside` compilation."""

    use: Use
    part: SettledCluster | None
    outside: tuple[Outside, ...]

    @property
    def code(self) -> Code | None:
        return self.part.outcome.tried.code if self.part else None


def label(node: ir.Node) -> str:
    """Nodes need not have names, but their outputs do."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)
