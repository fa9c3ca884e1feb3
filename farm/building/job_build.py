"""Builds one job: read the model, plan its variants, link them, and write the bundle."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from farm.building.diagnostics import write_diagnostics
from farm.building.gates import require_compiled, require_memory
from farm.building.lookup import find_plan
from farm.building.writer import LinkableVariant, link_variants, write_bundle
from farm.compiling.context import BuildContext
from farm.compiling.ledger import shard_id
from farm.events import Notice
from farm.manifest import Job
from farm.model.skeleton import Skeleton, read_skeleton
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.output.folder import OutputFolder
from farm.output.staging import Stage
from farm.output.weights import WeightArchive
from farm.reporting.explain import MissExplainer
from farm.reporting.report import VariantReport
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.errors import FarmError
from workers import backend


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
                self._warn_if_not_narrowed(each)
            for warning in await asyncio.to_thread(write_diagnostics, output, job, planned):
                self.context.listener(Notice(warning, is_warning=True))
            for variant in self.variants:
                require_compiled(variant, job.options)
                require_memory(variant, job.options)
            contents = await link_variants(self.context, planned)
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
        context, job = self.context, self.job
        wanted = list(itertools.product(job.targets, zip(job.bindings, job.pins, strict=True)))
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(find_plan(context, job, skeleton, dims, pins, target))
                for target, (dims, pins) in wanted
            ]
        planned = [
            LinkableVariant(target, dict(dims), task.result())
            for (target, (dims, _)), task in zip(wanted, tasks, strict=True)
        ]
        explainer = MissExplainer(earlier_bundle)
        self.variants = tuple(self._report(each, explainer) for each in planned)
        return planned

    def _warn_if_not_narrowed(self, variant: LinkableVariant) -> None:
        shards, target = variant.planned.report.shards, variant.target
        if self.job.options.precision == "bf16" and all(shard.precision == "exact" for shard in shards):
            why = (
                "no product was compiled with it"
                if backend.has_bfloats(target)
                else "its target lacks bfloat16"
            )
            name = str(variant.planned.report)
            message = f"{self.job.name}: precision=bf16 changes nothing in variant {name}, because {why}"
            self.context.listener(Notice(message, is_warning=True))

    def _report(self, variant: LinkableVariant, explainer: MissExplainer) -> VariantReport:
        """A plan is the same whoever made it. This adds what is particular to this build."""
        plan, ledger = variant.planned, self.context.ledger
        shards = []
        for shard in plan.report.shards:
            identity = shard_id(shard.digest, variant.target.flags)
            if shard.origin == "cached":
                ledger.used.add(identity)
            if identity in ledger.compiled:
                why = explainer.why(str(plan.report), plan.clusters, shard.digest)
                shard = shard.model_copy(update={"origin": "compiled", "recompiled_because": why})
            shards.append(shard)
        own = {"target": variant.target.name, "cpu": variant.target.cpu, "shards": tuple(shards)}
        return plan.report.model_copy(update=own)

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
