"""Ops that carry a state along a sequence."""

from passes.ops.needs import Needs, at_most, below, equal, fits, multiple, stretches
from passes.ops.record import Op, Operands
from passes.shapes import Expr

_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}


def _recurrence(given: Operands) -> Needs:
    (steps, batch, width), hidden = given[0], Expr.of(given.attribute("hidden_size") or given[2][2])
    ways = Expr.of(2 if given.attribute("direction") == "bidirectional" else 1)
    state, gates = (ways, batch, hidden), _GATES[given.node.op_type] * hidden
    if given.attribute("layout"):
        steps, batch, state = batch, steps, (steps, ways, hidden)
    wanted = ((ways, gates, width), (ways, gates, hidden), (ways, 2 * gates), (batch,), state, state)
    for place, shape in enumerate((*wanted, (ways, 3 * hidden)), 1):
        yield from fits(given[place], shape)
    if given.has(4):
        yield from below(4, steps + 1, "length")


def _linear_attention(given: Operands) -> Needs:
    (batch, steps, width), heads, keys = given[0], *map(given.attribute, ("q_num_heads", "kv_num_heads"))
    size, states = width // heads, given.attribute("v_num_heads") or keys
    yield from multiple(width, heads, "the width of the queries")
    yield from multiple(given[2][2], states, "the width of the values")
    yield from at_most(1, size, "a head must not be empty")
    yield from fits(given[1], (batch, steps, keys * size))
    yield from fits(given[3], (batch, states, size, given[2][2] // states))
    for place in (2, 4, 5):
        yield from fits(given[place], (batch, steps))
    for dim in given[4][2:]:
        yield from equal((dim - states) * (dim - states * size), 0, "the decay must be by head or by key")
    yield from stretches(given[5][2:], [Expr.of(states)])


STANDARD = {**dict.fromkeys(_GATES, Op(_recurrence)), "LinearAttention": Op(_linear_attention)}
