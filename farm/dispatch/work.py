"""What the dispatcher is asked to run, and what it gives back."""

import asyncio
from dataclasses import dataclass

from farm.scheduling import Node
from farm_runtime.errors import FarmError
from workers.entry import TaskKind
from workers.messages.results import Result


class OutOfMemoryError(FarmError):
    """Ray ended the task's worker for lack of memory, each time that it ran."""


class NodesGoneError(FarmError):
    """All the nodes that the work may run on have left."""


@dataclass(frozen=True)
class Work:
    name: str
    """Equal work has one name, and runs once however many jobs ask for it."""
    label: str
    request: bytes = b""
    cost: float = 0
    seconds: float = 1e9
    """After this long, its worker counts as lost."""
    step_seconds: float = 0
    """A worker that stands still for longer than this is ended, on its own host."""
    alone: bool = False
    """Nothing else may run on its host meanwhile, and it has all the memory there."""
    kind: TaskKind = "shard"
    is_urgent: bool = False
    """Short, and other work waits for it. It goes ahead of all that is not urgent, on one thread."""
    nodes: frozenset[str] = frozenset()
    """The only ones that it may run on, by id. It goes ahead of the work there that could run anywhere."""
    lent_until: asyncio.Future[None] | None = None
    """There is no request: a job that runs on the node borrows the slot. It is done as soon as it has one."""


@dataclass
class Done:
    result: Result
    node: Node
    slot: str
    share: float
    """Of its node's memory."""
    _is_claimed: bool = False

    def claim(self) -> bool:
        """True for just one of the jobs that shared the work, so that it is counted once."""
        is_first, self._is_claimed = not self._is_claimed, True
        return is_first
