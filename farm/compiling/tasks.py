"""One compile, check or timing of a shard: looked up in the cache, or else sent to a worker and recorded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.ledger import shard_id
from farm.compiling.memo import Lookup
from farm.dispatch.dispatcher import Done, OutOfMemoryError, Work
from farm.events import Notice
from farm.manifest import Job
from farm.manifest.options import Options
from farm.reporting.report import CoreRecord
from farm_runtime.bundle.target import Target
from passes.analyses import Allowances
from passes.shapes import Facts
from passes.shards import Shard
from workers.messages.requests import Limits, Recipe, Request, Subject
from workers.messages.results import AtSize, Code, Compiled, Failure, Result, SetupError, Verdict

_SECONDS_TO_START = 0.8
_SECONDS_PER_NODE = 0.05
_SECONDS_PER_WEIGHT = 2e-8
_SECONDS_PER_RESULT = 4e-7
"""The check makes up each weight once, and computes and compares each element of the results several times."""
_TRIES_IF_INTERRUPTED = 2
_TIMED_STEPS = 12
"""A task has this many steps, each with the shard's time limit of its own."""


@dataclass(frozen=True)
class RecipeResult:
    """One recipe on one shard. With no code and no failure, it is yet to be compiled."""

    target: Target
    recipe: Recipe
    key: Key
    compiled: Compiled | None
    verdict: Verdict | None

    @property
    def code(self) -> Code | None:
        return self.compiled.code if self.compiled else None

    @property
    def failure(self) -> Failure | None:
        return (self.compiled and self.compiled.failure) or (self.verdict and self.verdict.objection) or None

    @property
    def is_repeatable(self) -> bool:
        return all(answer.is_repeatable for answer in (self.compiled, self.verdict) if answer)

    @property
    def has_passed(self) -> bool:
        return self.verdict is not None and not self.verdict.objection and not self.verdict.cannot_run


def _failures(result: Result) -> list[Failure]:
    answers = (result.compiled, result.verdict, *result.at_sizes)
    return [each.failure for each in answers if each and each.failure]


def estimated_seconds(shard: Shard) -> float:
    checking = _SECONDS_PER_WEIGHT * _elements(shard.parameters) + _SECONDS_PER_RESULT * _elements(
        shard.outputs
    )
    return _SECONDS_TO_START + _SECONDS_PER_NODE * shard.nodes + checking


def _elements(tensors: Sequence[Facts | None]) -> int:
    """A dynamic dim counts as 1: it is checked at small sizes."""
    return sum(math.prod(int(dim) for dim in facts.shape if dim.isdigit()) for facts in tensors if facts)


def allowances(options: Options) -> Allowances:
    usual = Allowances()
    rate = usual.sampling_rate if options.analysis_sampling_rate is None else options.analysis_sampling_rate
    return Allowances(rate, {**usual.by_pass, **{str(k): v for k, v in options.analysis_allowances.items()}})


