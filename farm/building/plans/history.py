"""Notes, for a plan, how its graph was first cut and what became of each shard on the ladder."""

from collections.abc import Sequence

from farm.compiling.ladder import LadderResult
from farm.compiling.runner import estimated_seconds
from farm.compiling.tasks import RecipeResult
from farm_runtime.bundle.sizes import symbols_of
from passes.shapes import Facts
from passes.shards import Shard
from workers.messages.requests import Subject
from workers.planning.plan import FirstCut, ShardHistory, StoredBuild
from workers.planning.protocol.messages import Outcome, WantedShards


def first_cut_of(wanted: WantedShards) -> FirstCut:
    shards = [each.shard for each in wanted.shards]
    convolved = (
        facts for each in wanted.shards if "Conv" in each.ops for facts in each.shard.inputs if facts
    )
    return FirstCut(
        shards=len(shards),
        outside=wanted.outside,
        has_unforeseen_sizes=any(not _symbols(each.outputs) <= _symbols(each.inputs) for each in shards),
        has_dynamic_images=any(
            not dim.isdigit() for facts in convolved if len(facts.shape) > 3 for dim in facts.shape[2:]
        ),
    )


def outcome_of(shard: Shard, tried: RecipeResult) -> Outcome:
    """As much as the planner needs."""
    is_static = all(dim.isdigit() for facts in shard.inputs if facts for dim in facts.shape)
    handles_empty = is_static or bool(tried.verdict and tried.verdict.handles_empty)
    return Outcome.of(tried.code, tried.failure, handles_empty=handles_empty)


def history_of(shard: Shard, result: LadderResult) -> ShardHistory:
    tried = result.tried
    builds = [tried, *filter(None, [result.stand_in])] if _symbols([*shard.inputs, *shard.outputs]) else []
    return ShardHistory(
        code_key=dict(tried.key.ingredients),
        verdict_keys=tuple(dict(key.ingredients) for key in result.verdict_keys),
        recipe=tried.recipe.name,
        flags=tried.recipe.flags,
        uses_kernels=tried.recipe.kernels,
        is_second_best=result.is_second_best,
        verdict=tried.verdict,
        is_verdict_of_host=result.on_host,
        estimated_seconds=estimated_seconds(shard),
        attempts=result.attempts,
        candidates=result.candidates,
        builds=tuple(_build(shard, each) for each in builds),
    )


def _build(shard: Shard, tried: RecipeResult) -> StoredBuild:
    subject = Subject(shard=shard, target=tried.target, recipe=tried.recipe)
    return StoredBuild(code_key=dict(tried.key.ingredients), subject=subject.pack())


def _symbols(tensors: Sequence[Facts | None]) -> set[str]:
    stated = {text for facts in tensors if facts for text in (*facts.shape, *(facts.value or ()))}
    return {name for text in stated if not text.isdigit() for name in symbols_of(text)}
