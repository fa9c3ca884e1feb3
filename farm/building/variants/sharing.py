"""Plans a family of variants once, with the dims in which they differ left dynamic, unless static code is needed.

Every rule here looks only at the job, the graph, the target and the check's verdicts, so all machines decide alike.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from farm.building.plans.declined import PlanDeclined
from farm.building.plans.lookup import find_plan
from farm.building.variants.families import NeedsStatic, VariantFamily
from farm.building.variants.sizing import at_sizes
from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.memo import Lookup
from farm.manifest import Job
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.model_facts import ModelFacts
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError
from passes.shapes.binding import bindable
from workers import backend
from workers.messages.results import SetupError
from workers.planning.plan import FirstCut, Plan

_FEW_SHARDS = 8
_MOST_TIMES_THE_SHARDS = 2


@dataclass(frozen=True)
class Sharing:
    context: BuildContext
    job: Job
    skeleton: Skeleton
    target: Target
    family: VariantFamily

    async def plans(self) -> list[Plan | NeedsStatic]:
        """One for each member of the family."""
        members = list(self.family.members.values())
        plan = self._ruled_out() or await self._shared_plan()
        if isinstance(plan, NeedsStatic):
            return [plan] * len(members)
        return await at_sizes(self.context, self.job, plan, members)

    def _ruled_out(self) -> NeedsStatic | None:
        options = self.job.options
        if not options.share_lengths:
            return NeedsStatic("share_lengths is off")
        if options.tuning in ("candidates", "tune"):
            return NeedsStatic("tuning fits code to one size")
        if not (options.data_tiling and backend.has_kernels(self.target)):
            cause = "the target has" if options.data_tiling else "with data_tiling off there are"
            return NeedsStatic(
                f"{cause} none of the farm's kernels, and IREE's own are faster at fixed sizes"
            )
        try:
            declared = ModelFacts.of(self.skeleton.header).dim_names | dict(self.job.input_shapes)
        except ValueError:
            declared = {}
        return self._missing_dim(declared.values())  # So that a slip of the pen waits for no compile.

    def _missing_dim(self, shapes: Iterable[Sequence[object] | None]) -> NeedsStatic | None:
        """Static planning then gives the error."""
        known = bindable(dim for shape in shapes for dim in shape or () if isinstance(dim, str))
        return None if known.issuperset(self.family.varying) else NeedsStatic("no input has one of its dims")

    async def _shared_plan(self) -> Plan | NeedsStatic:
        """The static graph is cut only if there is doubt, and then only to count."""
        common = self.family.common
        cut, plan = await self._plan(common, if_cut=_is_beyond_doubt)
        if cut and not _is_beyond_doubt(cut):
            largest = max(
                self.family.members.values(), key=lambda dims: math.prod(filter(None, dims.values()))
            )
            static, _ = await self._plan(largest, if_cut=lambda _: False)
            if static and (cause := _why_worse(cut, static)):
                return NeedsStatic(f"with dynamic dims, {cause}")
            plan = plan or (await self._plan(common, if_cut=lambda _: True))[1]
        if cut is None or plan is None:
            return NeedsStatic("nothing of the model can be compiled with dynamic dims")
        if cause := _why_unfit(plan, cut):
            return NeedsStatic(f"with dynamic dims, {cause}")
        return self._missing_dim(each.shape for each in plan.program.inputs) or plan

    async def _plan(
        self, dims: Mapping[str, int], *, if_cut: Callable[[FirstCut], bool]
    ) -> tuple[FirstCut | None, Plan | None]:
        """Compiles only if the cut is wanted. One that is not is cached, so that no later build opens the graph."""
        context, pins = self.context, self.family.pins
        key = keys.cut_key(
            keys.plan_key(self.skeleton.digest, self.job, dims, self.target, context.host, pins)
        )
        plan: Plan | None = None
        cuts: dict[Key, FirstCut] = {}

        def accept(cut: FirstCut) -> bool:
            cuts[key] = cut
            return if_cut(cut)

        async def make(_: object) -> dict[Key, FirstCut]:
            nonlocal plan
            with contextlib.suppress(PlanDeclined):
                plan = await find_plan(context, self.job, self.skeleton, dims, pins, self.target, accept)
            return cuts

        def is_unwanted(cut: FirstCut) -> bool:
            return not if_cut(cut)

        try:
            lookup = Lookup(key, FirstCut, may_keep=is_unwanted, serves=is_unwanted)
            found = await context.memo.several({key: lookup}, make, waits=False)
        except SetupError:
            raise
        except UsageError:  # Static planning says it again, with the sizes that the user gave.
            return None, None
        return plan.first_cut if plan else found.get(key), plan


def _is_beyond_doubt(cut: FirstCut) -> bool:
    return cut.shards <= _FEW_SHARDS and not (
        cut.outside or cut.has_unforeseen_sizes or cut.has_dynamic_images
    )


def _why_worse(shared: FirstCut, static: FirstCut) -> str | None:
    if shared.outside > static.outside:
        return f"{shared.outside:,} of its nodes would fall back, against {static.outside:,}"
    if shared.shards > max(_FEW_SHARDS, _MOST_TIMES_THE_SHARDS * static.shards):
        return f"it would have {shared.shards:,} distinct shards, against {static.shards:,}"
    if shared.has_unforeseen_sizes and not static.has_unforeseen_sizes:
        return "the sizes of some tensors cannot be told before a run"
    if shared.has_dynamic_images and not static.has_dynamic_images:
        return "its convolutions would not know the height or width of their images, which makes them slower"
    return None


def _why_unfit(plan: Plan, cut: FirstCut) -> str | None:
    """What only the compiler and the check can tell."""
    if sum(len(notes.nodes) for step, notes in plan.steps() if not step.is_compiled) > cut.outside:
        return "some nodes failed to compile or to pass the check"
    for digest, notes in {step.shard: notes for step, notes in plan.steps() if notes.symbols}.items():
        history, shard = plan.histories[digest], f"shard {digest[:12]}"
        if history.is_second_best:
            return f"{shard} needed the slower recipe {history.recipe}"
        if notes.convolves and not history.uses_kernels:
            return f"none of the farm's kernels fits the convolutions of {shard}"
    return None
