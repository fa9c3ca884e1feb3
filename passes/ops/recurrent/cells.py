"""RNN, GRU and LSTM."""

from functools import partial

from passes.ops.record.needs import Needs, at_most, below, fits
from passes.ops.record.op import LAYER_COST, MICROSOFT, NOT_COMPILED, Op
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import Output


def recurrence_shape(view: NodeView) -> list[Output]:
    first, second = (view.input(0).shape or (None, None))[:2]
    directions = 2 if view.attribute("direction") == "bidirectional" else 1
    hidden = view.attribute("hidden_size") or view.shape(2, min_rank=3)[2]
    if view.attribute("layout"):
        sequence, state = [first, second, directions, hidden], [first, directions, hidden]
    else:
        sequence, state = [first, directions, second, hidden], [directions, second, hidden]
    return [Output(view.dtype(), shape) for shape in (sequence, state, state)]


def _recurrence_needs(view: NodeView, gate_count: int) -> Needs:
    """Weights and states that fit, and lengths in range."""
    (steps, batch, width), hidden = view[0], Expr.of(view.attribute("hidden_size") or view[2][2])
    ways = Expr.of(2 if view.attribute("direction") == "bidirectional" else 1)
    state, gates = (ways, batch, hidden), gate_count * hidden
    if view.attribute("layout"):
        steps, batch, state = batch, steps, (steps, ways, hidden)
    wanted = ((ways, gates, width), (ways, gates, hidden), (ways, 2 * gates), (batch,), state, state)
    for place, shape in enumerate((*wanted, (ways, 3 * hidden)), 1):
        yield from fits(view[place], shape)
    if view.has(4):
        yield from below(4, steps + 1, "length")
    # Empty tensors go to onnxruntime, which on these ends the process, or gives old memory as the cell's state.
    if view.op != "RNN":
        yield from at_most(1, batch, "the batch must not be empty")
    if (view.op == "GRU" or len(view.node.outputs) > 2) and not view.has(4):
        yield from at_most(1, steps, "the sequence must not be empty")


def _recurrence_work(view: NodeView) -> Expr:
    return product(view[0][:2]) * (product(view[1]) + product(view[2]))


def _recurrence(name: str, gates: int) -> Op:
    needs = partial(_recurrence_needs, gate_count=gates)
    return Op(name, recurrence_shape, needs, T.AMPLIFIES, cost=LAYER_COST, work=_recurrence_work)


RECORDS = (
    _recurrence("RNN", gates=1),
    _recurrence("GRU", gates=3),
    _recurrence("LSTM", gates=4),
    Op("DynamicQuantizeLSTM", recurrence_shape, NOT_COMPILED, T.QUANTISED, domain=MICROSOFT),
)
