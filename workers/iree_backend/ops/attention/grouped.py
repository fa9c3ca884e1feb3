"""GroupQueryAttention, with the meaning that onnxruntime's CPU kernel gives it.

A call is a first prompt if it has as many new tokens as the total length. They then start at 0, and `seqlens_k`
only hides the padding. In any other call, each row's new tokens end at its `seqlens_k`. The present cache is as
long as the past one or as the total length, whichever is more, and holds zeros after the new tokens.

A sliding cache keeps its length. When a token finds it full, it drops all that has left the window.
"""

import math

import numpy as np
import onnx_ir as ir

from passes.ops.attention.caches import sliding_window, window_stops_at_padding
from workers.iree_backend.mlir.elements import FLOAT, INT64
from workers.iree_backend.ops.attention.decoder_kernels import decoder_kernels
from workers.iree_backend.ops.attention.heads import (
    clamped,
    columns,
    join_heads,
    rotated,
    rows_at,
    score_scale,
    split_heads,
    width_of,
)
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_LOWEST = float(np.finfo(np.float32).min)


class _Tokens:
    """Where the tokens of one call stand. Tensors broadcast against [batch, heads, new tokens, cache]."""

    def __init__(self, site: RewriteSite) -> None:
        op, self._site = site.op, site
        self._new = site.size(site[0], 1)
        self._past = site.size(site[3], 2) if site.has(3) else site.constant([0])
        total = site.expressed(site[6])
        self.is_first = op("Equal", total, self._new)
        self.last = op("Reshape", site.cast(site[5], INT64), [-1, 1, 1, 1])
        self._start = op("Where", self.is_first, 0, op("Sub", op("Add", self.last, 1), self._new))
        self.steps = site.along(site.counting(self._new), 2, 4)
        self.queries = op("Add", self._start, self.steps)
        self.window = sliding_window(site.node)
        if self.window is None:
            self.keys = site.counting(self._present_length(total))
        else:
            rows = site.counting(op("Add", self._past, self._new))
            self.keys = op("Add", rows, self._dropped(self._start))

    def _dropped(self, count: ir.Value) -> ir.Value:
        """The place of the cache's first row, after so many tokens."""
        assert self.window
        op = self._site.op
        run = op("Sub", self._past, self.window - 1)
        return op("Mul", op("Div", op("Max", op("Sub", count, self.window), 0), op("Max", run, 1)), run)

    def _present_length(self, total: ir.Value) -> ir.Value:
        """A valid total is either the sum or no more than the past. IREE works out a quotient on the host."""
        site, op = self._site, self._site.op
        both = op("Add", self._past, self._new)
        if site.shapes.info(total).integers() is None:
            total = op("Max", op("Min", total, both), 0)
        grows = op("Div", op("Add", total, 1), op("Add", both, 1))
        return op("Add", self._past, op("Mul", self._new, grows))

    def seen(self, past: ir.Value | None, new: ir.Value) -> ir.Value:
        """A row for each of `keys`."""
        return new if past is None else self._rows(past, new, self.keys)

    def slid(self, past: ir.Value, new: ir.Value) -> ir.Value:
        site, op = self._site, self._site.op
        return self._rows(
            past, new, op("Add", site.counting(self._past), self._dropped(op("Add", self.last, 1)))
        )

    def _rows(self, past: ir.Value, new: ir.Value, places: ir.Value) -> ir.Value:
        site, op = self._site, self._site.op
        count, places = site.size(places, -1), op("Unsqueeze", places, [-1])
        places = op("Squeeze", places, [2]) if self.window else places
        both, since = op("Concat", past, new, axis=2), op("Sub", places, self._start)
        earlier = op("Sub", places, self._dropped(self._start)) if self.window else places
        sources = op("Where", op("Less", since, 0), earlier, op("Add", since, self._past))
        shape = op("Concat", site.size(new, 0), site.size(new, 1), count, site.size(new, 3), axis=0)
        picked = op("GatherElements", both, op("Expand", clamped(site, sources, both, 2), shape), axis=2)
        return op("Where", op("Less", since, self._new), picked, 0)


def _operands(site: RewriteSite) -> list[ir.Value]:
    heads, groups = site.attribute("num_heads"), site.attribute("kv_num_heads")
    if site.has(1):
        parts = [site[0], site[1], site[2]]
    else:
        size = width_of(site, site[0]) // (heads + 2 * groups)
        ends = np.cumsum([0, heads, groups, groups]) * size
        parts = [columns(site, site[0], int(ends[at]), int(ends[at + 1])) for at in range(3)]
    return [split_heads(site, *each) for each in zip(parts, (heads, groups, groups), strict=True)]


