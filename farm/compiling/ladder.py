"""Gets right code for one shard: from the cache, or from the workers, going down the ladder of recipes."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.tasks import RecipeResult, Tasks
from farm.compiling.tuning import Tuning
from farm.targets import baseline_target
from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.target import Target
from passes.shards import Shard
from workers import backend
from workers.messages.requests import Recipe
from workers.messages.results import Attempt, Candidate, Failure, Verdict


@dataclass(frozen=True)
class LadderResult:
    tried: RecipeResult
    """The last thing tried: the code to use, unless it has a failure."""
    attempts: tuple[Attempt, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    on_host: bool = False
    """The verdict is that of a build for a CPU."""
    is_repeatable: bool = True
    """Nothing that depends on the machine or the moment shaped it."""
    verdict_keys: tuple[Key, ...] = ()
    is_second_best: bool = False
    """A faster recipe failed, and not merely because no kernel fits the shard."""
    stand_in: RecipeResult | None = None
    """That build."""

    @property
    def is_check_at_fault(self) -> bool:
        """There is code, but the check could not judge it. It would do no better on code from other flags."""
        judged = self.stand_in or self.tried
        failure = judged.failure if self.tried.code and judged.code else None
        return bool(failure and not (failure.is_verdict or failure.may_be_the_gpus))


@dataclass(frozen=True)
class Ladder:
    context: BuildContext
    tasks: Tasks
    shard: Shard
    ops: Collection[str]
    can_expand: Callable[[], bool]

    async def settle(self, target: Target) -> LadderResult:
        outcome = await self._descend(target, expand=False)
        if outcome.tried.failure and not outcome.is_check_at_fault and self.can_expand():
            expanded = await self._descend(target, expand=True)
            is_repeatable = outcome.is_repeatable and expanded.is_repeatable
            if not expanded.tried.failure:
                outcome = replace(expanded, attempts=(*outcome.attempts, *expanded.attempts))
            outcome = replace(outcome, is_repeatable=is_repeatable)
        is_tunable = target.is_cpu and not outcome.on_host and not outcome.tried.failure
        is_wanted = self.tasks.options.tuning in ("candidates", "tune")
        if is_tunable and is_wanted and await self.context.can_run(target):
            return await self._tune(outcome, target)
        return outcome

    def _rungs(self, target: Target, *, expand: bool, precision: Precision) -> list[Recipe]:
        options = self.tasks.options
        rungs = backend.ladder(
            target,
            self.ops,
            data_tiling=options.data_tiling,
            extra=options.compiler_flags,
            precision=precision,
        )
        if expand:
            return [
                rung.model_copy(update={"expand": True, "name": f"{rung.name}, expanded"}) for rung in rungs
            ]
        return rungs

    async def _descend(self, target: Target, *, expand: bool) -> LadderResult:
        """A rung with the farm's own kernels has a lowering of its own. Its failure says nothing of the rest."""
        attempts: list[Attempt] = []
        is_repeatable, is_second_best, retries = True, False, self.tasks.options.max_retries
        precision = self.tasks.options.precision
        assert precision != "auto", "such a job is planned once for each precision"
        if precision == "bf16" and not backend.has_bfloats(target):
            precision = "exact"
        for recipe in self._rungs(target, expand=expand, precision=precision):
            outcome = replace(await self._try(target, recipe), is_second_best=is_second_best)
            is_repeatable &= outcome.is_repeatable
            failure = outcome.tried.failure
            if failure is None:
                break
            attempts.append(Attempt(recipe=recipe.name, kind=failure.kind, message=failure.message))
            if (
                outcome.is_check_at_fault and recipe.precision == "exact"
            ):  # Narrowed weights take it more memory.
                break
            is_second_best |= not (recipe.kernels and failure.in_lowering)
            if not recipe.kernels:
                if failure.in_lowering or retries == 0:
                    break
                retries -= 1
        return replace(outcome, attempts=tuple(attempts), is_repeatable=is_repeatable)

    async def _try(self, target: Target, recipe: Recipe) -> LadderResult:
        """One rung. Code that cannot be run is judged by a stand-in: the same rung, built for a CPU that can."""
        check = self.tasks.options.check
        if check and not await self._gets_a_verdict(target, recipe):
            own, stand_in = await asyncio.gather(
                self._compile(target, recipe, check=False), self._stand_in(self.context.host, recipe)
            )
            return _vouched(own, stand_in, target)
        own = await self._compile(target, recipe, check=check)
        if own.tried.verdict and own.tried.verdict.cannot_run:
            is_host = target.flags == self.context.host.flags
            return _vouched(
                own, await self._stand_in(baseline_target() if is_host else self.context.host, recipe), target
            )
        return own

    async def _gets_a_verdict(self, target: Target, recipe: Recipe) -> bool:
        """From a node of this build, or from one of an earlier build."""
        if await self.context.can_run(target):
            return True
        key = keys.verdict_key(self.tasks.key(self.shard, target, recipe))
        return await self.context.memo.read(key, Verdict) is not None

    async def _stand_in(self, cpu: Target, recipe: Recipe) -> LadderResult | None:
        """None if that CPU has no such rung."""
        rungs = self._rungs(cpu, expand=recipe.expand, precision=recipe.precision)
        twin = next(
            (rung for rung in rungs if (rung.name, rung.kernels) == (recipe.name, recipe.kernels)), None
        )
        if twin is None:
            return None
        outcome = await self._compile(cpu, twin, check=True)
        verdict = outcome.tried.verdict
        if verdict and verdict.cannot_run and cpu.flags != (baseline := baseline_target()).flags:
            return await self._stand_in(baseline, recipe)
        return outcome

    async def _compile(self, target: Target, recipe: Recipe, *, check: bool) -> LadderResult:
        tried = await self.tasks.compile(self.shard, target, recipe, check=check)
        checked = (keys.verdict_key(tried.key),) if tried.verdict and not tried.failure else ()
        return LadderResult(tried, is_repeatable=tried.is_repeatable, verdict_keys=checked)

    async def _tune(self, untuned: LadderResult, target: Target) -> LadderResult:
        tuning = Tuning(self.tasks, self.shard, self.ops, target, untuned.tried)
        if self.tasks.options.tuning == "candidates" or not self.context.compiling:
            return replace(untuned, candidates=tuning.listed())
        winner, candidates = await tuning.best()
        return replace(
            untuned,
            tried=winner,
            candidates=candidates,
            is_repeatable=untuned.is_repeatable and tuning.is_repeatable,
            verdict_keys=(keys.verdict_key(winner.key),) if winner.verdict else (),
        )


