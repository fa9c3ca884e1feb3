"""What a build tells its listener. The driver itself prints nothing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class BuildStarted:
    jobs: int


@dataclass(frozen=True)
class JobStarted:
    job: str
    variants: int


@dataclass(frozen=True)
class JobEnded:
    job: str
    error: str | None


@dataclass(frozen=True)
class ShardsFound:
    """A job needs this many more shards. Splitting a failed one adds to them."""

    job: str
    count: int


@dataclass(frozen=True)
class ShardEnded:
    job: str
    shard: str
    nodes: int
    outcome: str
    """compiled, cached, or the kind of its failure."""


@dataclass(frozen=True)
class TaskStarted:
    job: str
    slot: str
    label: str


@dataclass(frozen=True)
class TaskEnded:
    slot: str


@dataclass(frozen=True)
class Notice:
    message: str
    is_warning: bool = False


Event = BuildStarted | JobStarted | JobEnded | ShardsFound | ShardEnded | TaskStarted | TaskEnded | Notice
Listener = Callable[[Event], None]
