"""ONNX's Attention, and those of onnxruntime's that take a mask."""

from collections.abc import Sequence

from passes.ops.products import WEIGHT_AND_BIAS, matrix_terms
from passes.ops.record.needs import Needs, at_most, below, equal, fits, multiple, single, stretches
from passes.ops.record.op import LAYER_COST, MICROSOFT, Op, takes
from passes.ops.record.roles import Kind, Role, RoleRule
from passes.ops.record.signatures import Places, Signature
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView, Shape
from passes.symbolic.expr import Expr
from passes.symbolic.info import Output


def in_heads(shape: Shape, heads: int) -> Shape:
    """As batch, heads, length and size."""
    return shape if len(shape) == 4 else (shape[0], Expr.of(heads), shape[1], shape[2] // heads)


def _attention_shape(view: NodeView) -> list[Output]:
    query, key, value = (view.shape(index, min_rank=3) for index in range(3))
    batch = query[0]
    if len(query) == 3:
        heads, groups = Expr.of(view.required("q_num_heads")), Expr.of(view.required("kv_num_heads"))
        key_size, value_size = key[2] // groups, value[2] // groups
        output = [batch, query[1], heads * value_size]
    else:
        heads, groups, key_size, value_size = query[1], key[1], key[-1], value[-1]
        output = [*query[:3], value_size]
    length = key[-2] + view.shape(4, min_rank=4)[2] if view.has(4) else key[-2]
    return [
        Output(view.dtype(), output),
        Output(view.dtype(), [batch, groups, length, key_size]),
        Output(view.dtype(2), [batch, groups, length, value_size]),
        Output(view.dtype(), [batch, heads, query[-2], length]),
    ]


def _attention_needs(view: NodeView) -> Needs:
    """Heads, masks and a cache that fit the queries."""
    counts = [view.attribute(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    (batch, heads, new, size), keys, values = map(in_heads, view, counts)
    for shape, count in zip(view, counts, strict=False):
        if len(shape) == 3:
            yield from multiple(shape[2], count, "the width")
    yield from at_most(1, new, "it needs at least one query")
    yield from fits(keys, (batch, None, None, size))
    yield from fits(values, keys[:3])
    yield from equal(heads % keys[1], 0, "the heads must be a multiple of those of the keys")
    yield from fits(view[4], (*keys[:2], None, size))
    yield from fits(view[5], (*view[4][:3], values[3]))
    total = sum(view[4][2:3], keys[2])
    yield from stretches(view[3][:-1], (batch, heads, new))
    for length in view[3][-1:]:
        yield from at_most(length, total, "the mask must not be longer than the keys")
    if view.has(6):
        yield from fits(view[6], [batch])
        yield from below(6, total + 1, "length")


def _self_attention_shape(view: NodeView) -> list[Output]:
    batch, length = view.shape(min_rank=3)[:2]
    quantised = view.op == "QAttention"
    widths = view.attribute("qkv_hidden_sizes")
    dtype = view.dtype(2 if quantised else 0)
    output = Output(dtype, [batch, length, widths[-1] if widths else view.shape(1, min_rank=2)[1] // 3])
    if not view.has(past := 8 if quantised else 4):
        return [output, Output(dtype, [None] * 5)]
    present = list(view.shape(past, min_rank=5))
    if not view.attribute("past_present_share_buffer"):
        present[3] += length
    return [output, Output(dtype, present)]


def _self_attention_needs(view: NodeView, mask: int = 3, past: int = 4, bias: int = 5) -> Needs:
    """Heads, masks and a cache that fit the queries."""
    (batch, new, width), heads, projected = view[0], view.attribute("num_heads"), view[1][1]
    yield from fits(view[1], [width])
    yield from fits(view[2], [projected])
    yield from fits(view[past], (2, batch, heads, None, projected // (3 * heads)))
    yield from _score_needs(view, mask, bias, (batch, Expr.of(heads), new, sum(view[past][3:4], new)))


def _quantised_needs(view: NodeView) -> Needs:
    """Heads, masks and a cache that fit the queries."""
    yield from _self_attention_needs(view, mask=5, past=8, bias=9)
    # Empty tensors go to onnxruntime, which ends the process on this.
    yield from at_most(1, view[0][0], "the batch must not be empty")
    for of_input, of_weights in ((3, 4), (6, 7)):
        yield from single(view[of_input], f"input {of_input}")
        yield from stretches(view[of_weights], view[1][1:])


def _multi_head_shape(view: NodeView) -> list[Output]:
    query, heads = view.shape(min_rank=3), view.required("num_heads")
    width = query[2] if len(query) == 3 else query[2] * query[-1]
    if view.has(2):
        value = view.shape(2, min_rank=3)
        width = value[2] if len(value) == 3 else value[1] * value[3]
    length = None
    if view.has(1) and len(key := view.shape(1)) == 3 and not view.has(8):
        length = key[1] + view.shape(6, min_rank=4)[2] if view.has(6) else key[1]
    elif view.has(1) and len(key) == 4 and not view.has(6):
        length = key[2]
    key_size = query[2] // heads if len(query) == 3 else query[-1]
    return [
        Output(view.dtype(), [*query[:2], width]),
        Output(view.dtype(), [query[0], heads, length, key_size]),
        Output(view.dtype(), [query[0], heads, length, width // heads]),
    ]


def _multi_head_needs(view: NodeView) -> Needs:
    """Heads, masks and a cache that fit the queries."""
    (batch, new, width), heads, length = view[0], view.attribute("num_heads"), view[1][-2]
    keys = (batch, length, width) if len(view[1]) == 3 else (batch, heads, length, width // heads)
    valued = in_heads(view[2], heads)[3]
    yield from fits(view[1], keys)
    yield from fits(view[2], keys[:-1])
    yield from fits(view[3], [2 * width + heads * valued])
    yield from fits(view[6], (batch, heads, None, width // heads))
    yield from fits(view[7], (*view[6][:3], valued))
    yield from _score_needs(view, 4, 5, (batch, Expr.of(heads), new, sum(view[6][2:3], length)))


def _score_needs(view: NodeView, mask: int, bias: int, scores: Sequence[Expr]) -> Needs:
    batch, heads, new, total = scores
    if len(view[mask]) == 1:
        ends = view[mask][0]
        yield from equal(
            (ends - batch) * (ends - 2 * batch), 0, "the mask needs one or two ends for each row"
        )
        yield from below(mask, total + 1, "length")
    else:
        yield from fits(view[mask], (batch, total) if len(view[mask]) == 2 else (batch, new, total))
    yield from stretches(view[bias][:2], (batch, heads))
    yield from fits(view[bias][2:], (new, total))


def mask_at(place: int) -> dict[int, RoleRule]:
    """A mask of one dim holds lengths, and any other holds zeros and ones."""
    return {place: lambda view: Role(Kind.LABEL, (view[0][1] + 1 if len(view[place]) == 1 else Expr.of(2),))}


_SCORING = takes("mask_filter_value", "num_heads", "scale", "unidirectional")
_PROJECTING = _SCORING | takes(do_rotary=[0], past_present_share_buffer=[0])

RECORDS = (
    Op("Attention", _attention_shape, _attention_needs, T.ATTENDS | T.AMPLIFIES, cost=LAYER_COST, factors=3),
    Op(
        "Attention",
        _self_attention_shape,
        _self_attention_needs,
        T.PROJECTS | T.ATTENDS | T.AMPLIFIES | T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes=_PROJECTING | takes("qkv_hidden_sizes", rotary_embedding_dim=[0]),
        values={**mask_at(3), **WEIGHT_AND_BIAS},
        cost=LAYER_COST,
        terms=matrix_terms,
        factors=3,
    ),
    Op(
        "QAttention",
        _self_attention_shape,
        _quantised_needs,
        T.ATTENDS,
        domain=MICROSOFT,
        attributes=_PROJECTING,
        values=mask_at(5),
        signature=Signature((Places(0, 3, 6), Places(1, 4, 7)), is_product=True),
        cost=LAYER_COST,
        terms=matrix_terms,
    ),
    Op(
        "MultiHeadAttention",
        _multi_head_shape,
        _multi_head_needs,
        T.ATTENDS | T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes=_SCORING,
        values=mask_at(4),
        cost=LAYER_COST,
    ),
)
