"""Where each node ended up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from passes.clustering.regions import Region
from passes.shards import Use
from workers.messages.results import Code, Failure
from workers.planning.protocol.messages import Outcome


@dataclass(frozen=True)
class Inside:
    """A cluster, or a part of one, with its code. Until the plan is merged, it may have a failure instead."""

    use: Use
    outcome: Outcome
    split_because: Failure | None = None


@dataclass(frozen=True)
class Outside:
    node: ir.Node
    reason: str
    is_refused: bool = True
    """False if it could be compiled, but is not worth it between its neighbours."""
    reproducer_name: str = ""
    reproducer: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Entered:
    """An If, Loop or Scan that is cut inside. In a list of parts, those of its regions follow it."""

    node: ir.Node
    regions: tuple[Region, ...]
    why: str


@dataclass(frozen=True)
class PlacedStep:
    """One step of a variant: a compiled `part`, or a run of nodes `outside` compilation."""

    use: Use
    part: Inside | None
    outside: tuple[Outside, ...]

    @property
    def code(self) -> Code | None:
        return self.part.outcome.code if self.part else None


def label(node: ir.Node) -> str:
    """Nodes need not have names, but their outputs do."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)