@dataclass
class Tasks:
    context: BuildContext
    job: Job
    dumps: dict[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    """The workers' IR dumps, by shard and recipe."""
    _toolchains: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict)

    @property
    def options(self) -> Options:
        return self.job.options

    async def compile(self, shard: Shard, target: Target, recipe: Recipe, *, check: bool) -> RecipeResult:
        """Raises SetupError if the job's compiler or flags can compile nothing."""
        key = keys.code_key(shard, target, recipe, self.options, self._toolchain(target))
        lookups: dict[str, Lookup[Any]] = {"code": Lookup(key, Compiled, lambda each: each.is_repeatable)}
        if check:
            lookups["verdict"] = Lookup(keys.verdict_key(key), Verdict, lambda each: each.is_repeatable)

        async def make(found: Mapping[str, Any]) -> dict[str, Any]:
            known: Compiled | None = found.get("code")
            if not self.context.compiling or (known and known.failure):
                return {}
            wanted = {"code": known and known.code, "check": check}
            result = await self._build(self._request(shard, target, recipe, key).model_copy(update=wanted))
            answers = {"code": result.compiled, "verdict": result.verdict}
            return {name: answers[name] for name in lookups if answers[name]}

        # The dispatcher joins equal work itself, so that the scheduler knows of every job that waits for it.
        afresh = self.options.dump_pass_ir and self.context.compiling
        got = await self.context.memo.several(lookups, make, afresh=afresh, waits=False)
        compiled = got.get("code")
        return RecipeResult(
            target, recipe, key, compiled, got.get("verdict") if compiled and compiled.code else None
        )

    async def _build(self, request: Request) -> Result:
        """Compiles unless the request has code, and checks if it says so."""
        shard, result = request.shard, await self._insist(request, "check" if request.code else "compile")
        if result.compiled:
            self.context.ledger.compiled.add(shard_id(shard.digest, request.target.flags))
            self.dumps[f"shard-{shard.digest[:12]}-{request.recipe.name}"] = result.dumps
        for failure in _failures(result):
            if failure.owner in ("machine", "farm"):
                self._warn(shard, failure)
        return result

    def _toolchain(self, target: Target) -> dict[str, str]:
        if target.flags not in self._toolchains:
            self._toolchains[target.flags] = keys.toolchain(self.options, target)
        return self._toolchains[target.flags]

    def _warn(self, shard: Shard, failure: Failure) -> None:
        """Once for each job and kind: the ladder and the bisection meet one fault many times."""
        if self.context.is_news(self.job.name, failure.kind):
            message = (
                f"{self.job.name}: shard {shard.digest[:12]}: {failure.describe()}. It is built in another way, or"
                " else falls back to onnxruntime. This is not cached, so the next build tries again"
            )
            self.context.listener(Notice(message, is_warning=True))

    async def at_sizes(
        self, subject: Subject, code: Code, key: Key, sizes: Sequence[dict[str, int]], *, check: bool
    ) -> tuple[AtSize, ...]:
        """Checks code that has passed at each of these sizes too, and gives its figures. `key` names the task."""
        wanted = {"code": code, "sizes": tuple(sizes), "check": check}
        request = self._request(subject.shard, subject.target, subject.recipe, key).model_copy(update=wanted)
        result = await self._insist(request, "check")
        return result.at_sizes or (AtSize(verdict=result.verdict),) * len(sizes)

    async def time_whole(
        self, shard: Shard, target: Target, rivals: Sequence[RecipeResult]
    ) -> tuple[float | None, ...]:
        """Seconds for one call of each, or None where it could not be timed."""
        return (await self._time(shard, target, rivals, by_kernel=False)).latencies or (None,) * len(rivals)

    async def time_kernels(
        self, shard: Shard, target: Target, rivals: Sequence[RecipeResult]
    ) -> tuple[dict[str, float] | None, ...]:
        """The same for each one's tunable kernels, by signature."""
        return (await self._time(shard, target, rivals, by_kernel=True)).kernel_seconds or (None,) * len(
            rivals
        )

    async def _time(
        self, shard: Shard, target: Target, rivals: Sequence[RecipeResult], *, by_kernel: bool
    ) -> Result:
        recipe = Recipe(name="each kernel" if by_kernel else "all candidates", flags=())
        name = Key("timing", {recipe.name: " ".join(tried.key.digest for tried in rivals)})
        timed = {"rivals": tuple(tried.code for tried in rivals), "by_kernel": by_kernel}
        result = await self._run(
            self._request(shard, target, recipe, name).model_copy(update=timed), "measure"
        )
        if result.verdict and result.verdict.failure:
            self._warn(shard, result.verdict.failure)
        return result

    def _request(self, shard: Shard, target: Target, recipe: Recipe, key: Key) -> Request:
        options = self.options
        return Request(
            shard=shard,
            target=target,
            recipe=recipe,
            key=key.digest,
            compiler=options.compiler,
            user_flags=options.compiler_flags,
            toolchain=self._toolchain(target),
            allowances=allowances(options),
            limits=Limits(options.shard_time_limit, options.shard_memory_limit),
            dump=options.dump_pass_ir,
        )

    async def _insist(self, request: Request, task: Literal["compile", "check"]) -> Result:
        for _ in range(_TRIES_IF_INTERRUPTED):
            result = await self._run(request, task)
            if not any(failure.kind == "interrupted" for failure in _failures(result)):
                break
        return result

    async def _run(
        self, request: Request, task: Literal["compile", "check", "measure"], *, alone: bool = False
    ) -> Result:
        """A task that outgrows its slot's share of the memory runs once more, with a node to itself."""
        shard = request.shard
        work = Work(
            name=f"{task} {request.key} {request.check} {request.dump} {request.limits} {request.compiler} {alone}",
            label=f"{task} {shard.digest[:8]} ({shard.nodes} nodes, {request.target.name}, {request.recipe.name})",
            request=request.pack(),
            cost=estimated_seconds(shard),
            seconds=request.limits.seconds * (_TIMED_STEPS + len(request.rivals) + len(request.sizes)) + 120,
            step_seconds=request.limits.seconds,
            alone=alone or task == "measure",
        )
        try:
            done = await self.context.dispatcher.run(self.job.name, work)
        except OutOfMemoryError as error:
            return request.failed(Failure(kind="out_of_memory", message=str(error)))
        if done.result.bad_setup:
            raise SetupError(done.result.bad_setup)
        if done.claim():
            self._record(request, task, done)
        lacked_memory = any(failure.kind == "out_of_memory" for failure in _failures(done.result))
        if lacked_memory and done.share < 1 and request.limits.memory_bytes is None:
            return await self._run(request, task, alone=True)
        return done.result

    def _record(self, request: Request, task: Literal["compile", "check", "measure"], done: Done) -> None:
        result = done.result
        assert result.usage is not None
        code = result.compiled.code if result.compiled else request.code
        widths = [kernel.workgroups for kernel in (code.kernels if code else ()) if kernel.workgroups]
        record = CoreRecord(
            job=self.job.name,
            shard=request.shard.digest,
            target=request.target.name,
            recipe=request.recipe.name,
            task=task,
            slot=done.slot,
            **dict(result.usage),
            least_workgroups=min(widths, default=None),
            most_workgroups=max(widths, default=None),
            pass_times=result.pass_times,
        )
        self.context.ledger.add(record, result.compiler_times, self.options.record_core)
