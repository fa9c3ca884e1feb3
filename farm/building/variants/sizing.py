"""Derives variants from one plan whose dims are dynamic, and has its code checked at the sizes of each."""

import asyncio
from collections.abc import Mapping, Sequence

from farm.building.variants.families import NeedsStatic
from farm.building.variants.size_checks import SizeChecks, Sizes
from farm.compiling.context import BuildContext
from farm.events import Notice
from farm.manifest import Job
from workers.messages.results import AtSize, Code, Figures, Verdict
from workers.planning.plan import Plan, ShardHistory
from workers.planning.sizing.binding import Binding, UnfitSizesError

_Call = tuple[str, Sizes]
"""A shard's digest, and the sizes that one use of it gets."""


async def at_sizes(
    context: BuildContext, job: Job, plan: Plan, members: Sequence[Mapping[str, int]]
) -> list[Plan | NeedsStatic]:
    """One for each of these dims. What becomes of one does not depend on the others."""
    bindings = [_binding(plan, dims) for dims in members]
    wanted: dict[str, dict[Sizes, None]] = {}
    for binding in bindings:
        for shard, sizes in filter(None, _calls(plan, binding) if isinstance(binding, Binding) else ()):
            wanted.setdefault(shard, {})[sizes] = None
    async with asyncio.TaskGroup() as group:
        checking = {
            shard: group.create_task(
                SizeChecks(context, job, plan.histories[shard], plan.codes[shard]).at(list(sizes))
            )
            for shard, sizes in wanted.items()
            if shard in plan.codes
        }
    answers = {
        (shard, sizes): each for shard, task in checking.items() for sizes, each in task.result().items()
    }
    for (shard, _), answer in answers.items():
        if answer.failure and context.is_news(job.name, "at sizes", answer.failure.kind):
            message = f"shard {shard[:12]}: {answer.failure.describe()}. Those sizes get static code"
            context.listener(Notice(f"{job.name}: {message}", is_warning=True))
    return [_derived(plan, each, answers) if isinstance(each, Binding) else each for each in bindings]


def _binding(plan: Plan, dims: Mapping[str, int]) -> Binding | NeedsStatic:
    try:
        return Binding(plan, dims)
    except UnfitSizesError as error:
        return NeedsStatic(f"the shared code cannot take these sizes: {error}")


def _calls(plan: Plan, binding: Binding) -> list[_Call | None]:
    """For each step. None if no size of its code depends on the dims."""

    def call(shard: str, sizes: Mapping[str, int]) -> _Call | None:
        return (shard, tuple(sorted(sizes.items()))) if sizes else None

    return [call(step.shard, binding.sizes_in(notes)) for step, notes in plan.steps()]


def _derived(plan: Plan, binding: Binding, answers: Mapping[_Call, AtSize]) -> Plan | NeedsStatic:
    """In `farm plan`, the answers that a build would get are missing."""
    calls = _calls(plan, binding)
    histories, codes = dict(plan.histories), dict(plan.codes)
    own = [(call[0], answers.get(call)) for call in dict.fromkeys(calls) if call]
    # A shard that is used at several sizes is reported at the largest.
    for shard, answer in sorted(own, key=lambda pair: _peak(pair[1])):
        if answer and (cause := _why_unfit(answer)):
            return NeedsStatic(f"shard {shard[:12]} {cause}")
        histories[shard] = _checked(plan.histories[shard], answer)
        if answer and answer.figures:
            codes[shard] = _measured(plan.codes[shard], answer.figures)
    usual = {shard: Figures.of(code) for shard, code in plan.codes.items()}
    figures = [
        answers[call].figures if call and call in answers else usual.get(step.shard)
        for step, call in zip(plan.program.steps, calls, strict=True)
    ]
    return binding.plan(figures).model_copy(update={"histories": histories, "codes": codes})


def _why_unfit(answer: AtSize) -> str | None:
    verdict, figures = answer.verdict, answer.figures
    if verdict and (cause := verdict.failure.describe() if verdict.failure else verdict.unchecked):
        return f"did not pass its check at these sizes: {cause}"
    if figures and figures.peak_bytes is not None and figures.allocated_bytes is None:
        return "works out its sizes in kernels, so only a run could tell what it allocates"
    return None


def _peak(answer: AtSize | None) -> int:
    return (answer and answer.figures and answer.figures.peak_bytes) or 0


def _checked(history: ShardHistory, answer: AtSize | None) -> ShardHistory:
    if history.verdict is None:
        return history
    if answer is None or answer.verdict is None:
        return history.model_copy(update={"verdict": Verdict(unchecked="not checked at these sizes yet")})
    verdict = history.verdict.model_copy(update={"narrowing_error": answer.verdict.narrowing_error})
    return history.model_copy(update={"verdict": verdict})


def _measured(code: Code, figures: Figures) -> Code:
    inferred = code.inferred.model_copy(
        update={
            "peak_bytes": figures.peak_bytes,
            "arena_bytes": figures.arena_bytes,
            "live_at_peak": figures.live_at_peak,
        }
    )
    return code.model_copy(
        update={"inferred": inferred, "allocated_bytes": figures.allocated_bytes, "kernels": figures.kernels}
    )
