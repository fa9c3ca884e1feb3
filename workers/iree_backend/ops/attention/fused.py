"""The fused ops of encoders: attention and embeddings, as the plain ops that torch would write."""

import numpy as np
import onnx_ir as ir

from workers.iree_backend.mlir.elements import FLOAT, INT32, INT64
from workers.iree_backend.ops.attention.heads import (
    columns,
    join_heads,
    rows_at,
    score_scale,
    split_heads,
    width_of,
)
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Composite, FunctionBody, Replacement, RewriteSite
from workers.iree_backend.ways.site import Site

_LOWEST = float(np.finfo(np.float32).min)


def _is_unmasked(site: RewriteSite, mask: ir.Value, q: ir.Value, k: ir.Value) -> ir.Value:
    """A mask of one dim has each row's end, and may go on with each row's start."""
    op, rank = site.op, site.rank(mask)
    if rank > 1:
        return op("Greater", op("Unsqueeze", mask, [1, 2] if rank == 2 else [1]), 0)
    keys, bounds, batch = site.counting(site.size(k, 2)), site.cast(mask, INT64), site.size(q, 0)
    if site.symbolic(mask)[0] == site.symbolic(q)[0]:
        return op("Less", keys, site.along(bounds, 0, 4))
    rows = site.counting(batch)
    ends, starts = (site.along(rows_at(site, bounds, at), 0, 4) for at in (rows, op("Add", rows, batch)))
    starts = op("Where", op("Greater", site.size(mask, 0), batch), starts, 0)
    return op("And", op("Less", keys, ends), op("GreaterOrEqual", keys, starts))


def _attended(
    site: RewriteSite,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    earlier: ir.Value,
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    """`earlier` of the keys were in the cache."""
    op, added = site.op, None
    if mask is not None:
        hidden = site.constant(site.attribute("mask_filter_value", -10000.0), FLOAT)
        added = op("Where", _is_unmasked(site, mask, q, k), 0, hidden)
    if site.attribute("unidirectional"):
        at = site.positions(q, 2)
        # onnxruntime lets the last query see every key, also where the keys outnumber the queries.
        is_last = op("Equal", op("Add", at, 1), site.size(q, 2))
        last = op("Where", is_last, site.size(k, 2), op("Add", at, earlier))
        is_seen = op("LessOrEqual", site.counting(site.size(k, 2)), last)
        added = op("Where", is_seen, site.constant(0, FLOAT) if added is None else added, _LOWEST)
    if bias is not None:
        added = bias if added is None else op("Add", added, bias)
    scores = op("Mul", op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2])), score_scale(site, q))
    weights = op("Softmax", scores if added is None else op("Add", scores, added), axis=-1)
    return join_heads(site, op("MatMul", weights, v))


def _self_attention(
    site: RewriteSite,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None,
) -> Replacement:
    op, heads = site.op, site.attribute("num_heads")
    ends = np.cumsum([0, *site.attribute("qkv_hidden_sizes", [width_of(site, projected) // 3] * 3)]).tolist()
    q, k, v = (split_heads(site, columns(site, projected, *ends[at : at + 2]), heads) for at in range(3))
    if past is not None:
        k, v = (
            op("Concat", op("Gather", past, site.constant(at)), new, axis=2) for at, new in enumerate((k, v))
        )
    y = _attended(site, q, k, v, site.constant([0]) if past is None else site.size(past, 3), mask, bias)
    return y, op("Concat", *(op("Unsqueeze", each, [0]) for each in (k, v)), axis=0) if site.wants(
        1
    ) else None


def _attention(site: RewriteSite) -> Replacement:
    projected = site.op("Add", site.op("MatMul", site[0], site[1]), site[2])
    return _self_attention(site, projected, *map(site.optional, (3, 4, 5)))


def _quantised_attention(site: RewriteSite) -> Replacement:
    op = site.op
    sums = op("MatMulInteger", site[0], site[1], site.optional(6), site.optional(7))
    projected = op("Add", op("Mul", site.cast(sums, FLOAT), op("Mul", site[3], site[4])), site[2])
    return _self_attention(site, projected, site.optional(5), site.optional(8), None)


def _multi_head_attention(site: RewriteSite) -> Replacement:
    """Keys and values that come in heads have had their bias added before."""
    op, heads, start, parts = site.op, site.attribute("num_heads"), 0, []
    for part in (site[0], site[1], site[2]):
        if site.rank(part) == 3:
            end = start + width_of(site, part)
            biased = op("Add", part, columns(site, site[3], start, end)) if site.has(3) else part
            part, start = split_heads(site, biased, heads), end
        parts.append(part)
    (q, k, v), earlier = parts, site.constant([0])
    if site.has(6):
        k, v, earlier = (
            op("Concat", site[6], k, axis=2),
            op("Concat", site[7], v, axis=2),
            site.size(site[6], 2),
        )
    return _attended(site, q, k, v, earlier, site.optional(4), site.optional(5)), k, v


def _embedding(site: RewriteSite) -> Replacement:
    op, ids, positions = site.op, site[0], site.optional(8)
    positions = site.counting(site.size(ids, 1)) if positions is None else positions
    total = op("Add", rows_at(site, site[2], ids), rows_at(site, site[3], positions))
    if site.has(1):
        total = op("Add", total, rows_at(site, site[4], site[1]))
    normal = op(
        "LayerNormalization", total, site[5], site[6], axis=-1, epsilon=site.attribute("epsilon", 1e-12)
    )
    if not site.wants(1):
        return normal, None, total
    ones = site.cast(op("Equal", site[7], 1), INT32) if site.has(7) else op("Mul", ids, 0)
    return normal, site.reduce("ReduceSum", ones, [1], keepdims=0), total


def _attention_refusal(site: Site) -> str | None:
    mask, past = (5, 8) if site.node.op_type == "QAttention" else (3, 4)
    return first_lacking(
        site,
        {
            "a present cache but no past one": site.wants(1) and not site.has(past),
            "a mask of four dims": len(site.dims_at(mask)) > 3,
            "no bias": not site.has(2),
            "results other than float32": site.dtype(site.result) != FLOAT,
            "weights whose shape is not static": site.is_dynamic(1),
        },
    )


def _multi_head_refusal(site: Site) -> str | None:
    ranks = [len(site.dims_at(place)) for place in range(3)]
    return first_lacking(
        site,
        {
            "packed operands": ranks not in ([3, 3, 3], [3, 4, 4]),
            "keys in heads beside a cache": ranks[1] == 4 and (site.has(6) or site.wants(1, 2)),
            "a cache of a fixed length": site.has(8, 9),
            "half of a cache": site.has(6) != site.has(7) or (site.has(6) and len(site.node.outputs) < 3),
            "its scores as an output": site.wants(3),
            "results other than float32": site.dtype(site.result) != FLOAT,
            "a head size that is not static": site.is_dynamic(0, 1, 2)
            or site.is_dynamic(1, dims=slice(1, ranks[1] - 2)),
        },
    )


ENTRIES = {
    "Attention": Entry(FunctionBody(), Iree()),
    "RotaryEmbedding": Entry(FunctionBody(), Iree()),
    "com.microsoft::Attention": Entry(Composite(_attention), refusal=_attention_refusal),
    "com.microsoft::EmbedLayerNormalization": Entry(Composite(_embedding)),
    "com.microsoft::MultiHeadAttention": Entry(Composite(_multi_head_attention), refusal=_multi_head_refusal),
    "com.microsoft::QAttention": Entry(Composite(_quantised_attention), refusal=_attention_refusal),
}
