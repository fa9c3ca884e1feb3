"""Notes, for a stored plan, what became of a shard on the ladder."""

from farm.building.plans.stored_plan import ShardHistory, StoredBuild, StoredKey, symbols_in
from farm.compiling.ladder import LadderResult
from farm.compiling.tasks import RecipeResult, estimated_seconds
from passes.shards import Shard
from workers.messages.requests import Subject


def history_of(shard: Shard, outcome: LadderResult) -> ShardHistory:
    tried = outcome.tried
    is_static = all(dim.isdigit() for facts in shard.inputs if facts for dim in facts.shape)
    builds = [tried, *filter(None, [outcome.stand_in])]
    has_symbols = bool(symbols_in([*shard.inputs, *shard.outputs]))
    return ShardHistory(
        code_key=StoredKey.of(tried.key),
        verdict_keys=tuple(map(StoredKey.of, outcome.verdict_keys)),
        recipe=tried.recipe.name,
        flags=tried.recipe.flags,
        handles_empty=is_static or bool(tried.verdict and tried.verdict.handles_empty),
        uses_kernels=tried.recipe.kernels,
        is_second_best=outcome.is_second_best,
        verdict=tried.verdict,
        is_verdict_of_host=outcome.on_host,
        estimated_seconds=estimated_seconds(shard),
        failed=tuple((each.recipe, each.kind, each.message) for each in outcome.attempts),
        rivals=tuple((each.recipe, each.flags, each.latency) for each in outcome.candidates),
        builds=tuple(_build(shard, each) for each in builds if has_symbols),
    )


def _build(shard: Shard, tried: RecipeResult) -> StoredBuild:
    subject = Subject(shard=shard, target=tried.target, recipe=tried.recipe)
    return StoredBuild(code_key=StoredKey.of(tried.key), subject=subject.pack())
