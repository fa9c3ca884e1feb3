"""Makes a job's bundle: reads the model, plans, links, writes and measures. It runs on the driver or on a worker."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from farm.building.job import auto
from farm.building.job.desk import Desk
from farm.building.job.diagnostics import dumps_in, reproducers_in
from farm.building.job.exported import exported
from farm.building.job.gates import require_fit
from farm.building.job.order import Findings, JobOrder, Made
from farm.building.job.verification import judged_variants, require_agreement, require_passing
from farm.building.job.writer import link_variants, write_bundle
from farm.building.variants.job_variants import PlannedVariant, plan_variants, warnings_of
from farm.checkpoints.graph import ExportedSource
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.memo import noting_use
from farm.events import Notice
from farm.manifest import Job
from farm.model.skeleton import Skeleton, read_skeleton
from farm.model.source import Source
from farm.output.weights import WeightArchive
from farm.reporting.report import DriverTask
from farm.verifying.figures import Wanted
from farm_runtime.bundle.format import WEIGHTS, read_index

T = TypeVar("T")


async def plan_job(
    context: BuildContext, order: JobOrder, skeleton: Skeleton, made: Made
) -> list[PlannedVariant]:
    plan = auto.plan_choices if order.job.options.precision == "auto" else plan_variants
    return _noted(await plan(context, order.job, skeleton), context, order, made)


def _noted(
    planned: list[PlannedVariant], context: BuildContext, order: JobOrder, made: Made
) -> list[PlannedVariant]:
    made.variants = tuple(each.report for each in planned)
    made.clusters = tuple(each.clusters for each in planned if order.has_earlier)
    made.warnings = tuple(warnings_of(order.job, planned, is_built=context.compiling))
    made.reproducers, made.dumps = reproducers_in(planned), dumps_in(planned)
    return planned


def _skeleton_of(source: Source) -> Skeleton:
    if isinstance(source, ExportedSource):
        return replace(read_skeleton(source), provenance=source.provenance)
    return read_skeleton(source, for_build=True)


class Making:
    def __init__(self, context: BuildContext, desk: Desk, order: JobOrder, made: Made) -> None:
        self._context, self._desk, self._order, self._made = context, desk, order, made
        self._job, self._held = order.job, contextlib.ExitStack()
        self._reference: Source | None = None

    async def run(self) -> None:
        """Leaves the bundle on the desk's stage, unless it is unchanged. Raises FarmError if the job fails."""
        with self._held:
            await self._make()

    async def _make(self) -> None:
        order, made, desk = self._order, self._made, self._desk
        self._job = await asyncio.to_thread(self._with_files)
        self._source = desk.source
        if self._source.is_checkpoint:
            self._source, made.export = await exported(self._context, self._job, desk.source, self._held)
        skeleton = await self._context.step("read", self._read)
        made.model = skeleton.provenance
        staging = _Staging(
            self._context, desk, skeleton, ahead=self._job.options.precision in ("exact", "bf16")
        )
        try:
            with noting_use() as made.entries:
                bundle = await self._write(skeleton, staging)
            if bundle and (order.wanted or order.is_timed):
                await self._measure(bundle, skeleton)
            if order.is_last:
                require_passing(self._job, judged_variants(self._job, made))
            if order.is_last and not made.is_unchanged and not desk.is_drivers:
                await self._context.step("write", desk.deliver)
        finally:
            await staging.stop()

    def _with_files(self) -> Job:
        return replace(self._job, model=self._desk.source.lasting_name, inputs=self._desk.samples)

    def _read(self) -> Skeleton:
        skeleton = _skeleton_of(self._source)
        if self._job.inputs:
            from farm.verifying.declared import require_fitting_samples

            require_fitting_samples(self._job, skeleton)
        return skeleton

    async def _write(self, skeleton: Skeleton, staging: "_Staging") -> Path | None:
        """Returns the bundle's folder, unless the one in place is the same and there is nothing to measure."""
        context, job, order, made = self._context, self._job, self._order, self._made
        stamps = tuple(skeleton.provenance.files.values())
        receipt = order.receipt if order.receipt and order.receipt.sources == stamps else None
        if receipt is None and self._desk.is_drivers:  # A worker gives up its slot while the shards compile.
            staging.weights()
        planned = await plan_job(context, replace(order, job=job), skeleton, made)
        require_fit(made.variants, job.options)
        if job.options.precision == "auto":
            planned = _noted(await self._mix(planned, skeleton), context, replace(order, job=job), made)
        contents = await link_variants(context, job, planned)
        if isinstance(self._source, ExportedSource):
            made.warnings += tuple(f"{job.name}: {each}" for each in self._source.graph.warnings)
            contents = contents.with_graph(self._source.graph.pack())
        made.contents = contents.digest(job, skeleton.source.readers)
        if receipt and receipt.contents == made.contents:
            made.is_unchanged = True
            earlier = self._desk.earlier_bundle(receipt)
            if earlier or not (order.wanted or order.is_timed):
                return earlier
        archive, folder = await staging.weights(), await staging.folder
        await context.step("write", lambda: write_bundle(folder, job, contents, archive, skeleton.header))
        return folder

    async def _mix(self, planned: Sequence[PlannedVariant], skeleton: Skeleton) -> list[PlannedVariant]:
        def search() -> None:
            model = self._reference or self._source
            mixes = made.findings.mixes | auto.search(job, model, skeleton, planned, candidates, missing)
            made.findings = made.findings.model_copy(update={"mixes": mixes})

        context, job, made = self._context, self._job, self._made
        candidates = await link_variants(context, job, auto.at_each_precision(planned))
        self._recall(await context.step("read", lambda: auto.identity_of(job, skeleton, candidates)))
        if missing := list(filter(made.findings.lacks_mix, range(len(planned)))):
            context.listener(Notice(f"{job.name}: searching for the fastest mix of precisions"))
            await self._find_reference()
            await self._running("search", search)
        return [auto.mixed(each, made.findings.mixes[number]) for number, each in enumerate(planned)]

    async def _find_reference(self) -> None:
        if self._job.expect.reference and not self._reference:
            self._reference = found = await self._context.step("read", lambda: self._desk.reference)
            if found and found.is_checkpoint:
                job = replace(
                    self._job, options=self._job.options.model_copy(update={"decoder_weights": "float32"})
                )
                self._reference, _ = await exported(self._context, job, found, self._held)

    def _recall(self, identity: str) -> None:
        known = self._order.findings
        self._made.findings = known if known.bundle == identity else Findings(bundle=identity)

    async def _measure(self, bundle: Path, skeleton: Skeleton) -> None:
        order, made = self._order, self._made
        if (
            not made.findings.mixes
        ):  # Another node's search changes the bundle, but no variant that has figures.
            self._recall(
                keys.digest(f"{made.contents} {skeleton.digest} {read_index(bundle).weights_checksum}")
            )
        numbers = range(len(made.variants))
        if (wanted := order.wanted) and (missing := list(filter(made.findings.lacks_errors, numbers))):
            await self._find_reference()
            await self._running("verify", lambda: self._verify(bundle, wanted, missing))
        require_agreement(judged_variants(self._job, made))
        if order.is_timed:
            async with self._desk.alone():
                for number in filter(made.findings.lacks_timing, numbers):
                    await self._time(bundle, number)

    def _verify(self, bundle: Path, wanted: Wanted, numbers: Sequence[int]) -> None:
        from farm.verifying.measure import measure_variants
        from farm.verifying.padding import require_ignored_padding

        if self._job.padding:
            require_ignored_padding(bundle, self._job.inputs, self._context.threads)
        source, reference, findings = self._source, self._reference, self._made.findings
        provenance = reference and _skeleton_of(reference).provenance
        found = measure_variants(
            bundle, source, reference, self._job.inputs, wanted, numbers, self._context.threads
        )
        errors = findings.errors | dict(zip(numbers, found, strict=True))
        self._made.findings = findings.model_copy(update={"reference": provenance, "errors": errors})

    async def _time(self, bundle: Path, number: int) -> None:
        def measure() -> None:
            from farm.measuring.latency import Timer

            with Timer(bundle, self._source, job.inputs, job.expect.threads) as timer:
                timings = made.findings.timings | {number: timer.time(number)}
            made.findings = made.findings.model_copy(update={"timings": timings})

        job, made = self._job, self._made
        self._context.listener(Notice(f"{job.name}: timing variant {made.variants[number]}"))
        await self._running("bench", measure)

    async def _running(self, step: Literal["search", "verify", "bench"], work: Callable[[], None]) -> None:
        """A worker's steps have core records instead."""
        start = time.time()
        try:
            await self._context.step(step, work)
        finally:
            if self._desk.is_drivers:
                self._made.driver_tasks += (DriverTask(task=step, start=start, end=time.time()),)


class _Staging:
    """A bundle in the making. Its weights can be copied in the background, `ahead` of a plan that narrows none."""

    def __init__(self, context: BuildContext, desk: Desk, skeleton: Skeleton, *, ahead: bool) -> None:
        self.folder = asyncio.ensure_future(desk.stage(skeleton.source.readers))
        self._context, self._skeleton, self._ahead = context, skeleton, ahead
        self._cancelled = threading.Event()
        self._copying: asyncio.Future[WeightArchive] | None = None

    def weights(self) -> asyncio.Future[WeightArchive]:
        if self._copying is None:
            self._copying = asyncio.ensure_future(self._copy())
        return self._copying

    async def stop(self) -> None:
        self._cancelled.set()
        await asyncio.gather(self.folder, self._copying or self.folder, return_exceptions=True)

    async def _copy(self) -> WeightArchive:
        path = await self.folder / WEIGHTS
        archive = await self._context.step(
            "copy", lambda: WeightArchive(self._skeleton.weights, ahead=self._ahead)
        )
        await self._context.step("copy", lambda: archive.copy_weights(path, self._cancelled))
        return archive
