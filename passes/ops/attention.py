"""Attention as one op, rotary positions, and the embedding that onnxruntime fuses with its norm."""

from collections.abc import Sequence

from passes.ops.caches import grouped_attention
from passes.ops.needs import (
    Needs,
    at_most,
    below,
    equal,
    excess,
    fits,
    multiple,
    single,
    stretches,
    usually_zero,
)
from passes.ops.record import Op, Operands, Shape, contrib
from passes.shapes import Expr
from passes.symbolic.expr import product


def _in_heads(shape: Shape, heads: int) -> Shape:
    """As batch, heads, length and size."""
    return shape if len(shape) == 4 else (shape[0], Expr.of(heads), shape[1], shape[2] // heads)


def _attention(given: Operands) -> Needs:
    counts = [given.attribute(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    (batch, heads, new, size), keys, values = map(_in_heads, given, counts)
    for shape, count in zip(given, counts, strict=False):
        if len(shape) == 3:
            yield from multiple(shape[2], count, "the width")
    yield from at_most(1, new, "it needs at least one query")
    yield from fits(keys, (batch, None, None, size))
    yield from fits(values, keys[:3])
    yield from equal(heads % keys[1], 0, "the heads must be a multiple of those of the keys")
    yield from fits(given[4], (*keys[:2], None, size))
    yield from fits(given[5], (*given[4][:3], values[3]))
    total = sum(given[4][2:3], keys[2])
    yield from stretches(given[3][:-1], (batch, heads, new))
    for length in given[3][-1:]:
        yield from at_most(length, total, "the mask must not be longer than the keys")
    if given.has(6):
        yield from fits(given[6], [batch])
        yield from below(6, total + 1, "length")


def _rotary(given: Operands) -> Needs:
    batch, _, length, size = _in_heads(given[0], heads := given.attribute("num_heads"))
    turned = Expr.of(given.attribute("rotary_embedding_dim") or size)
    if len(given[0]) == 3:
        yield from multiple(given[0][2], heads, "the width")
    yield from at_most(turned, size, "it cannot turn more than a whole head")
    yield from equal(2 * given[1][-1], turned)
    yield from fits(given[2], given[1])
    yield from fits(given[3 if given.has(3) else 1], (batch, length))
    if given.has(3):
        yield from below(3, given[1][0])


def _scores(given: Operands, mask: int, bias: int, scores: Sequence[Expr]) -> Needs:
    batch, heads, new, total = scores
    if len(given[mask]) == 1:
        ends = given[mask][0]
        yield from equal(
            (ends - batch) * (ends - 2 * batch), 0, "the mask needs one or two ends for each row"
        )
    else:
        yield from fits(given[mask], (batch, total) if len(given[mask]) == 2 else (batch, new, total))
    yield from stretches(given[bias][:2], (batch, heads))
    yield from fits(given[bias][2:], (new, total))


def _self_attention(given: Operands, mask: int = 3, past: int = 4, bias: int = 5) -> Needs:
    (batch, new, width), heads, projected = given[0], given.attribute("num_heads"), given[1][1]
    yield from fits(given[1], [width])
    yield from fits(given[2], [projected])
    yield from fits(given[past], (2, batch, heads, None, projected // (3 * heads)))
    yield from _scores(given, mask, bias, (batch, Expr.of(heads), new, sum(given[past][3:4], new)))


def _quantised_attention(given: Operands) -> Needs:
    yield from _self_attention(given, mask=5, past=8, bias=9)
    for of_input, of_weights in ((3, 4), (6, 7)):
        yield from single(given[of_input], f"input {of_input}")
        yield from stretches(given[of_weights], given[1][1:])


def _multi_head_attention(given: Operands) -> Needs:
    (batch, new, width), heads, length = given[0], given.attribute("num_heads"), given[1][-2]
    keys = (batch, length, width) if len(given[1]) == 3 else (batch, heads, length, width // heads)
    valued = _in_heads(given[2], heads)[3]
    yield from fits(given[1], keys)
    yield from fits(given[2], keys[:-1])
    yield from fits(given[3], [2 * width + heads * valued])
    yield from fits(given[6], (batch, heads, None, width // heads))
    yield from fits(given[7], (*given[6][:3], valued))
    yield from _scores(given, 4, 5, (batch, Expr.of(heads), new, sum(given[6][2:3], length)))


def _fused_rotary(given: Operands) -> Needs:
    batch, length, rows = given[0][0], given[0][-2], given[2][0]
    yield from fits(given[3], given[2])
    if turned := given.attribute("rotary_embedding_dim"):
        yield from equal(2 * given[2][1], turned)
    if len(given[1]) == 2:
        yield from fits(given[1], (batch, length))
        yield from below(1, rows)
    else:
        yield from equal(product(given[1]), 1)
        yield from below(1, rows - length + 1, "first position")
    yield from usually_zero(excess(length, rows), "the sequence is longer than the tables")


def _embedding(given: Operands) -> Needs:
    (batch, length), width = given[0], given[2][1]
    for place in (1, 7):
        yield from fits(given[place], (batch, length))
    for place in (3, 4, 5, 6):
        yield from fits(given[place][-1:], [width])
    yield from stretches(given[8][:1], [batch])
    yield from fits(given[8][1:], [length])
    for ids, table in ((0, 2), (1, 4), (8, 3)):
        if given.has(ids):
            yield from below(ids, given[table][0])
    if not given.has(8):
        yield from at_most(length, given[3][0], "the sequence is longer than the table of positions")


_SCORING = ("mask_filter_value", "num_heads", "scale", "unidirectional")

STANDARD = {"Attention": Op(_attention), "RotaryEmbedding": Op(_rotary)}
CONTRIBUTED = {
    "Attention": contrib(
        _self_attention,
        *_SCORING,
        "qkv_hidden_sizes",
        do_rotary=[0],
        past_present_share_buffer=[0],
        rotary_embedding_dim=[0],
    ),
    "EmbedLayerNormalization": contrib(_embedding, "epsilon", mask_index_type=[0, 1]),
    "GroupQueryAttention": contrib(
        grouped_attention,
        *("causal", "do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved"),
        *("scale", "smooth_softmax", "softcap"),
        # These matter only beside operands that are not compiled.
        *("k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon"),
        k_quant_type=["NONE"],
        v_quant_type=["NONE"],
        kv_cache_bit_width=[0],
        qk_output=[0],
        sliding_window_cache=[0],
    ),
    "MultiHeadAttention": contrib(_multi_head_attention, *_SCORING),
    "QAttention": contrib(_quantised_attention, *_SCORING, do_rotary=[0], past_present_share_buffer=[0]),
    "RotaryEmbedding": contrib(
        _fused_rotary, "interleaved", "num_heads", "rotary_embedding_dim", is_packed_batching=[0], scale=[1.0]
    ),
}