def _positions(site: RewriteSite, turn: _Tokens) -> ir.Value:
    """Of shape [batch, 1, new tokens]. A first prompt counts on from the very first of the ids."""
    op, positions = site.op, turn.queries
    if site.has(9):
        given = op("Unsqueeze", site[9], [1, 3])
        counted = op("Add", op("Slice", given, [0, 0], [1, 1], [0, 2]), turn.steps)
        positions = op("Where", turn.is_first, counted, given)
    return op("Squeeze", positions, [3])


def _visible(site: RewriteSite, turn: _Tokens) -> ir.Value:
    op, seen = site.op, site.op("LessOrEqual", turn.keys, turn.last)
    if site.attribute("causal", 1):
        seen = op("And", seen, op("LessOrEqual", turn.keys, turn.queries))
    if (window := site.attribute("local_window_size", -1)) >= 0:
        stops = window_stops_at_padding(site.node, site.dtype(site[0]))
        latest = op("Min", turn.queries, turn.last) if stops else turn.queries
        seen = op("And", seen, op("Greater", turn.keys, op("Sub", latest, window)))
    return seen


def _weights(site: RewriteSite, turn: _Tokens, scores: ir.Value) -> ir.Value:
    """A softmax that a sink may take a share of, and that gives zeros to a row which sees nothing."""
    op = site.op
    if cap := site.attribute("softcap"):
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    if (bias := site.optional(10)) is not None:
        scores = op(
            "Add", scores, site.widened(op("Gather", bias, clamped(site, turn.keys, bias, 3), axis=3))
        )
    scores = op("Where", _visible(site, turn), scores, -math.inf)
    sink = site.constant(0, FLOAT) if site.attribute("smooth_softmax") == 1 else None
    if site.has(11):
        sink = site.along(site.widened(site[11]), 1, 4)
    largest = op("Max", site.reduce("ReduceMax", scores, [3]), _LOWEST if sink is None else sink)
    powers = op("Exp", op("Sub", scores, largest))
    total = site.reduce("ReduceSum", powers, [3])
    if sink is not None:
        total = op("Add", total, op("Exp", op("Sub", sink, largest)))
    return op("Div", powers, op("Max", total, 1))  # The largest term is 1, if there is any.


def _as_plain_ops(site: RewriteSite) -> Replacement:
    op, turn = site.op, _Tokens(site)
    q, k, v = _operands(site)
    if site.attribute("do_rotary"):
        positions = _positions(site, turn)
        cos, sin = (rows_at(site, site[table], positions) for table in (7, 8))
        interleaved = bool(site.attribute("rotary_interleaved"))
        q, k = (rotated(site, each, cos, sin, interleaved=interleaved) for each in (q, k))
    seen = turn.seen(site.optional(3), k), turn.seen(site.optional(4), v)
    present = (turn.slid(site[3], k), turn.slid(site[4], v)) if turn.window else seen

    k, v = map(site.widened, seen)
    if not turn.window:  # Padding may be NaN.
        v = op("Where", op("LessOrEqual", site.along(turn.keys, 2, 4), turn.last), v, 0)
    heads, groups = site.attribute("num_heads"), site.attribute("kv_num_heads")
    if heads != groups:
        k, v = (op("Gather", each, np.arange(heads) // (heads // groups), axis=1) for each in (k, v))
    scores = op("MatMul", site.widened(q), op("Transpose", k, perm=[0, 1, 3, 2]))
    weights = _weights(site, turn, op("Mul", scores, score_scale(site, q)))
    return site.cast(join_heads(site, op("MatMul", weights, v)), site.dtype(site[0])), *present


def _refusal(site: Site) -> str | None:
    new = [dims[1] for place in (0, 1) if len(dims := site.dims_at(place)) > 1]
    return first_lacking(
        site,
        {
            "a quantised cache": site.has(3) and site.dtype(site[3]) != site.dtype(site[0]),
            "norms of its own": site.has(14, 15),
            "query_seqlens": site.has(16),
            "a bias beside a sliding cache": site.has(10) and sliding_window(site.node),
            "its scores as an output": site.wants(3),
            "a head size that is not static": site.is_dynamic(0, 1, 2, 7, 8),
            "more or fewer keys than queries": len(set(new)) > 1 and new[-1] is not None,
        },
    )


ENTRIES = {
    "com.microsoft::GroupQueryAttention": Entry(
        ByKernel(decoder_kernels), Rewrite(_as_plain_ops), refusal=_refusal
    )
}