def _vouched(own: LadderResult, stand_in: LadderResult | None, target: Target) -> LadderResult:
    """Most wrong answers come from the lowering and from the flags, which the two builds share.

    Code that nothing vouches for is treated as wrong: it gets the next rung, and then it is split.
    """
    if own.tried.failure:
        return own
    if stand_in is None:
        failure = Failure(kind="refused", message="no CPU that the workers have could check this recipe")
        return replace(own, tried=replace(own.tried, verdict=Verdict(failure=failure)), verdict_keys=())
    verdict = stand_in.tried.verdict if own.tried.code else None
    if verdict and verdict.cannot_run:
        verdict = Verdict(unchecked=verdict.unchecked)
    if (
        verdict and target.driver == "vulkan"
    ):  # IREE's runtime refuses to give a kernel an empty tensor there.
        verdict = verdict.model_copy(update={"handles_empty": False})
    if fault := stand_in.tried.failure:
        message = f"in a build for this machine's CPU: {fault.message}"
        verdict = Verdict(failure=fault.model_copy(update={"message": message}))
    return LadderResult(
        replace(own.tried, verdict=verdict),
        on_host=True,
        is_repeatable=own.is_repeatable and stand_in.is_repeatable,
        verdict_keys=stand_in.verdict_keys,
        stand_in=stand_in.tried,
    )
