"""The cache's entry for a variant: its plan, and what became of each shard. With it, no graph pass runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farm.cache import Key
from farm.model.reliance import Reliance
from farm_runtime.bundle.sizes import symbols_of
from farm_runtime.records import Record
from workers.messages.results import Code, Verdict
from workers.planning.plan import VariantPlan

if TYPE_CHECKING:
    from passes.shapes import Facts
    from workers.planning.protocol.messages import WantedShards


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


class StoredBuild(Record):
    """What a worker needs to check dynamic code at further sizes."""

    code_key: StoredKey
    subject: bytes
    """A packed `Subject`, which a build with nothing to check need not open."""


class ShardHistory(Record):
    """How a shard's code was chosen and checked."""

    code_key: StoredKey
    verdict_keys: tuple[StoredKey, ...]
    recipe: str
    flags: tuple[str, ...]
    handles_empty: bool
    uses_kernels: bool
    is_second_best: bool
    verdict: Verdict | None
    is_verdict_of_host: bool
    estimated_seconds: float
    failed: tuple[tuple[str, str, str], ...]
    """Each recipe that did not work, with the kind of its failure and the message."""
    rivals: tuple[tuple[str, tuple[str, ...], float | None], ...]
    """Each candidate of the tuning, with its flags and its latency."""
    builds: tuple[StoredBuild, ...] = ()
    """For a dynamic shard: its own, and then that of the CPU which stood in for the target, if one did."""


class FirstCut(Record):
    """How a graph was cut, before the compiler had its say."""

    shards: int
    """The distinct ones."""
    outside: int
    """How many nodes fall back."""
    has_unforeseen_sizes: bool
    """Some shard's results have a size that its inputs' do not give."""
    has_dynamic_images: bool
    """Some shard with convolutions takes an image whose height or width is dynamic."""

    @classmethod
    def of(cls, wanted: "WantedShards") -> "FirstCut":
        shards = [each.shard for each in wanted.shards]
        convolved = (
            facts for each in wanted.shards if "Conv" in each.ops for facts in each.shard.inputs if facts
        )
        images = any(
            not dim.isdigit() for facts in convolved if len(facts.shape) > 3 for dim in facts.shape[2:]
        )
        unforeseen = any(not symbols_in(each.outputs) <= symbols_in(each.inputs) for each in shards)
        return cls(
            shards=len(shards),
            outside=wanted.outside,
            has_unforeseen_sizes=unforeseen,
            has_dynamic_images=images,
        )


def symbols_in(tensors: Sequence["Facts | None"]) -> set[str]:
    stated = {text for facts in tensors if facts for text in (*facts.shape, *(facts.value or ()))}
    return {name for text in stated if not text.isdigit() for name in symbols_of(text)}


class StoredPlan(Record):
    plan: VariantPlan
    histories: dict[str, ShardHistory]
    """By the digest of each compiled shard."""
    first_cut: FirstCut | None = None
    """None if it gave no shard."""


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
