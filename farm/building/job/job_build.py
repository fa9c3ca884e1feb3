"""The driver's part in one job: see whether anything has changed, have the bundle made, and put it in place."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from farm.building.job.desk import Alone, DriverDesk
from farm.building.job.diagnostics import write_diagnostics
from farm.building.job.exported import exported
from farm.building.job.gates import require_gates
from farm.building.job.kept import Kept, basis_of
from farm.building.job.making import plan_job
from farm.building.job.order import JobOrder, Made
from farm.building.job.verification import judged_variants, require_passing, timing_warnings, wanted_for
from farm.building.variants.job_variants import as_of_this_build
from farm.compiling import keys
from farm.compiling.driver_context import DriverContext
from farm.events import Notice, ShardEnded, ShardsFound
from farm.manifest import Job
from farm.model.provenance import Provenance
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.output.folder import FINDINGS, Receipt
from farm.output.store import Output
from farm.reporting.report import VariantReport
from farm.stores.address import StoreError
from farm_runtime.errors import FarmError


class Maker(Protocol):
    async def __call__(self, desk: DriverDesk, order: JobOrder, made: Made) -> None:
        """Runs `Making`, wherever that is best."""


@dataclass
class JobBuild:
    context: DriverContext
    job: Job
    alone: Callable[[], Alone]
    """Waits until nothing else of the build is at work. The workers are gone by then."""
    made: Made = field(default_factory=Made)
    variants: tuple[VariantReport, ...] = ()
    narrowed_mode: str | None = None

    async def plan(self) -> None:
        def find() -> Source:
            if job.in_memory:
                return Source.temporary(job.in_memory)
            return Source.find(job.model, trust_code=job.options.trust_code)

        job = self.job
        source = await asyncio.to_thread(find)
        with contextlib.ExitStack() as held:
            held.callback(source.discard)
            if source.is_checkpoint:
                source, self.made.export = await exported(self.context, job, source, held)
            skeleton = await self.context.step("read", lambda: read_skeleton(source))
            await plan_job(self.context, JobOrder(job), skeleton, self.made)
        await self._report(None)
        require_gates(self.variants)

    async def build(self, output: Output, make: Maker, *, verify: bool, bench: bool) -> None:
        job = self.job
        with contextlib.ExitStack() as held:
            desk = DriverDesk(job, output, held, self.alone)
            order = JobOrder(
                job, wanted_for(job, verify=verify), is_timed=bench or bool(job.expect.latency_gates)
            )
            order, basis, kept = await asyncio.to_thread(self._recall, output, desk, order)
            is_known = kept is not None and await self._stands(kept, order)
            try:
                await (self._reuse(kept, order) if kept and is_known else make(desk, order, self.made))
            except FarmError:
                if self.made.is_unchanged and order.receipt:  # Its figures stand, whatever the gates say.
                    await asyncio.to_thread(self._keep, output, order.receipt, basis)
                raise
            finally:
                await self._report(output)
            require_passing(job, self.variants)
            receipt = (
                order.receipt
                if self.made.is_unchanged
                else await asyncio.to_thread(self._publish, output, desk)
            )
            assert receipt is not None
            self.narrowed_mode = receipt.narrowed_mode
            if not is_known:
                await asyncio.to_thread(self._keep, output, receipt, basis)

    def _recall(
        self, output: Output, desk: DriverDesk, order: JobOrder
    ) -> tuple[JobOrder, str | None, Kept | None]:
        """Tells the order of the last build. What that noted is given only if the bundle would come out the same."""
        job = self.job
        has_earlier, receipt = output.earlier(job.name)
        model = job.model if Source.is_fetched(job.model) else desk.source
        kept = Kept.beside(output, job.name)
        basis = basis_of(job, order.wanted) if order.wanted else None
        order = replace(order, has_earlier=has_earlier, receipt=receipt)
        if kept is None:
            return order, basis, None
        if basis and kept.basis == basis and self._is_reference(kept.findings.reference):
            order = replace(order, findings=kept.findings)
        is_same = (
            receipt is not None
            and (kept.receipt, kept.settings)
            == (keys.digest(receipt.pack()), self.context.digest_of(self.job))
            and kept.model.holds_for(model)
            # Reading them keeps them from being pruned, and a cache that lacks one is filled again.
            and all(map(self.context.shelf.holds, kept.entries))
        )
        return order, basis, kept if is_same else None

    def _is_reference(self, measured: Provenance | None) -> bool:
        name = self.job.expect.reference
        if not (name and measured):
            return not name
        with contextlib.suppress(FarmError):
            model = name if Source.is_fetched(name) else Source.locate(name)
            return isinstance(model, Source | str) and measured.holds_for(model)
        return False

    async def _stands(self, kept: Kept, order: JobOrder) -> bool:
        """Not if there is anything to measure, or code that has never run and now could."""
        errors = order.findings.errors
        if order.is_timed or (order.wanted and len(errors) < len(kept.variants)):
            return False
        unrun = {
            variant.target
            for number, variant in enumerate(kept.variants)
            if (order.wanted and errors[number].obstacle)
            or any(shard.check == "passed_on_host" for shard in variant.shards)
        }
        for target in self.job.targets:
            if target.name in unrun and (
                await self.context.abilities.runs_here(target) or await self.context.can_run(target)
            ):
                return False
        return True

    async def _reuse(self, kept: Kept, order: JobOrder) -> None:
        self.made = Made(kept.variants, warnings=kept.warnings, is_unchanged=True, findings=order.findings)
        shards = {(each.target, shard.digest): shard for each in kept.variants for shard in each.shards}
        self.context.listener(ShardsFound(self.job.name, len(shards)))
        for shard in shards.values():
            self.context.listener(ShardEnded(self.job.name, shard.digest, shard.nodes, "cached"))

    async def _report(self, output: Output | None) -> None:
        job, made = self.job, self.made
        is_compared = output and made.clusters and self.context.ledger.compiled
        earlier = (
            await asyncio.to_thread(output.clusters_folder, job.name) if output and is_compared else None
        )
        self.variants = as_of_this_build(
            self.context.ledger, judged_variants(job, made), made.clusters, earlier
        )
        warnings = [*made.warnings, *timing_warnings(job, made)]
        if output and made.variants:
            warnings += await asyncio.to_thread(write_diagnostics, output, job, made.reproducers, made.dumps)
        for warning in warnings:
            self.context.listener(Notice(warning, is_warning=True))

    def _publish(self, output: Output, desk: DriverDesk) -> Receipt:
        model = self.made.model
        assert model is not None and desk.staged is not None
        stamps = tuple(model.files.values())
        for stamp in map(output.after_swaps, stamps):
            if not stamp.is_current():
                raise FarmError(f"{stamp.path} changed during the build; build again")
        staged: Any = desk.staged  # It is of this output's own kind.
        return output.publish(staged, self.job.name, self.made.contents, stamps if model.is_settled else None)

    def _keep(self, output: Output, receipt: Receipt, basis: str | None) -> None:
        made = self.made
        assert made.model is not None
        files = {place: output.after_swaps(stamp) for place, stamp in made.model.files.items()}
        # Only a whole build writes these again, should they have been removed.
        has_diagnostics = made.reproducers or self.job.options.dump_pass_ir
        kept = Kept(
            receipt=keys.digest(receipt.pack()),
            settings="" if has_diagnostics else self.context.digest_of(self.job),
            model=made.model.model_copy(update={"files": files}),
            entries=tuple(sorted({*made.entries})),
            variants=made.variants,
            warnings=made.warnings,
            basis=basis,
            findings=made.findings.model_copy(update={"timings": {}}),
        )
        # The bundle is in place, and the next build can do without.
        with contextlib.suppress(OSError, StoreError):
            output.write_note(self.job.name, FINDINGS, kept.pack())
