"""What a job asks for one shard: a compile, a check at given sizes, or a timing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.manifest import Job
from farm.manifest.options import Options
from farm_runtime.bundle.target import Target
from passes.analyses import Allowances
from passes.shards import Shard
from workers.messages.requests import Limits, Recipe, Request, Subject
from workers.messages.results import AtSize, Code, Compiled, Failure, Result, Verdict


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

    def key(self, shard: Shard, target: Target, recipe: Recipe) -> Key:
        return keys.code_key(shard, target, recipe, self.options, self._toolchain(target))

    async def compile(self, shard: Shard, target: Target, recipe: Recipe, *, check: bool) -> RecipeResult:
        """Raises SetupError if the job's compiler or flags can compile nothing."""
        key = self.key(shard, target, recipe)
        request = self._request(shard, target, recipe, key, check=check)
        result = await self.context.shards.compile(self.job, key, request)
        if result.dumps:
            self.dumps[f"shard-{shard.digest[:12]}-{recipe.name}"] = result.dumps
        return RecipeResult(target, recipe, key, result.compiled, result.verdict)

    def _toolchain(self, target: Target) -> dict[str, str]:
        if target.flags not in self._toolchains:
            self._toolchains[target.flags] = keys.toolchain(self.options, target)
        return self._toolchains[target.flags]

    async def at_sizes(
        self, subject: Subject, code: Code, key: Key, sizes: Sequence[dict[str, int]], *, check: bool
    ) -> tuple[AtSize, ...]:
        """Checks code that has passed at each of these sizes too, and gives its figures. `key` names the task."""
        wanted = {"code": code, "sizes": tuple(sizes), "check": check}
        request = self._request(subject.shard, subject.target, subject.recipe, key, **wanted)
        result = await self.context.shards.run(self.job, request)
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
        return await self.context.shards.run(self.job, self._request(shard, target, recipe, name, **timed))

    def _request(self, shard: Shard, target: Target, recipe: Recipe, key: Key, **more: object) -> Request:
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
        ).model_copy(update=more)
