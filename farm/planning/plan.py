"""All that a bundle and a report need of one variant. It is cached, so a fine-tune skips the graph passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.cache import Key
from farm.reporting.report import ClusterMap, VariantReport
from farm_runtime.bundle.program import Program
from farm_runtime.records import Record
from workers.messages.results import Piece


class Constant(Record):
    """A parameter's tensor: one of the skeleton's weights, or else `data`."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    weight: int | None = None
    data: bytes = b""


class StoredKey(Record):
    kind: str
    ingredients: dict[str, str]

    @classmethod
    def of(cls, key: Key) -> "StoredKey":
        return cls(kind=key.kind, ingredients=dict(key.ingredients))

    def key(self) -> Key:
        return Key(self.kind, self.ingredients)


class VariantPlan(Record):
    program: Program
    constants: tuple[Constant, ...]
    """The program's parameters are indices into these."""
    shards: dict[str, bytes]
    codes: dict[str, StoredKey]
    """By the prefix of the piece."""
    verdicts: tuple[StoredKey, ...]
    report: VariantReport
    clusters: ClusterMap
    reproducers: dict[str, bytes]
    """By path, under the job's folder of reproducers."""


@dataclass(frozen=True)
class PlanWithCode:
    plan: VariantPlan
    pieces: dict[str, Piece]
    is_repeatable: bool = True
    """Whether any later build would plan the same, so that the plan may be cached."""
    dumps: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    """File names and texts, for the driver and for each shard."""
