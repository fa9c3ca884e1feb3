"""The cache's entry for a variant: its plan, and what became of each shard. With it, no graph pass runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.cache import Key
from farm.model.reliance import Reliance
from farm_runtime.records import Record
from workers.messages.results import Code, Verdict
from workers.planning.plan import VariantPlan


class PlanDeclined(Exception):  # noqa: N818
    """Whoever asked for a plan did not accept its cut. Nothing of it was compiled."""


class StoredKey(Record):
    kind: str
    ingredients: dict[str, str]

    @classmethod
    def of(cls, key: Key) -> "StoredKey":
        return cls(kind=key.kind, ingredients=dict(key.ingredients))

    def key(self) -> Key:
        return Key(self.kind, self.ingredients)


class ShardHistory(Record):
    """How a shard's code was chosen and checked."""

    code_key: StoredKey
    verdict_keys: tuple[StoredKey, ...]
    recipe: str
    flags: tuple[str, ...]
    assumes_no_broadcast: bool
    handles_empty: bool
    verdict: Verdict | None
    is_verdict_of_host: bool
    estimated_seconds: float
    failed: tuple[tuple[str, str, str], ...]
    """Each recipe that did not work, with the kind of its failure and the message."""
    rivals: tuple[tuple[str, tuple[str, ...], float | None], ...]
    """Each candidate of the tuning, with its flags and its latency."""


class StoredPlan(Record):
    plan: VariantPlan
    histories: dict[str, ShardHistory]
    """By the digest of each compiled shard."""


@dataclass(frozen=True)
class MadePlan:
    stored: StoredPlan
    codes: Mapping[str, Code]
    """By the shard's digest. In `farm plan`, those that are yet to be compiled are missing."""
    is_repeatable: bool = True
    """Whether any later build would plan the same, so that the plan may be cached."""
    dumps: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    """File names and texts, for the driver and for each shard."""
    reliance: Reliance = field(default_factory=Reliance)
