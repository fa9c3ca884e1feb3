"""The layers of a decoder that hand a state of a fixed size from one call to the next, and their gates."""

from dataclasses import dataclass
from functools import partial

from passes.ops.record.needs import Needs, at_most, equal, exactly, multiple, stretches
from passes.ops.record.op import BY_ONNX, MICROSOFT, NORM_COST, PRODUCT_COST, Op, like_first, takes
from passes.ops.record.roles import Kind, Role
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import Output

_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


def _history_shape(view: NodeView) -> list[Expr]:
    shape, taps = list(view.shape(min_rank=3)), view.shape(1, min_rank=3)[2]
    shape[1 if view.attribute("channels_last") else 2] = (taps - 1) * view.attribute("dilation", 1)
    return shape


def _causal_shape(view: NodeView) -> list[Output]:
    return [like_first(view), Output(view.dtype(), _history_shape(view))]


def _causal_needs(view: NodeView) -> Needs:
    """Weights, a bias and a state that fit the channels."""
    if view.attribute("channels_last"):
        channels = product(view[0][2:])
    else:
        _, channels, _ = view[0]
    yield from exactly(view, 1, (channels, 1, view[1][2]))
    yield from at_most(1, view[1][2], "the window must not be empty")
    yield from at_most(1, view.attribute("dilation", 1), "the dilation must be at least 1")
    yield from exactly(view, 2, [channels])
    yield from exactly(view, 3, _history_shape(view))


@dataclass(frozen=True)
class LinearHeads:
    """Each state is a matrix of `depth` rows and `width` columns. Neighbouring heads share the fewer of a kind."""

    queries: int
    keys: Expr
    states: int
    depth: Expr
    width: Expr
    decays: bool
    corrects: bool
    """Whether it follows the delta rule, and stores only what the state gets wrong of a value."""

    @property
    def results(self) -> int:
        return max(self.queries, self.states)


def linear_heads(view: NodeView) -> LinearHeads:
    queries, keys = view.required("q_num_heads"), view.required("kv_num_heads")
    states, rule = view.attribute("v_num_heads") or keys, view.attribute("update_rule", "gated_delta")
    if min(queries, states) < 1 or rule not in _UPDATE_RULES:
        raise MisfitError("it has no heads, or an unknown update rule")
    widths = [view.shape(place, min_rank=3)[2] for place in range(3)]
    depth = widths[0] // queries
    keys = widths[1] // depth if view.node.domain and not depth.is_constant(0) else Expr.of(keys)
    return LinearHeads(queries, keys, states, depth, widths[2] // states, "gated" in rule, "delta" in rule)


def _linear_shape(view: NodeView) -> list[Output]:
    heads, (batch, steps) = linear_heads(view), view[0][:2]
    return [
        Output(view.dtype(), [batch, steps, heads.results * heads.width]),
        Output(view.dtype(3 * view.has(3)), [batch, heads.states, heads.depth, heads.width]),
    ]


def _linear_needs(view: NodeView) -> Needs:
    """Heads, a state and gates that fit the queries."""
    heads, (batch, steps, _) = linear_heads(view), view[0]
    states, depth = heads.states, heads.depth
    if (heads.decays and not view.has(4)) or (heads.corrects and not view.has(5)):
        raise MisfitError("it lacks a gate")
    yield from multiple(view[0][2], heads.queries, "the width of the queries")
    yield from at_most(1, depth, "a head must not be empty")
    uneven = heads.results % min(heads.queries, states) + Expr.of(states) % heads.keys
    yield from equal(uneven, 0, "the heads must share evenly")
    yield from exactly(view, 1, (batch, steps, heads.keys * depth))
    yield from exactly(view, 2, (batch, steps, states * heads.width))
    yield from exactly(view, 3, (batch, states, depth, heads.width))
    for place in (4, 5):
        yield from exactly(view, place, (batch, steps, None))
    for dim in view[4][2:]:
        yield from equal((dim - states) * (dim - states * depth), 0, "the decay must be by head or by key")
    yield from stretches(view[5][2:], [Expr.of(states)])


def _linear_work(view: NodeView) -> Expr:
    heads = linear_heads(view)
    return product(view[0][:2]) * (2 * heads.states + heads.results) * heads.depth * heads.width


def _gate_needs(view: NodeView) -> Needs:
    """A bias and a scale for each head, and a rate for each decay."""
    if len(view.node.outputs) > 1 and not view.has(3):
        raise MisfitError("it lacks the rate")
    for place in (1, 2):
        yield from exactly(view, place, view[0][-1:])
    yield from exactly(view, 3, view[0])


_causal = partial(Op, "CausalConvWithState", _causal_shape, _causal_needs, T.CACHES, cost=NORM_COST)
_linear = partial(
    Op,
    "LinearAttention",
    needs=_linear_needs,
    traits=T.AMPLIFIES | T.CACHES,
    # With any others, the state grows without bound.
    values={
        1: lambda view: Role(Kind.SHORT, terms=linear_heads(view).depth.constant or 1),
        4: Kind.NEGATIVE,
        5: Kind.SHORT,
    },
    cost=PRODUCT_COST,
    work=_linear_work,
)

RECORDS = (
    _causal(),
    _causal(
        domain=MICROSOFT,
        attributes=takes(
            "activation",
            "channels_last",
            "dilation",
            ndim=[1],
            state_channels_last=[-1],
            **{name: [0] for name in ("input_channel_offset", "input_channels", "state_length")},
            **{name: [0] for name in ("state_update_capacity", "state_window")},
        ),
    ),
    _linear(BY_ONNX),
    _linear(
        _linear_shape,
        domain=MICROSOFT,
        attributes=takes(
            "chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule", state_window=[0]
        ),
    ),
    Op(
        "LinearAttentionGate",
        lambda view: [like_first(view)] * 2,
        _gate_needs,
        T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes={},
        values={2: Kind.NEGATIVE},
    ),
)
