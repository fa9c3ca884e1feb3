"""Gets right code for one shard: from the cache, or from the workers, going down the ladder of flags."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.tasks import RecipeResult, Tasks
from farm.reporting.report import Attempt, Candidate
from farm.targets import baseline_target
from farm_runtime.bundle.target import Target
from farm_runtime.engines.machine import why_not_runnable
from farm_runtime.records import Record
from passes.shards import Shard
from workers.iree_backend import recipes
from workers.messages.requests import Recipe
from workers.messages.results import Failure, Verdict

_WORTH_SWITCHING = 0.95
"""A candidate must beat the untuned code by more than timing's noise."""


class Timings(Record):
    latencies: tuple[float | None, ...]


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
    verdict_keys: tuple[Key, ...] = field(default=())


@dataclass(frozen=True)
class Ladder:
    context: BuildContext
    tasks: Tasks
    shard: Shard
    ops: Collection[str]
    can_expand: Callable[[], bool]

    async def settle(self, target: Target) -> LadderResult:
        options = self.tasks.options
        runs_here = target.is_cpu and not why_not_runnable(target)
        if options.check and not runs_here:
            return await self._through_host(target)
        outcome = await self._descend(target, check=options.check)
        verdict = outcome.tried.verdict
        if verdict is not None and verdict.cannot_run:
            return await self._vouch(outcome, await self._descend(baseline_target(), check=True))
        if runs_here and not outcome.tried.failure and options.tuning != "none":
            return await self._tune(outcome, target)
        return outcome

    async def _descend(self, target: Target, *, check: bool, expand: bool = False) -> LadderResult:
        options = self.tasks.options
        rungs = recipes.ladder(target, data_tiling=options.data_tiling, extra=options.compiler_flags)
        attempts: list[Attempt] = []
        failures: list[RecipeResult] = []
        for rung in rungs[: options.max_retries + 1]:
            recipe = (
                rung.model_copy(update={"expand": True, "name": f"{rung.name}, expanded"}) if expand else rung
            )
            tried = await self.tasks.compile(self.shard, target, recipe, check=check)
            if tried.failure is None:
                break
            failures.append(tried)
            attempts.append(
                Attempt(recipe=recipe.name, kind=tried.failure.kind, message=tried.failure.message)
            )
            if tried.failure.in_lowering:
                break
        is_repeatable = all(each.failure and each.failure.is_verdict for each in failures)
        if tried.failure and not expand and self.can_expand():
            expanded = await self._descend(target, check=check, expand=True)
            is_repeatable &= expanded.is_repeatable
            if not expanded.tried.failure:
                return replace(
                    expanded, attempts=(*attempts, *expanded.attempts), is_repeatable=is_repeatable
                )
        checked = (keys.verdict_key(tried.key),) if tried.verdict and not tried.failure else ()
        is_repeatable &= not (tried.verdict and tried.verdict.unchecked)
        return LadderResult(tried, tuple(attempts), is_repeatable=is_repeatable, verdict_keys=checked)

    async def _through_host(self, target: Target) -> LadderResult:
        """Most wrong answers come from IREE's ONNX lowering, which is the same for every target."""
        own, stand_in = await asyncio.gather(self._descend(target, check=False), self._checked_on_a_cpu())
        if stand_in.tried.recipe.expand and not own.tried.recipe.expand:
            own = await self._descend(target, check=False, expand=True)
        elif recipes.CAUTIOUS in stand_in.tried.recipe.name and not own.tried.failure:
            own = await self._as_cautious(own, target)
        return await self._vouch(own, stand_in)

    async def _checked_on_a_cpu(self) -> LadderResult:
        outcome = await self._descend(self.context.host, check=True)
        if outcome.tried.verdict and outcome.tried.verdict.cannot_run:
            return await self._descend(baseline_target(), check=True)
        return outcome

    async def _as_cautious(self, own: LadderResult, target: Target) -> LadderResult:
        """The cautious flags change the lowering too, so the CPU's verdict holds only for code built so."""
        options = self.tasks.options
        cautious = recipes.ladder(target, data_tiling=False, extra=options.compiler_flags)[-1]
        recipe = cautious.model_copy(update={"expand": own.tried.recipe.expand})
        tried = await self.tasks.compile(self.shard, target, recipe, check=False)
        is_repeatable = own.is_repeatable and (tried.failure is None or tried.failure.is_verdict)
        return replace(own, tried=tried, is_repeatable=is_repeatable)

    async def _vouch(self, own: LadderResult, stand_in: LadderResult) -> LadderResult:
        if own.tried.code is None or own.tried.failure:
            return own
        failure: Failure | None = stand_in.tried.failure
        verdict = stand_in.tried.verdict
        if failure is not None:
            # Code that nothing vouches for is split like code that is wrong, until its parts can be checked.
            message = f"in a build for this machine's CPU: {failure.message}"
            verdict = Verdict(failure=failure.model_copy(update={"message": message}))
        return replace(
            own,
            tried=replace(own.tried, verdict=verdict),
            on_host=True,
            is_repeatable=stand_in.is_repeatable and own.is_repeatable,
            verdict_keys=stand_in.verdict_keys,
        )

    async def _tune(self, untuned: LadderResult, target: Target) -> LadderResult:
        options, first = self.tasks.options, untuned.tried
        if options.tuning == "general":
            return untuned
        others = [
            recipe.model_copy(update={"expand": first.recipe.expand})
            for recipe in recipes.candidates(
                target, self.ops, data_tiling=options.data_tiling, extra=options.compiler_flags
            )
            if recipe.flags != first.recipe.flags
        ]
        if options.tuning == "candidates" or not self.context.compiling:
            return replace(
                untuned, candidates=tuple(_candidate(recipe) for recipe in (first.recipe, *others))
            )
        built = await asyncio.gather(*(self.tasks.compile(self.shard, target, r, check=True) for r in others))
        rivals = [first, *(tried for tried in built if tried.has_passed)]
        latencies = await self._timings(rivals, target)
        times = [latency or float("inf") for latency in latencies]
        best = min(range(len(rivals)), key=times.__getitem__)
        winner = rivals[best] if times[best] < times[0] * _WORTH_SWITCHING else first
        return replace(
            untuned,
            tried=winner,
            candidates=tuple(map(_candidate, (tried.recipe for tried in rivals), latencies)),
            is_repeatable=untuned.is_repeatable
            and None not in latencies
            and all(tried.failure is None or tried.failure.is_verdict for tried in built),
        )

    async def _timings(self, rivals: list[RecipeResult], target: Target) -> tuple[float | None, ...]:
        key = keys.tuning_key([tried.key for tried in rivals])
        if known := await self.context.get(key, Timings):
            return known.latencies
        latencies = await self.tasks.measure(self.shard, target, rivals, key)
        if None not in latencies:
            await self.context.put(key, Timings(latencies=latencies))
        return latencies


def _candidate(recipe: Recipe, latency: float | None = None) -> Candidate:
    return Candidate(recipe=recipe.name, flags=recipe.flags, latency=latency)
