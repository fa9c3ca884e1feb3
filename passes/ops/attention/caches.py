"""GroupQueryAttention: the sizes of one call of a decoder as it reads them, and what they must satisfy."""

from dataclasses import dataclass

import onnx_ir as ir

from passes.ops.record.needs import (
    Indices,
    Needs,
    any_of,
    at_most,
    below,
    equal,
    excess,
    fits,
    single,
    stretches,
)
from passes.ops.record.op import LAYER_COST, MICROSOFT, Op, takes
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import ZERO, Expr, extremum, product
from passes.symbolic.info import Output


@dataclass(frozen=True)
class DecoderCall:
    batch: Expr
    new: Expr
    """How many tokens each row brings."""
    past: Expr
    """The length of the cache that is given, which may be a buffer with room to spare."""
    total: Expr | None
    """None if it is data, and does not follow from sizes."""
    positions: Expr | None
    """How many the rotary tables have."""
    window: int | None
    """Set if the cache slides: it keeps its length, and drops the tokens that have left this window."""


def window_stops_at_padding(node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether a padding token sees the window of its row's last real token, and not a window of its own.

    onnxruntime has two CPU kernels, which differ in this. Only the one for the plainest form slides on.
    """
    has_sink = any(node.inputs[11:12]) or node.attributes.get_int("smooth_softmax", 0) == 1
    is_capped = bool(node.attributes.get_float("softcap", 0))
    return dtype != ir.DataType.FLOAT or has_sink or is_capped or len(node.outputs) < 3


def sliding_window(node: ir.Node) -> int | None:
    is_sliding = node.attributes.get_int("sliding_window_cache", 0)
    return node.attributes.get_int("local_window_size", -1) if is_sliding else None


def decoder_call(view: NodeView) -> DecoderCall | None:
    """None for any other op, and where a rank is not known."""
    if (view.node.domain, view.op) != (MICROSOFT, "GroupQueryAttention") or not view.has(6):
        return None
    if len(view[0]) != 3 or (view.has(3) and len(view[3]) != 4):
        return None
    total = view.integers(6)
    return DecoderCall(
        batch=view[0][0],
        new=view[0][1],
        past=view[3][2] if view.has(3) else ZERO,
        total=total[0] if total else None,
        positions=view[7][0] if view[7] and view.attribute("do_rotary") else None,
        window=sliding_window(view.node),
    )


def _grouped_shape(view: NodeView) -> list[Output]:
    batch, length, width = view.shape(min_rank=3)[:3]
    heads, groups = view.required("num_heads"), view.required("kv_num_heads")
    size = width // (heads if view.has(1) else heads + 2 * groups)
    # The cache is as long as the past one or as the total length, which is data, whichever is more.
    kept: Expr | None = length
    dtype, cached_size = view.dtype(), size
    if view.has(3):
        past, total = view.shape(3, min_rank=4), view.exprs(6)[0]
        kept = None if total is None else view.extremum("max", [past[2], total])
        kept = past[2] if view.attribute("sliding_window_cache") else kept
        dtype, cached_size = view.dtype(3), size if view.dtype(3) == dtype else past[3]
    if kept is None and len(view.node.outputs) > 1:
        kept = view.fresh(2, output=1)
    present = Output(dtype, [batch, groups, kept, cached_size])
    return [Output(view.dtype(), [batch, length, size * heads]), present, present]


def _grouped_needs(view: NodeView) -> Needs:
    """Lengths that agree with the cache and the new tokens."""
    if (turn := decoder_call(view)) is None:
        raise MisfitError("a rank is wrong")
    yield from _operands(view, turn, view.element(6))
    yield from _lengths(view, turn, view.element(6))


def _operands(view: NodeView, turn: DecoderCall, total: Expr) -> Needs:
    heads, groups = view.attribute("num_heads"), view.attribute("kv_num_heads")
    size = view[0][2] // (heads if view.has(1) else heads + 2 * groups)
    for place in (1, 2):
        yield from fits(view[place], (turn.batch, turn.new, groups * size))
    yield from fits(view[3], (turn.batch, groups, None, size))
    yield from fits(view[4], (turn.batch, groups, turn.past, size))
    yield from equal(product(view[5]), turn.batch)
    yield from single(view[6], "the total length")
    yield from fits(view[8], view[7])
    yield from fits(view[9], (turn.batch, turn.new))
    yield from stretches(view[10][:2], (turn.batch, Expr.of(heads)))
    yield from fits(view[10][2:], (turn.new, total))
    yield from fits(view[11], [heads])


def _lengths(view: NodeView, turn: DecoderCall, total: Expr) -> Needs:
    new, past, is_later = turn.new, turn.past, any_of([excess(total, turn.new)])
    yield from at_most(1, turn.batch * new, "it needs at least one new token")
    yield from at_most(new, total, "the total length must include the new tokens")
    if turn.window is None:
        rule = "the total length must be that of the cache and the new tokens, or fit in the cache"
        yield from equal(excess(total, past) * (past + new - total), 0, rule)
        least, room = is_later * (new - 1), extremum("max", [past, total])
    else:
        yield from at_most(1, turn.window, "a sliding cache needs a window")
        yield from at_most(
            turn.window, past, f"a sliding cache must have room for its window of {turn.window}"
        )
        least, room = new - 1, total
    rule = "after the first prompt, only a batch of 1 may bring several tokens"
    yield from equal(is_later * (new - 1) * (turn.batch - 1), 0, rule)
    if turn.positions is not None:
        room = extremum("min", [room, turn.positions])
        yield from at_most(total, turn.positions, "the total length must fit the rotary tables")
        if view.has(9):
            yield from below(9, turn.positions)
            # A first prompt counts on from the very first of the positions.
            yield Indices(9, ((ZERO, turn.positions - (1 - is_later) * (new - 1)),), only_first=True)
    yield Indices(5, ((least, room),), "last position")


RECORDS = (
    Op(
        "GroupQueryAttention",
        _grouped_shape,
        _grouped_needs,
        T.ATTENDS | T.SIZED,
        domain=MICROSOFT,
        attributes=takes(
            *("causal", "do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved"),
            *("scale", "smooth_softmax", "softcap"),
            # These matter only beside operands that are not compiled.
            *("k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon"),
            k_quant_type=["NONE"],
            v_quant_type=["NONE"],
            kv_cache_bit_width=[0],
            qk_output=[0],
            sliding_window_cache=[0, 1],
        ),
        deciding=(5, 6),
        values={7: Kind.ROTATION, 8: Kind.ROTATION},
        cost=LAYER_COST,
    ),
)
