"""What a job's steps use of the build around them. They run alike on the driver and on a worker."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Literal, TypeVar

from farm.cache import Key
from farm.compiling.in_flight import InFlight
from farm.compiling.ledger import Ledger
from farm.compiling.memo import Memo
from farm.events import Listener
from farm.manifest import Job
from farm.reporting.report import Step
from farm_runtime.bundle.target import Target
from workers.messages.results import Result

if TYPE_CHECKING:
    from workers.host.isolation import Sandbox
    from workers.messages.requests import Request

T = TypeVar("T")

Errand = Literal["plan", "link"]
"""A step that needs no weights, so that a job which stays on the driver can still give it to a worker."""

LEAST_IN_FLIGHT = 4
PASS_OF_STEP = {
    "read": "read_model",
    "export": "export_model",
    "copy": "copy_weights",
    "write": "write_bundle",
    "link": "link",
    "search": "search_mix",
    "verify": "verify",
    "bench": "bench",
}
"""Planning times its own passes."""


class ShardWork(ABC):
    """Has workers do what a job wants done to its shards."""

    @abstractmethod
    async def compile(self, job: Job, key: Key, request: "Request") -> Result:
        """The code with this key, and its verdict if the request checks. `farm plan` gets only what is cached."""

    @abstractmethod
    async def run(self, job: Job, request: "Request") -> Result:
        """Looks nothing up, and keeps nothing."""

    async def errand(self, job: Job, target: Target, task: Errand, request: bytes) -> bytes | None:
        """None if the workers could not do it. The job then does, and meets whatever error there is."""
        return None


class BuildContext(ABC):
    threads: int | None = None
    """With which a bundle is run to verify it. None is one for each core."""

    def __init__(self, memo: Memo, listener: Listener, *, compiling: bool) -> None:
        self.memo, self.listener = memo, listener
        self.compiling = compiling
        """False for `farm plan`, which only looks in the cache."""
        self.ledger = Ledger()
        self.variants = InFlight(self.most_in_flight)
        self._told: set[tuple[str, ...]] = set()

    @property
    @abstractmethod
    def host(self) -> Target:
        """The driver's CPU."""

    @property
    @abstractmethod
    def shards(self) -> ShardWork: ...

    @abstractmethod
    async def can_run(self, target: Target) -> bool:
        """Whether some node can run the target's code."""

    @abstractmethod
    async def step(self, step: Step, work: Callable[[], T]) -> T:
        """Does, on a thread, what takes a job's time."""

    @contextlib.asynccontextmanager
    async def sandbox(self, job: Job, stop: threading.Event, *, alone: bool) -> AsyncIterator["Sandbox"]:
        """For an export, which runs on the job's own machine, with a task's limits."""
        from workers.host.isolation import Sandbox
        from workers.host.memory import default_cap
        from workers.messages.requests import Limits

        sandbox, options = Sandbox(Limits(), stop=stop), job.options
        async with self._slot_to_export(job, sandbox, alone=alone) as share:
            sandbox.limits = Limits(
                options.shard_time_limit, options.shard_memory_limit or default_cap(share)
            )
            yield sandbox

    @abstractmethod
    def _slot_to_export(
        self, job: Job, sandbox: "Sandbox", *, alone: bool
    ) -> contextlib.AbstractAsyncContextManager[float]:
        """Gives its share of the machine's memory, and records its use."""

    def farms_out(self, errand: Errand) -> bool:
        """Whether the next one goes to a worker."""
        return False

    def most_in_flight(self) -> int:
        return LEAST_IN_FLIGHT

    def is_news(self, *subject: str) -> bool:
        """True only the first time."""
        is_first = subject not in self._told
        self._told.add(subject)
        return is_first
