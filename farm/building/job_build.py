"""Builds one job: read the model, plan its variants, link them, and write the bundle."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from farm.building.diagnostics import write_diagnostics
from farm.building.gates import require_compiled, require_memory
from farm.building.job_variants import LinkableVariant, plan_variants, report_variants, warn_if_not_narrowed
from farm.building.writer import link_variants, write_bundle
from farm.compiling.context import BuildContext
from farm.events import Notice
from farm.manifest import Job
from farm.model.skeleton import Skeleton, read_skeleton
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.output.folder import OutputFolder
from farm.output.staging import Stage
from farm.output.weights import WeightArchive
from farm.reporting.report import VariantReport
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.errors import FarmError


@dataclass
class JobBuild:
    """`variants` fills as they are planned, so that a failed job still reports what it can."""

    context: BuildContext
    job: Job
    variants: tuple[VariantReport, ...] = ()
    unchanged: bool = False

    async def plan(self) -> None:
        await self._plan(await self._read_model(), None)

    async def build(self, output: OutputFolder, *, verify: bool) -> None:
        job = self.job
        output.require_replaceable(job.name)
        skeleton = await self._read_model()
        receipt = output.current_receipt(job.name, skeleton.stamps)
        async with self._staging(output, skeleton, eagerly=receipt is None) as staging:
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
            digest = contents.digest(job)
            self.unchanged = receipt is not None and receipt.contents == digest
            if not self.unchanged:
                archive = await staging.weights()
                with self.context.ledger.passes.timed("write_bundle"):
                    await asyncio.to_thread(
                        write_bundle, staging.folder, job, contents, archive, skeleton.graph
                    )
            if verify or job.inputs:
                await self._verify(output.path / job.name if self.unchanged else staging.folder, skeleton)
            if not self.unchanged:
                _require_unchanged(map(output.after_swaps, skeleton.stamps))
                stamps = skeleton.stamps if skeleton.is_settled else None
                await asyncio.to_thread(output.publish, staging.stage, job.name, digest, stamps)

    async def _read_model(self) -> Skeleton:
        source = await asyncio.to_thread(Source.find, self.job.model)
        with self.context.ledger.passes.timed("read_model"):
            return await asyncio.to_thread(read_skeleton, source)

    async def _plan(self, skeleton: Skeleton, earlier_bundle: Path | None) -> list[LinkableVariant]:
        planned = await plan_variants(self.context, self.job, skeleton)
        self.variants = report_variants(self.context, planned, earlier_bundle)
        return planned

    async def _verify(self, bundle: Path, skeleton: Skeleton) -> None:
        from farm.verifying.verify import verify_for_build

        with self.context.ledger.passes.timed("verify"):
            results = await asyncio.to_thread(verify_for_build, bundle, skeleton.source, self.job.inputs)
        self.variants = tuple(
            variant.model_copy(update={"verified": result})
            for variant, result in zip(self.variants, results, strict=True)
        )
        for variant in self.variants:
            if variant.verified and not variant.verified.ok:
                raise FarmError(f"variant {variant} differs from onnxruntime: {variant.verified.detail}")

    @contextlib.asynccontextmanager
    async def _staging(
        self, output: OutputFolder, skeleton: Skeleton, *, eagerly: bool
    ) -> AsyncIterator["_Staging"]:
        with output.staging(self.job.name) as stage:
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
        with self._context.ledger.passes.timed("copy_weights"):
            archive = await asyncio.to_thread(WeightArchive, self._skeleton.weights)
            await asyncio.to_thread(archive.copy_weights, self.folder / WEIGHTS, self._cancelled)
        return archive


def _require_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        if not stamp.is_current():
            raise FarmError(f"{stamp.path} changed during the build; build again")
