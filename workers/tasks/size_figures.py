"""The memory and the workgroups of a shard's code, once its dynamic dims have sizes."""

from collections.abc import Mapping
from dataclasses import replace

from passes.analyses import Allowances
from passes.runner import PassRunner
from passes.shapes import Facts
from passes.shapes.binding import substituted
from passes.shards import Shard
from workers.inference import infer, open_shard
from workers.iree_backend.link.piece.call_figures import PieceReader
from workers.messages.results import Code, Figures


def figures_at(shard: Shard, code: Code, sizes: Mapping[str, int], allowances: Allowances) -> Figures:
    """Raises ShapeError if the shard cannot take these sizes."""
    bound = replace(shard, inputs=tuple(facts and _bound(facts, sizes) for facts in shard.inputs))
    inferred = infer(bound, *open_shard(bound), allowances, PassRunner())
    shapes = [facts.shape if facts else () for facts in bound.inputs]
    call = PieceReader(code.piece).figures(
        [tuple(int(dim) if dim.isdigit() else None for dim in shape) for shape in shapes]
    )
    return Figures(
        peak_bytes=inferred.peak_bytes,
        arena_bytes=inferred.arena_bytes,
        live_at_peak=inferred.live_at_peak,
        allocated_bytes=call.allocated_bytes,
        kernels=call.counted(code.kernels),
    )


def _bound(facts: Facts, sizes: Mapping[str, int]) -> Facts:
    shape = tuple(substituted(dim, sizes) for dim in facts.shape)
    return Facts(facts.dtype, shape, facts.value and tuple(substituted(each, sizes) for each in facts.value))
