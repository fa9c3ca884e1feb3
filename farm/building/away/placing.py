"""Decides where each job is made: on the driver, or on a worker that may see its weights and can run its code."""

import socket
import time
from dataclasses import replace

from farm.building.away.read_ahead import ReadAhead
from farm.building.job.desk import DriverDesk
from farm.building.job.making import Making
from farm.building.job.order import JobOrder, Made
from farm.compiling.driver_context import DriverContext
from farm.dispatch.dispatcher import MAX_ATTEMPTS
from farm.dispatch.work import NodesGoneError
from farm.events import Notice
from farm.manifest import Job
from farm.reporting.report import CoreUsage, DriverUsage
from farm.scheduling import Node
from farm.stores.address import is_url
from farm_runtime.engines.cores import usable_cores
from farm_runtime.errors import FarmError

_Place = frozenset[str] | None
"""The nodes to choose from, of which none means any. None is the driver."""

_ANY_WORKER: _Place = frozenset()
_JOBS_TO_JUDGE_BY = 4
_SECONDS_OF_IMPORTS = 1.0
_SECONDS_TO_START_RAY = 2.0
_SECONDS_TO_START_JOBS = 1.5


class Placing:
    def __init__(self, context: DriverContext, jobs: int) -> None:
        self._context, self._dispatcher = context, context.dispatcher
        self._jobs, self._start = jobs, (time.monotonic(), time.process_time())
        self._is_worth_workers, self._ahead = False, ReadAhead(context.shelf)
        self._begun = self._on_driver = self._kept_private = 0

    def driver_usage(self, workers: CoreUsage) -> DriverUsage:
        """Once the build is over."""
        cpu = time.process_time() - self._start[1]
        is_more = cpu > _SECONDS_OF_IMPORTS + workers.cpu_seconds / max(workers.slots, 1)
        return DriverUsage(
            cpu_seconds=cpu,
            private_jobs=self._kept_private,
            relayed_bytes=self._context.ledger.relayed_bytes,
            was_limit=is_more and self._begun > 1 and not self._dispatcher.is_private,
        )

    async def __call__(self, desk: DriverDesk, order: JobOrder, made: Made) -> None:
        job, context = order.job, self._context
        self._begun += 1
        if self._dispatcher.is_private:
            is_sent = not order.is_timed and self._is_faster_on_workers(job)
            return await self._follow([_ANY_WORKER if is_sent else None], desk, order, made)
        if not job.options.share_weights:
            self._kept_private += 1
            return await self._follow([None], desk, order, made)
        if await self._is_done_before_ray(desk, order, made):
            return None
        self._dispatcher.foresee(self._jobs - context.ledger.ended_jobs)
        try:
            return await self._follow(await self._route(order), desk, order, made)
        finally:
            self._dispatcher.foresee(self._jobs - context.ledger.ended_jobs - 1)

    async def _is_done_before_ray(self, desk: DriverDesk, order: JobOrder, made: Made) -> bool:
        """Tries a lone job on the driver. With nothing to compile, it is done before Ray has answered."""
        is_download = any(is_url(name) for name in (order.job.model, order.job.expect.reference) if name)
        return (
            self._jobs == 1
            and not (order.is_timed or is_download)
            and await self._can_measure_here(order)
            and not self._dispatcher.is_started
            and await self._context.ends_from_cache(self._follow([None], desk, order, made))
        )

    def _is_faster_on_workers(self, job: Job) -> bool:
        """On the driver's own machine, by what its first jobs have cost it. Workers only spread that over the cores."""
        dispatcher = self._dispatcher
        if job.options.share_weights and self._jobs > 1 and dispatcher.is_started:
            return True
        if self._on_driver >= _JOBS_TO_JUDGE_BY and not self._is_worth_workers:
            wall, cpu = (
                time.monotonic() - self._start[0],
                time.process_time() - self._start[1] - _SECONDS_OF_IMPORTS,
            )
            saved = (min(wall, cpu) - cpu / (dispatcher.slots or usable_cores())) / self._on_driver
            cost = _SECONDS_TO_START_JOBS + _SECONDS_TO_START_RAY * (not dispatcher.is_started)
            left = self._jobs - max(self._begun - 1, self._context.ledger.ended_jobs)
            self._is_worth_workers = saved * left > cost
        return self._is_worth_workers

    async def _can_measure_here(self, order: JobOrder) -> bool:
        targets = order.job.targets if order.wanted else ()
        return all([await self._context.abilities.runs_here(target) for target in targets])

    async def _route(self, order: JobOrder) -> list[_Place]:
        """The fewest places, as far as a greedy choice finds, that between them can run the job's targets."""
        if not await self._dispatcher.nodes(waits_for_one=True):
            return [None]  # The job fails for lack of Ray only if it has something to compile.
        abilities, places, needs_driver = self._context.abilities, list[frozenset[str]](), False
        for target in order.job.targets if order.wanted or order.is_timed else ():
            able = await abilities.nodes_for(target)
            if order.is_timed and (apart := _apart_from_driver(able)) != able:
                # On its own machine the driver times, because it waits until all else is over.
                able = apart if apart or await abilities.runs_here(target) else able
            nodes = frozenset(node.id for node in able)
            if not nodes:
                needs_driver |= await abilities.runs_here(target)
            elif (shared := next((n for n, place in enumerate(places) if place & nodes), None)) is None:
                places.append(nodes)
            else:
                places[shared] &= nodes
        return [*places, *[None] * needs_driver] or [_ANY_WORKER]

    async def _follow(self, route: list[_Place], desk: DriverDesk, order: JobOrder, made: Made) -> None:
        """At each place the same bundle is made, and what can be measured there is added to the findings."""
        losses, wants_all = 0, False
        while route:
            order = replace(order, is_last=len(route) == 1)
            if route[0] is None:
                self._on_driver += 1
                vars(made).update(vars(Made()))
                return await Making(self._context, desk, order, made).run()
            from farm.building.away.escort import Escort, JobLostError

            escort = Escort(self._context, self._ahead, desk, order)
            try:
                outcome = await escort.run(route[0], wants_all=wants_all)
            except (JobLostError, NodesGoneError) as lost:
                losses += 1
                route = await self._after_loss(order, escort.node, lost, losses)
                continue
            except (FarmError, OSError, TypeError, UnicodeError):  # No Ray, or a file that cannot be sent.
                route = [None]
                continue
            if outcome.lacked_memory and not wants_all:
                wants_all = True
            elif outcome.lacked_memory or (outcome.trouble and outcome.trouble.kind is None):
                self._taken_back(
                    escort.node, outcome.trouble.message if outcome.trouble else "too little memory"
                )
                route = [None]
            else:
                vars(made).update(vars(outcome.made))
                if outcome.trouble:
                    raise outcome.trouble.error()
                order, route = replace(order, findings=made.findings), route[1:]
        return None

    async def _after_loss(
        self, order: JobOrder, node: Node | None, lost: Exception, losses: int
    ) -> list[_Place]:
        job, reason, has_begun = order.job, lost.args[0], any(lost.args[1:])
        # A job that never began may only have met a dying node, so it tries one more.
        is_last_try = losses > 1 or len(self._dispatcher.present) == 1
        if node and node.id in self._dispatcher.present and not has_begun and is_last_try:
            self._taken_back(node, reason)
            return [None]
        if losses >= MAX_ATTEMPTS:
            raise FarmError(f"it lost its worker {losses} times; the last time: {reason}")
        if node and has_begun:
            notice = f"{job.name} lost its worker on {node.host}, and starts again: {reason}"
            self._context.listener(Notice(notice, is_warning=True))
        route = [_ANY_WORKER] if self._dispatcher.is_private else await self._route(order)
        # Ray takes a while to see that a machine is dead.
        others = frozenset(self._dispatcher.present) - {node and node.id}
        return [place if place is None else (place or others) & others or place for place in route]

    def _taken_back(self, node: Node | None, reason: str) -> None:
        if node and self._context.is_news("taken back", node.host, reason):
            notice = f"worker {node.host} could not do a job, so the driver does it: {reason}"
            self._context.listener(Notice(notice, is_warning=True))


def _apart_from_driver(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.host != socket.gethostname()]
