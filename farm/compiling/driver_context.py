"""What all the jobs of one build share on the driver."""

import asyncio
import contextlib
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from farm.cache import Cache
from farm.compiling import keys
from farm.compiling.context import LEAST_IN_FLIGHT, PASS_OF_STEP, BuildContext, Errand, ShardWork
from farm.compiling.in_flight import InFlight
from farm.compiling.memo import Memo
from farm.compiling.planner_thread import PlannerThread
from farm.compiling.shelf import CacheShelf
from farm.dispatch.abilities import Abilities
from farm.dispatch.dispatcher import Dispatcher
from farm.dispatch.work import Work
from farm.events import Listener
from farm.manifest import Job
from farm.reporting.report import CoreRecord, Step
from farm.targets import resolve_target
from farm_runtime.bundle.target import Target

if TYPE_CHECKING:
    from workers.host.isolation import Sandbox

T = TypeVar("T")

_KEPT_ERRANDS = 4
_WRITES_AT_ONCE = 4


class _NotCachedError(Exception):
    """A job was left on the driver only for the case that its plans are cached."""


class DriverContext(BuildContext):
    def __init__(self, cache: Cache, dispatcher: Dispatcher, listener: Listener, *, compiling: bool) -> None:
        self.cache, self.shelf, self.dispatcher = cache, CacheShelf(cache), dispatcher
        super().__init__(Memo(self.shelf, keeps=compiling), listener, compiling=compiling)
        self.abilities = Abilities(dispatcher)
        self.jobs = InFlight(lambda: max(LEAST_IN_FLIGHT, min(dispatcher.jobs_wanted, self.most_in_flight())))
        dispatcher.on_hunger += [self.jobs.look_again, self.variants.look_again]
        self._may_plan = True
        # Graph passes hold the GIL, so a second thread would only make the first job late.
        self._planner = PlannerThread()
        # In the loop's own pool, a few long copies would hold up every look-up in the cache.
        self._writers = ThreadPoolExecutor(_WRITES_AT_ONCE, "writer")
        self._errands: Counter[str] = Counter()
        self._exporting = asyncio.Lock()
        self._digests: dict[str, str] = {}

    @cached_property
    def host(self) -> Target:
        return resolve_target("host")

    @cached_property
    def shards(self) -> ShardWork:
        from farm.compiling.runner import Runner

        return Runner(self.memo, self.dispatcher, self.abilities, self.ledger, self.listener, self.compiling)

    def digest_of(self, job: Job) -> str:
        if job.name not in self._digests:
            self._digests[job.name] = keys.job_digest(job, self.host)
        return self._digests[job.name]

    async def ends_from_cache(self, making: Awaitable[None]) -> bool:
        """For a build's only job. It is given up at its first need to plan or to export."""
        self._may_plan, has_ended = False, True
        try:
            await making
        except* _NotCachedError:
            has_ended = False
        finally:
            self._may_plan = True
        return has_ended

    async def can_run(self, target: Target) -> bool:
        """`farm plan` joins no Ray, so it answers for this machine."""
        return await (self.abilities.runs_somewhere if self.compiling else self.abilities.runs_here)(target)

    async def step(self, step: Step, work: Callable[[], T]) -> T:
        if step != "plan":
            with self.ledger.passes.timed(PASS_OF_STEP[step]):
                pool = self._writers if step in ("copy", "write") else None
                return await asyncio.get_running_loop().run_in_executor(pool, work)
        if not self._may_plan:
            raise _NotCachedError
        if self.compiling:  # A graph is opened only when its plan is not cached, so shards may follow.
            self.dispatcher.prepare()
        return await self._planner.run(work)

    @contextlib.asynccontextmanager
    async def _slot_to_export(self, job: Job, sandbox: "Sandbox", *, alone: bool) -> AsyncIterator[float]:
        """A private Ray's slots are this machine's. Without those, exports take turns."""
        from workers.tasks.core_usage import Meter

        if not self._may_plan:
            raise _NotCachedError
        if not (self.compiling and self.dispatcher.is_private):
            async with self._exporting:
                yield 1
            return
        loan = asyncio.get_running_loop().create_future()
        work = Work(uuid.uuid4().hex, f"export {job.name}", alone=alone, is_urgent=True, lent_until=loan)
        try:
            done, meter = await self.dispatcher.run(job.name, work), Meter(sandbox, 1)
            yield done.share
        finally:
            loan.cancel()
        if sandbox.cpu_seconds:
            # The meter would add what the driver has done meanwhile.
            usage = dict(meter.usage().model_copy(update={"cpu_seconds": sandbox.cpu_seconds}))
            record = CoreRecord(
                job=job.name,
                shard="",
                target="",
                recipe="",
                task="export",
                slot=done.slot,
                pass_times={},
                **usage,
            )
            self.ledger.add(record, {}, job.options.record_core)

    def farms_out(self, errand: Errand) -> bool:
        """A small build is quicker without, and none starts Ray."""
        self._errands[errand] += 1
        return self._errands[errand] > _KEPT_ERRANDS and self.compiling and self.dispatcher.is_up

    def most_in_flight(self) -> int:
        return max(LEAST_IN_FLIGHT, 2 * self.dispatcher.slots)

    async def close(self) -> None:
        self._planner.close()
        self._writers.shutdown(wait=False)
        await self.dispatcher.close()
