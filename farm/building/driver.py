"""Runs a batch of jobs and reports on it. One job's failure does not stop the others."""

import asyncio
import contextlib
import errno
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from farm.building.away.placing import Placing
from farm.building.guarded_listener import GuardedListener
from farm.building.job.auto import require_searchable
from farm.building.job.failures import first_of
from farm.building.job.garbage import collecting_seldom
from farm.building.job.job_build import JobBuild
from farm.cache import Cache
from farm.compiling.driver_context import DriverContext
from farm.compiling.spool import Spool
from farm.dispatch.connection import Connection
from farm.dispatch.dispatcher import Dispatcher
from farm.events import BuildStarted, JobEnded, JobStarted, Listener, Notice
from farm.manifest import Job
from farm.output.publishing import publish_report
from farm.output.store import open_output
from farm.reporting.credit import credited
from farm.reporting.report import JobReport, Report
from farm.stores.address import Address, no_temporary_room
from farm_runtime.errors import FarmError, UsageError
from workers.messages.results import SetupError
from workers.version import __version__

Action = Callable[[JobBuild, Placing], Awaitable[None]]
_Work = Callable[[JobBuild], Awaitable[None]]


class _Lull:
    """The end of a build, when each job is over or waits to be timed. Those that wait then take turns."""

    def __init__(self, jobs: int, dismiss_workers: Callable[[], Awaitable[None]]) -> None:
        self._at_work, self._dismiss_workers = jobs, dismiss_workers
        self._begun, self._turn = asyncio.Event(), asyncio.Lock()

    def job_has_stopped(self) -> None:
        self._at_work -= 1
        if not self._at_work:
            self._begun.set()

    @contextlib.asynccontextmanager
    async def turn(self, stop_work: Callable[[], None]) -> AsyncIterator[None]:
        stop_work()
        await self._begun.wait()
        async with self._turn:
            await self._dismiss_workers()  # Even an idle Ray wakes several times a second.
            yield


@dataclass(frozen=True)
class Driver:
    jobs: Sequence[Job]
    listener: Listener
    cache: str | Path | None = None
    cache_read_only: bool = False
    address: str | None = None
    slots: int | None = None
    verbose: bool = False
    ahead: Connection | None = None
    """To a private Ray that is already getting ready."""

    def build(self, folder: Path | Address, *, verify: bool, bench: bool = False) -> Report:
        require_searchable(self.jobs)
        with open_output(folder) as output:
            report = _wait_for(
                self._run(
                    lambda job, placing: job.build(output, placing, verify=verify, bench=bench), output.path
                )
            )
            publish_report(output, report)
        return report

    def plan(self) -> Report:
        return _wait_for(self._run(lambda job, _: job.plan(), None))

    async def _run(self, action: Action, folder: Path | Address | None) -> Report:
        start, loop, listener = time.time(), asyncio.get_running_loop(), GuardedListener(self.listener)

        def warn(message: str) -> None:
            loop.call_soon_threadsafe(listener, Notice(message, is_warning=True))

        cache = Cache(self.cache, read_only=self.cache_read_only or folder is None, warn=warn)
        dispatcher = Dispatcher(self.address, self.slots, listener, verbose=self.verbose, ahead=self.ahead)
        context = DriverContext(cache, dispatcher, listener, compiling=folder is not None)
        placing = Placing(context, len(self.jobs))
        async with contextlib.AsyncExitStack() as workers:
            workers.push_async_callback(context.close)
            lull = _Lull(len(self.jobs), workers.aclose)
            reports = await listener.during(
                self._run_jobs(context, lambda job: action(job, placing), folder, lull)
            )
        ledger, jobs = context.ledger, tuple(reports[job.name] for job in self.jobs)
        workers_usage = credited(ledger.core_usage(dispatcher.slots_by_host), jobs)
        return Report(
            version=__version__,
            start=start,
            end=time.time(),
            compiles=len(ledger.compiled),
            cache_hits=ledger.cache_hits,
            links=ledger.links,
            pass_times=ledger.passes.seconds,
            compiler_times=ledger.compiler_passes.seconds,
            core_usage=workers_usage,
            driver=placing.driver_usage(workers_usage),
            jobs=jobs,
        )

    async def _run_jobs(
        self, context: DriverContext, action: _Work, folder: Path | Address | None, lull: _Lull
    ) -> dict[str, JobReport]:
        finished = Spool(JobReport)
        bad_setups: set[str] = set()

        async def run(job: Job) -> None:
            with contextlib.ExitStack() as at_work:
                context.dispatcher.open_job(job.name)
                at_work.callback(lull.job_has_stopped)
                at_work.callback(context.jobs.leave)
                at_work.callback(context.dispatcher.close_job, job.name)
                build = JobBuild(context, job, lambda: lull.turn(at_work.close))
                finished.add(await self._run_job(build, action, folder, bad_setups))

        context.listener(BuildStarted(len(self.jobs)))
        try:
            # With an empty cache something is sure to be compiled, so Ray can start while the driver plans.
            if context.compiling and await asyncio.to_thread(context.cache.is_empty):
                context.dispatcher.start()
            async with asyncio.TaskGroup() as group:
                for job in self.jobs:
                    await context.jobs.enter()
                    group.create_task(run(job))
        except* UsageError as errors:
            raise first_of(errors) from None
        return {report.name: report for report in finished.drain()}

    async def _run_job(
        self, build: JobBuild, action: _Work, folder: Path | Address | None, bad_setups: set[str]
    ) -> JobReport:
        """Bad usage fails only its job, unless that is the only job, or every job's set-up is bad."""
        context, job, start, failure = build.context, build.job, time.time(), None
        context.listener(JobStarted(job.name, len(job.targets) * len(job.bindings)))
        try:
            await action(build)
        except Exception as raised:
            error = first_of(raised)
            if isinstance(error, SetupError):
                bad_setups.add(job.name)
            if isinstance(error, UsageError) and len(self.jobs) in (1, len(bad_setups)):
                raise error from None
            failure = self._describe(error, folder)
        context.listener(JobEnded(job.name, failure))
        context.ledger.ended_jobs += 1
        return JobReport(
            name=job.name,
            status="failed" if failure else "ok",
            model=job.model,
            error=failure,
            bundle=None if failure or folder is None else job.name,
            unchanged=build.made.is_unchanged,
            narrowed_mode=build.narrowed_mode,
            start=start,
            end=time.time(),
            variants=build.variants,
            driver_tasks=build.made.driver_tasks,
            export=build.made.export,
        )

    def _describe(self, error: BaseException, folder: Path | Address | None) -> str:
        if isinstance(error, FarmError):
            return str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and folder:
            if isinstance(folder, Address):
                return no_temporary_room()
            return f"cannot write to {error.filename or folder}: {error.strerror}"
        if isinstance(error, OSError):
            return f"{error.strerror}: {error.filename}" if error.filename else str(error.strerror or error)
        if self.verbose:
            return "".join(traceback.format_exception(error))
        return f"internal error ({type(error).__name__}: {error}); --verbose shows where"


@collecting_seldom()
def _wait_for(running: Awaitable[Report]) -> Report:
    reports = []

    async def awaited() -> None:
        """Python 3.11's `asyncio.run` would format the `repr` of a whole report that it returned."""
        reports.append(await running)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook's own loop holds this thread.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, awaited()).result()
        return reports[0]
    asyncio.run(awaited())
    return reports[0]
