"""Ops that tell tokens their positions."""

from passes.ops.attention.scoring import in_heads, mask_at
from passes.ops.record.needs import (
    Needs,
    at_most,
    below,
    equal,
    exactly,
    excess,
    fits,
    multiple,
    stretches,
    usually_zero,
)
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, like_first, takes
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import DT, Output


def _rotary_needs(view: NodeView) -> Needs:
    """Positions within the tables."""
    batch, _, length, size = in_heads(view[0], heads := view.attribute("num_heads"))
    turned = Expr.of(view.attribute("rotary_embedding_dim") or size)
    if len(view[0]) == 3:
        yield from multiple(view[0][2], heads, "the width")
    yield from at_most(turned, size, "it cannot turn more than a whole head")
    yield from equal(2 * view[1][-1], turned)
    yield from fits(view[2], view[1])
    yield from fits(view[3 if view.has(3) else 1], (batch, length))
    if view.has(3):
        yield from below(3, view[1][0])


def _fused_rotary_needs(view: NodeView) -> Needs:
    """Positions within the tables."""
    batch, length, rows = view[0][0], view[0][-2], view[2][0]
    yield from fits(view[3], view[2])
    if turned := view.attribute("rotary_embedding_dim"):
        yield from equal(2 * view[2][1], turned)
    if len(view[1]) == 2:
        yield from fits(view[1], (batch, length))
        yield from below(1, rows)
    else:
        yield from equal(product(view[1]), 1)
        yield from below(1, rows - length + 1, "first position")
    yield from usually_zero(excess(length, rows), "the sequence is longer than the tables")


def _multimodal_rotary_needs(view: NodeView) -> Needs:
    """Three positions for each token, within tables that have a column for each pair of the sections."""
    batch, _, length, size = in_heads(view[0], heads := view.attribute("num_heads"))
    turned, sections = Expr.of(view.attribute("rotary_embedding_dim") or size), view.required("mrope_section")
    if len(view[0]) == 3:
        yield from multiple(view[0][2], heads, "the width")
    yield from at_most(turned, size, "it cannot turn more than a whole head")
    yield from equal(len(sections) * (min(sections) >= 0), 3, "it needs three sections")
    yield from equal(2 * sum(sections), turned)
    yield from exactly(view, 1, (3, batch, length))
    for place in (2, 3):
        yield from exactly(view, place, (view[2][0], sum(sections)))
    yield from at_most(length, view[2][0], "the sequence is longer than the tables")
    yield from below(1, view[2][0], "position")


def _embedding_shape(view: NodeView) -> list[Output]:
    ids = view.shape(min_rank=2)
    embedded = Output(view.dtype(2), [*ids, view.shape(2, min_rank=2)[1]])
    return [embedded, Output(DT.INT32, ids[:1]), embedded]


def _embedding_needs(view: NodeView) -> Needs:
    """Tokens, segments and positions within their tables."""
    (batch, length), width = view[0], view[2][1]
    for place in (1, 7):
        yield from fits(view[place], (batch, length))
    for place in (3, 4, 5, 6):
        yield from fits(view[place][-1:], [width])
    yield from stretches(view[8][:1], [batch])
    yield from fits(view[8][1:], [length])
    for ids, table in ((0, 2), (1, 4), (8, 3)):
        if view.has(ids):
            yield from below(ids, view[table][0])
    if not view.has(8):
        yield from at_most(length, view[3][0], "the sequence is longer than the table of positions")


RECORDS = (
    Op("RotaryEmbedding", like_first, _rotary_needs),
    Op(
        "RotaryEmbedding",
        like_first,
        _fused_rotary_needs,
        domain=MICROSOFT,
        attributes=takes(
            "interleaved", "num_heads", "rotary_embedding_dim", is_packed_batching=[0], scale=[1.0]
        ),
        values={2: Kind.ROTATION, 3: Kind.ROTATION},
    ),
    Op(
        "MRotaryEmbedding",
        like_first,
        _multimodal_rotary_needs,
        domain=MICROSOFT,
        attributes=takes(
            *("interleaved", "mrope_section", "num_heads", "rotary_embedding_dim", "scale"),
            is_packed_batching=[0],
            mrope_layout=[0, 1],
        ),
        values={2: Kind.ROTATION, 3: Kind.ROTATION},
    ),
    Op(
        "EmbedLayerNormalization",
        _embedding_shape,
        _embedding_needs,
        domain=MICROSOFT,
        attributes=takes("epsilon", mask_index_type=[0, 1]),
        values=mask_at(7),
    ),
    Op("QEmbedLayerNormalization", BY_ONNX, NOT_COMPILED, T.QUANTISED, domain=MICROSOFT),
)
