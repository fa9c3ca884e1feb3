"""Builds one job: read the model, plan its variants, link them, judge the bundle, and put it in place."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from farm.building.job.diagnostics import write_diagnostics
from farm.building.job.gates import (
    fallback_gates,
    latency_gates,
    require_compiled,
    require_gates,
    require_memory,
)
from farm.building.job.verification import judged, measure_job, require_agreement, wanted_for
from farm.building.job.writer import link_variants, write_bundle
from farm.building.variants.job_variants import (
    PlannedVariant,
    plan_variants,
    report_variants,
    warn_if_not_narrowed,
)
from farm.compiling.context import BuildContext
from farm.events import Notice
from farm.manifest import Job
from farm.model.skeleton import Skeleton, read_skeleton
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.output.folder import KEPT_MODELS, OutputFolder, Receipt
from farm.output.staging import Stage
from farm.output.weights import WeightArchive
from farm.reporting.report import DriverTask, Gate, VariantReport
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.errors import FarmError

if TYPE_CHECKING:
    from farm.model.unsaved import Unsaved


@dataclass
class JobBuild:
    """`variants` fills as they are planned, so that a failed job still reports what it can."""

    context: BuildContext
    job: Job
    alone: Callable[[], contextlib.AbstractAsyncContextManager[None]]
    """Waits until nothing else of the build is at work. The workers are gone by then."""
    variants: tuple[VariantReport, ...] = ()
    unchanged: bool = False
    narrowed_mode: str | None = None
    driver_tasks: tuple[DriverTask, ...] = ()

    async def plan(self) -> None:
        model = await asyncio.to_thread(self._locate)
        source = model if isinstance(model, Source) else await asyncio.to_thread(Source.temporary, model)
        try:
            await self._plan(await self._read_model(source, for_build=False), None)
        finally:
            source.discard()
        require_gates(self.variants)

    async def build(self, output: OutputFolder, *, verify: bool, bench: bool) -> None:
        output.require_replaceable(self.job.name)
        with contextlib.ExitStack() as held:
            source = await asyncio.to_thread(self._find_source, output, held)
            skeleton = await self._read_model(source, for_build=True)
            await self._build(output, skeleton, verify=verify, bench=bench)

    def _locate(self) -> "Source | Unsaved":
        return self.job.in_memory or Source.locate(self.job.model, trust_code=self.job.options.trust_code)

    def _find_source(self, output: OutputFolder, held: contextlib.ExitStack) -> Source:
        """A model with no ONNX file gets one in the output folder. One that an earlier build made may go."""
        job, model = self.job, self._locate()
        if isinstance(model, Source) and not output.note(job.name, KEPT_MODELS).exists():
            return model
        from farm.output.kept_models import KeptModels

        kept = KeptModels(output, job.name)
        held.callback(kept.prune)
        if isinstance(model, Source):
            return model
        return Source(model.name, kept.keep(model, held), is_made=True, readers=model.readers)

    async def _build(self, output: OutputFolder, skeleton: Skeleton, *, verify: bool, bench: bool) -> None:
        job = self.job
        if job.inputs:
            from farm.verifying.declared import require_fitting_samples

            await asyncio.to_thread(require_fitting_samples, job, skeleton)
        receipt = output.current_receipt(job.name, skeleton.stamps)
        async with self._staging(output, skeleton, eagerly=receipt is None) as staging:
            digest = await self._stage(output, skeleton, staging, receipt)
            bundle = output.path / job.name if self.unchanged else staging.folder
            await self._verify(bundle, skeleton.source, always=verify)
            if bench or job.expect.latency_gates:
                async with self.alone():
                    await self._time(bundle, skeleton.source)
            require_gates(self.variants)
            if not self.unchanged:
                _require_unchanged(map(output.after_swaps, skeleton.stamps))
                stamps = skeleton.stamps if skeleton.is_settled else None
                receipt = await asyncio.to_thread(output.publish, staging.stage, job.name, digest, stamps)
        self.narrowed_mode = receipt.narrowed_mode if receipt else None

    async def _read_model(self, source: Source, *, for_build: bool) -> Skeleton:
        with self.context.ledger.passes.timed("read_model"):
            return await asyncio.to_thread(read_skeleton, source, for_build=for_build)

    async def _plan(self, skeleton: Skeleton, earlier_bundle: Path | None) -> list[PlannedVariant]:
        planned = await plan_variants(self.context, self.job, skeleton)
        self.variants = report_variants(self.context, planned, earlier_bundle)
        for number, variant in enumerate(self.variants):
            self._note(number, fallback_gates(variant, self.job.expect))
        return planned

    async def _stage(
        self, output: OutputFolder, skeleton: Skeleton, staging: "_Staging", receipt: Receipt | None
    ) -> str:
        """Writes the bundle, unless the one in place is the same. Returns the digest of its contents."""
        job = self.job
        planned = await self._plan(skeleton, output.path / job.name)
        for each in planned:
            warn_if_not_narrowed(job, each, self.context.listener)
        for warning in await asyncio.to_thread(write_diagnostics, output, job, planned):
            self.context.listener(Notice(warning, is_warning=True))
        for variant in self.variants:
            require_compiled(variant, job.options)
            require_memory(variant, job.options)
        contents = await link_variants(self.context, job, planned)
        job = replace(job, model=skeleton.source.lasting_name)
        digest = contents.digest(job, skeleton.source.readers)
        self.unchanged = receipt is not None and receipt.contents == digest
        if not self.unchanged:
            archive = await staging.weights()
            with self.context.ledger.passes.timed("write_bundle"):
                await asyncio.to_thread(write_bundle, staging.folder, job, contents, archive, skeleton.header)
        return digest

    async def _verify(self, bundle: Path, source: Source, *, always: bool) -> None:
        job, numbers = self.job, range(len(self.variants))
        if wanted := wanted_for(job, verify=always):
            with self._on_driver("verify"):
                found = await asyncio.to_thread(measure_job, job, bundle, source, wanted, numbers)
            self.variants = tuple(judged(self.variants[n], found[n], job.expect) for n in numbers)
            require_agreement(self.variants)

    async def _time(self, bundle: Path, source: Source) -> None:
        from farm.measuring.latency import Timer

        job, listener = self.job, self.context.listener
        with (
            self._on_driver("bench"),
            Timer(bundle, source, job.inputs, job.expect.threads) as timer,
        ):
            for number, variant in enumerate(self.variants):
                listener(Notice(f"{job.name}: timing variant {variant}"))
                latency, obstacle = await asyncio.to_thread(timer.time, number)
                self._note(number, latency_gates(latency, obstacle, job.expect), latency=latency)
                if obstacle and not job.expect.latency_gates:
                    what = "has no time of onnxruntime" if latency else "was not timed"
                    listener(
                        Notice(f"{job.name}: variant {variant} {what}, because {obstacle}", is_warning=True)
                    )

    @contextlib.contextmanager
    def _on_driver(self, task: Literal["verify", "bench"]) -> Iterator[None]:
        start = time.time()
        try:
            with self.context.ledger.passes.timed(task):
                yield
        finally:
            self.driver_tasks += (DriverTask(task=task, start=start, end=time.time()),)

    def _note(self, number: int, gates: Iterable[Gate], **fields: object) -> None:
        variant = self.variants[number]
        if (gates := tuple(gates)) or fields:
            noted = variant.model_copy(update={"gates": variant.gates + gates, **fields})
            self.variants = (*self.variants[:number], noted, *self.variants[number + 1 :])

    @contextlib.asynccontextmanager
    async def _staging(
        self, output: OutputFolder, skeleton: Skeleton, *, eagerly: bool
    ) -> AsyncIterator["_Staging"]:
        with output.staging(self.job.name, skeleton.source.readers) as stage:
            staging = _Staging(self.context, stage, skeleton)
            if eagerly:
                staging.weights()
            try:
                yield staging
            finally:
                await staging.stop()


class _Staging:
    """A bundle in the making. Its weights are copied in the background."""

    def __init__(self, context: BuildContext, stage: Stage, skeleton: Skeleton) -> None:
        self.stage, self.folder = stage, stage.folder
        self._context, self._skeleton = context, skeleton
        self._cancelled = threading.Event()
        self._copying: asyncio.Future[WeightArchive] | None = None

    def weights(self) -> asyncio.Future[WeightArchive]:
        if self._copying is None:
            self._copying = asyncio.ensure_future(self._copy())
        return self._copying

    async def stop(self) -> None:
        self._cancelled.set()
        if self._copying is not None:
            await asyncio.gather(self._copying, return_exceptions=True)

    async def _copy(self) -> WeightArchive:
        archive = await self._context.step("copy", lambda: WeightArchive(self._skeleton.weights))
        await self._context.step("copy", lambda: archive.copy_weights(self.folder / WEIGHTS, self._cancelled))
        return archive


def _require_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        if not stamp.is_current():
            raise FarmError(f"{stamp.path} changed during the build; build again")
