"""The build, as a job on a worker sees it. The job holds a slot while it works, and none while it waits for others."""

import asyncio
import contextlib
import itertools
import resource
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import Any, TypeVar

from farm.building.away.caller import LATER, Caller
from farm.building.away.commission import Commission, Slot
from farm.cache import Key
from farm.compiling.context import PASS_OF_STEP, BuildContext, ShardWork
from farm.compiling.ledger import shard_id
from farm.compiling.memo import Memo
from farm.compiling.shelf import Outwait, Shelf
from farm.events import Event, Notice
from farm.manifest import Job
from farm.reporting.report import CoreRecord, Step
from farm_runtime.bundle.target import Target
from farm_runtime.engines.cores import default_threads
from workers.host.isolation import Sandbox
from workers.host.memory import default_cap
from workers.messages.requests import Request
from workers.messages.results import Result

T = TypeVar("T")

_SECONDS_TO_GO_ON = 0.001
"""In which the answers that have come lead to the next step, if they do."""
_SECONDS_TO_RELEASE = 0.5
"""Another job may be waiting for the claim, but mostly none is."""


class WorkerContext(BuildContext, ShardWork, Shelf):
    def __init__(self, caller: Caller, commission: Commission) -> None:
        super().__init__(Memo(self, keeps=True), self._tell_event, compiling=True)
        self._caller, self._commission = caller, commission
        self._slot: Slot | None = commission.slot
        self._is_alone, self.threads = commission.wants_all, None if commission.wants_all else 1
        self.memory_cap = default_cap(commission.slot.share)
        self._thread, self._turn = ThreadPoolExecutor(1), asyncio.Lock()
        self._steps = self._waits = 0
        self._open: tuple[Step, float] | None = ("read", time.time())
        """The step that has no core record yet, and its start."""
        self._recorded_cpu = 0.0
        self._read: dict[str, bytes | None] = {}
        self._claims = itertools.count()
        caller.on_slot = self._take

    @property
    def host(self) -> Target:
        return self._commission.host

    @property
    def shards(self) -> ShardWork:
        return self

    async def can_run(self, target: Target) -> bool:
        return target.flags == self.host.flags or bool(await self._caller.ask("can_run", target.pack()))

    async def step(self, step: Step, work: Callable[[], T]) -> T:
        self._steps += 1
        try:
            async with self._turn:
                await self._begin(step, alone=step in ("search", "bench"))
                timed = (
                    self.ledger.passes.timed(PASS_OF_STEP[step])
                    if step != "plan"
                    else contextlib.nullcontext()
                )
                with timed:
                    return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._steps -= 1
            self._rest_soon()

    @contextlib.asynccontextmanager
    async def _slot_to_export(self, job: Job, sandbox: Sandbox, *, alone: bool) -> AsyncIterator[float]:
        async with self._turn:
            share = (await self._begin("export", alone=alone)).share
        yield share

    async def compile(self, job: Job, key: Key, request: Request) -> Result:
        packed, was_compiled = await self._wait("compile", _plain(key), request.pack())
        if was_compiled:
            self.ledger.compiled.add(shard_id(key.ingredients))
        return Result.unpack(packed)

    async def run(self, job: Job, request: Request) -> Result:
        return Result.unpack(await self._wait("run", request.pack()))

    async def read(self, key: Key) -> bytes | None:
        if key.digest not in self._read:
            self._read |= await self._caller.ask("read", _plain(key))
        return self._read.get(key.digest)

    def write(self, key: Key, packed: bytes) -> Awaitable[None]:
        self._read[key.digest] = packed
        self._caller.tell("write", _plain(key), packed, within=LATER)
        return asyncio.sleep(0)

    @contextlib.contextmanager
    def claim(self, key: Key) -> Iterator[Outwait]:
        async def outwait() -> bool:
            if not is_ours.done():
                self._caller.flush()
            if await is_ours:
                return False
            await self._wait("outwait", number)
            self._read = {digest: packed for digest, packed in self._read.items() if packed}
            return True

        if not self._read.get(key.digest):
            self._read.pop(key.digest, None)  # It may have been made since.
        number = next(self._claims)
        is_ours = self._caller.ask("claim", number, _plain(key), within=LATER)
        try:
            yield outwait
        finally:
            self._caller.tell("release", number, within=_SECONDS_TO_RELEASE if is_ours.done() else LATER)

    def close_record(self) -> None:
        """Steps of one kind that follow each other share a record. What the job did between steps counts too."""
        if self._open is None or self._slot is None:
            return
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        cpu = sum(usage.ru_utime + usage.ru_stime for usage in usages)
        record = CoreRecord(
            job=self._commission.order.job.name,
            shard="",
            target=", ".join(target.name for target in self._commission.order.job.targets),
            recipe="",
            task=self._open[0],
            host=socket.gethostname(),
            slot=self._slot.name,
            threads=self.threads or default_threads(),
            start=self._open[1],
            end=time.time(),
            cpu_seconds=cpu - self._recorded_cpu,
            peak_memory_bytes=1024 * max(usage.ru_maxrss for usage in usages),
            pass_times=self.ledger.passes.seconds,
        )
        self._caller.tell("record", record.pack(), within=LATER)
        self._open, self._recorded_cpu, self.ledger.passes.seconds = None, cpu, {}

    async def _begin(self, step: Step, *, alone: bool) -> Slot:
        if self._open and self._open[0] != step:
            self.close_record()
        if alone and not self._is_alone:
            self._slot, self._is_alone, self.threads = None, True, None
        if self._slot is None:
            self._take(await self._caller.ask("borrow", step, self._is_alone))
        self._open = self._open or (step, time.time())
        assert self._slot is not None
        return self._slot

    def _take(self, packed: bytes) -> None:
        self._slot = Slot.unpack(packed)
        self.memory_cap = default_cap(self._slot.share)
        self._rest_soon()

    async def _wait(self, verb: str, *arguments: object) -> Any:
        """For a call that other jobs or workers must answer."""
        self._waits += 1
        self._rest_soon()
        try:
            return await self._caller.ask(verb, *arguments)
        finally:
            self._waits -= 1

    def _rest_soon(self) -> None:
        def rest() -> None:
            if self._slot and self._waits and not self._steps:
                self.close_record()
                self._slot = None
                self._caller.tell("give_back")

        asyncio.get_running_loop().call_later(_SECONDS_TO_GO_ON, rest)

    def _tell_event(self, event: Event) -> None:
        within = 0 if isinstance(event, Notice) else LATER
        self._caller.tell("event", type(event).__name__, astuple(event), within=within)


def _plain(key: Key) -> tuple[str, dict[str, str]]:
    return key.kind, dict(key.ingredients)
