"""The time steps of an RNN, GRU or LSTM, as one kernel, over operands that `cells` has prepared."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.procedures import NodeWriter

_FUNCTIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "elu": lambda x, alpha, _: (x < 0).choose(functions.expm1(x) * alpha, x),
    "hardsigmoid": lambda x, alpha, beta: (x * alpha + beta).clamped(0, 1),
    "leakyrelu": lambda x, alpha, _: (x < 0).choose(x * alpha, x),
    "relu": lambda x, *_: x.maximum(0),
    "scaledtanh": lambda x, alpha, beta: (x * beta).apply("math.tanh") * alpha,
    "sigmoid": lambda x, *_: 1 / ((-x).minimum(80).apply("math.exp") + 1),
    "softplus": lambda x, *_: functions.softplus(x),
    "softsign": lambda x, *_: x / (abs(x) + 1),
    "tanh": lambda x, *_: x.apply("math.tanh"),
    "thresholdedrelu": lambda x, alpha, _: (x > alpha).choose(x, 0),
}
_PROJECTED, _WEIGHTS, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(7)
_SPARE = 2
"""Where a GRU keeps its two gates, after the one state that it has."""


@dataclass(frozen=True)
class _TimeStep:
    """One time step of one sequence in one direction. Its units are computed a vector at a time."""

    w: NodeWriter
    side: Value
    inputs: Value
    """Where its gates begin among the projected inputs."""
    memory: Array
    """For each sequence two sets of states, of which a step reads one and writes the other."""
    sequence: Value
    turn: Value

    @property
    def size(self) -> int:
        return int(self.w.site.attribute("hidden_size"))

    @property
    def lanes(self) -> int:
        """0 for one unit at a time."""
        width = self.w[_WEIGHTS].dims[-1] or 1
        return width if self.w.is_cpu and width > 1 else 0

    @contextmanager
    def units(self) -> Iterator[tuple[Value, Value]]:
        """The first unit of each vector, and where its weights begin. The last block may overlap the one before."""
        w = self.w
        _, blocks, _, _, width = w[_WEIGHTS].shape
        with w.loop(blocks) as block, w.loop(width, step=self.lanes or 1) as lane:
            first = (block * width).minimum(self.size - width)
            yield first + lane, w.flat([self.side, block, 0, 0, lane], w[_WEIGHTS].shape)

    def place(self, state: int, unit: Value, later: int = 0) -> list[Value | int]:
        return [self.sequence, (self.turn + later) & 1, state, unit]

    def state(self, state: int, unit: Value) -> Value:
        return self.memory.load(self.place(state, unit), self.lanes)

    def products(self, weights: Value, gates: Sequence[int], state: int = 0) -> list[Value]:
        w, (*_, count, width) = self.w, self.w[_WEIGHTS].shape
        sums = [w.variable(w.block.constant(0, self.memory.dtype, self.lanes)) for _ in gates]
        with w.loop(self.size) as term:
            factor = self.memory[self.place(state, term)]
            for gate, total in zip(gates, sums, strict=True):
                row = w[_WEIGHTS].load(weights + (term * count + gate) * width, self.lanes)
                total.set(
                    row.apply("math.fma", factor, total.get()) if w.is_cpu else row * factor + total.get()
                )
        return [total.get() for total in sums]

    def given(self, gate: int, unit: Value) -> Value:
        projected = self.w[_PROJECTED].load(self.inputs + gate * self.size + unit, self.lanes)
        return self.biased(projected, gate, unit, 0)

    def biased(self, x: Value, gate: int, unit: Value, half: int = 1) -> Value:
        if (bias := self.w.optional(_BIAS)) is None:
            return x
        return x + bias.load([self.side, bias.shape[1] / 2 * half + gate * self.size + unit], self.lanes)

    def gates(self, weights: Value, unit: Value, gates: Sequence[int], state: int = 0) -> list[Value]:
        sums = zip(gates, self.products(weights, gates, state), strict=True)
        return [self.given(gate, unit) + self.biased(total, gate, unit) for gate, total in sums]

    def activated(self, which: int, x: Value, *, clips: bool = True) -> Value:
        site = self.w.site
        if clips and (limit := site.attribute("clip", math.inf)) < math.inf:
            x = x.clamped(-limit, limit)
        listed = list(zip(*map(site.attribute, ("functions", "alphas", "betas")), strict=True))
        sides = listed[which :: len(listed) // (self.w[_WEIGHTS].dims[0] or 1)]
        results = [_FUNCTIONS[name](x, alpha, beta) for name, alpha, beta in dict.fromkeys(sides)]
        return self.side.equals(0).choose(results[0], results[-1])


def _rnn(step: _TimeStep) -> None:
    with step.units() as (unit, weights):
        step.memory[step.place(0, unit, 1)] = step.activated(0, *step.gates(weights, unit, [0]))


def _lstm(step: _TimeStep) -> None:
    with step.units() as (unit, weights):

        def opened(x: Value, gate: int, cell: Value) -> Value:
            if peepholes := step.w.optional(_PEEPHOLES):
                x = x + cell * peepholes.load([step.side, unit + gate * step.size], step.lanes)
            return step.activated(0, x)

        entry, way_out, forget, news = step.gates(weights, unit, range(4))
        old = step.state(1, unit)
        entry = opened(entry, 0, old)
        forget = 1 - entry if step.w.site.attribute("input_forget") else opened(forget, 2, old)
        cell = old * forget + entry * step.activated(1, news)
        step.memory[step.place(1, unit, 1)] = cell
        step.memory[step.place(0, unit, 1)] = opened(way_out, 1, cell) * step.activated(2, cell, clips=False)


def _gru(step: _TimeStep) -> None:
    def finish(unit: Value, update: Value, news: Value) -> None:
        blended = (1 - update) * step.activated(1, news) + update * step.state(0, unit)
        step.memory[step.place(0, unit, 1)] = blended

    if step.w.site.attribute("linear_before_reset"):
        with step.units() as (unit, weights):
            *sums, news = (
                step.biased(x, gate, unit) for gate, x in enumerate(step.products(weights, range(3)))
            )
            update, reset = (step.activated(0, step.given(gate, unit) + x) for gate, x in enumerate(sums))
            finish(unit, update, step.given(2, unit) + reset * news)
        return
    with step.units() as (unit, weights):
        update, reset = (step.activated(0, x) for x in step.gates(weights, unit, range(2)))
        step.memory[step.place(1, unit)] = update
        step.memory[step.place(_SPARE, unit)] = reset * step.state(0, unit)
    with step.units() as (unit, weights):
        finish(unit, step.state(1, unit), *step.gates(weights, unit, [2], _SPARE))


_CELLS = {1: _rnn, 3: _gru, 4: _lstm}
"""By their number of gates."""


def recurrence(w: NodeWriter) -> list[Array]:
    """A sequence has zeros past its length, and one of no length has zeros for its last states."""
    projected, lengths, size = w[_PROJECTED], w.optional(_LENGTHS), w.site.attribute("hidden_size")
    (steps, batch, _), sides, gates = projected.shape, w[_WEIGHTS].shape[0], w[_WEIGHTS].dims[3] or 0
    wanted: dict[int, list[Value | int]] = {
        _PROJECTED: [steps, batch, sides * gates * size],
        _BIAS: [sides, 2 * gates * size],
        _LENGTHS: [batch],
        _HIDDEN: [sides, batch, size],
        _CELL: [sides, batch, size],
        _PEEPHOLES: [sides, 3 * size],
    }
    for place, shape in wanted.items():
        if operand := w.optional(place):
            w.require_equal(operand.shape, shape, "an operand")
    if lengths:
        w.require_of_each(
            batch,
            lambda at: (lengths[at] >= 0) & (lengths[at].to(INT64) <= steps),
            "a length is out of range",
        )
    y = w.result([steps, sides, batch, size])
    last = [w.result([sides, batch, size], place) for place in range(1, len(w.site.node.outputs))]
    memory = w.scratch(projected.dtype, sides * batch, 2, _SPARE + 1, size)

    with w.kernel(sides * batch, steps * size * size) as sequence:
        side, row = sequence / batch, sequence % batch
        length = lengths[row].to(INT64).clamped(0, steps) if lengths else steps
        is_back = side.equals(1) | (w.site.attribute("direction") == "reverse")
        with w.loop(size) as unit:
            for state, first in enumerate(map(w.optional, (_HIDDEN, _CELL))):
                memory[sequence, 0, state, unit] = first[side, row, unit] if first else 0
        with w.loop(length) as turn:
            time = is_back.choose(length - 1 - turn, turn)
            inputs = w.flat([time, row, side * gates * size], projected.shape)
            step = _TimeStep(w, side, inputs, memory, sequence, turn)
            _CELLS[gates](step)
            with step.units() as (unit, _):
                y[time, side, row, unit] = memory.load(step.place(0, unit, 1), step.lanes)
        with w.loop(steps, start=length) as time, w.loop(size) as unit:
            y[time, side, row, unit] = 0
        with w.loop(size) as unit:
            for state, result in enumerate(last):
                result[side, row, unit] = (length > 0).choose(memory[sequence, length & 1, state, unit], 0)
    return [y, *last]
