"""Chooses the sizes and values at which a shard is checked, and gets onnxruntime's answers for them."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError
from passes.ops.record.roles import Kind, Role
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.check.compare import Array
from workers.check.drawing.calibration import Calibration, has_scales_to_fit, steady_values
from workers.check.drawing.turns import DecoderCalls
from workers.check.drawing.values import Generator, Style
from workers.check.reading.cost import Cost, Costs
from workers.check.reading.landmarks import Landmark, find_landmarks
from workers.check.reading.paths import Choice
from workers.check.reading.roles import input_roles
from workers.check.reading.sizes import Sizes, Solver
from workers.check.reading.thresholds import Thresholds
from workers.check.reading.widths import narrow_values
from workers.check.reference.blocks import in_blocks
from workers.check.reference.oracle import Oracle, element_types

_USUAL = 8
_UNEQUAL = (3, 19, 5, 7, 11, 13, 17)
_OTHER_WISHES = (_USUAL, 2, 64, 512, 4096, 1)
"""For a shard that needs something which no record states."""
_CHEAP, _AFFORDABLE = Cost(16 << 20, 1 << 30), Cost(400 << 20, 1 << 35)
"""Of a trial whose sizes the check chooses. Above the first, the dims that it is not about shrink."""
_TIMES_THE_LEAST = 4
"""A trial is also affordable if it costs only so many times what the least valid sizes do."""
_HEAVY_WORK = 1 << 37
"""If even the least sizes take several seconds, the styles that show the least are left out."""
_DRAWS = 40
_FEW_ELEMENTS = 256
_FEW_NODES = 8
_FEW_ROWS = (2, 4)
_USUAL_STYLES = (Style.ORDINARY, Style.SMALL, Style.LARGE, Style.TIES)
_AT_EACH_TURN = (Style.ORDINARY, Style.MASKED)
"""A decoder's rows are as long as they can be in the first, and padded in the second."""
_MOST_BOUNDARY_TRIALS = 24
_MOST_THRESHOLD_TRIALS = 16
_LARGEST_COUNT = 1024
"""For an integer that may become a size."""


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    style: Style
    inputs: list[Array]
    weights: Sequence[Array]
    expected: list[Array]
    taken: set[Choice]

    def __str__(self) -> str:
        shapes = ", ".join(str(list(array.shape)) for array in self.inputs)
        return f"{self.style.name.lower()} inputs" + (f" of shapes {shapes}" if self.sizes else "")


@dataclass(frozen=True)
class _Operand:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[Expr, ...]
    value: tuple[Expr, ...] | None
    role: Role | None
    may_be_wide: bool


class Trials:
    def __init__(
        self,
        shard: Shard,
        model: ir.Model,
        shapes: ShapeAnalysis,
        threads: int,
        wanted: Sequence[Sizes] = (),
        uncut: Sequence[str] = (),
    ) -> None:
        """`wanted` are the sizes that `at` will be asked for. `graph` keeps the nodes named in `uncut` as they are."""
        self._shard, self._model, self._shapes, self._threads = shard, model, shapes, threads
        roles, narrow = input_roles(model.graph, shapes), narrow_values(model.graph, shapes)
        facts = (*shard.inputs, *shard.parameters)
        described = [
            _operand(v, f, roles.get(v), v not in narrow)
            for v, f in zip(model.graph.inputs, facts, strict=True)
        ]
        self._inputs, self._parameters = described[: len(shard.inputs)], described[len(shard.inputs) :]
        self._symbols = sorted(
            {s.name for each in self._inputs for e in (*each.shape, *(each.value or ())) for s in e.symbols()}
        )
        self._solver = Solver(model.graph, shapes, self._symbols)
        self._costs = Costs(model.graph, shapes, len(shard.inputs))
        least = self._solver.wished(dict.fromkeys(self._symbols, 1), {}) or {}
        self._least_cost = self._cost(least)
        self._expect(is_guess=False)
        largest = max((least, *wanted), key=lambda sizes: self._cost(sizes).memory)
        self.types = element_types(model, shapes)
        self.graph = in_blocks(shard.graph, model, shapes, len(shard.inputs), largest, self.types, uncut)
        """What onnxruntime runs for the shard."""
        self._oracle = Oracle(self.graph, model, shapes, self.types, threads)
        self._styles = list(_USUAL_STYLES) if shard.inputs else [Style.ORDINARY]
        nodes = list(model.graph.all_nodes())
        self._data_decides_work = _data_decides_sizes(nodes, shapes) or any(
            n.op_type == "Loop" for n in nodes
        )
        dims = [[dim.constant for dim in each.shape] for each in described]
        if not self._symbols and sum(math.prod(filter(None, shape)) for shape in dims) < _FEW_ELEMENTS:
            self._styles *= 3  # A few elements may agree by chance.
        if shard.inputs and shard.nodes <= _FEW_NODES:  # Zeros do not reach far into a graph.
            self._styles.append(Style.ZEROS)
        if shard.inputs and self._least_cost.work > _HEAVY_WORK:
            self._styles = [Style.ORDINARY, Style.LARGE]
        self.refusal = "no valid sizes were found"
        """Why the last trial that was left out was not valid."""
        self.pinned: Mapping[str, Array] = {}
        """Inputs that keep these values in every trial."""
        self.start_afresh()

    def start_afresh(self) -> None:
        """What is drawn next does not depend on what was drawn before."""
        self._generator, self._turns = Generator(seed=0), DecoderCalls(self._model.graph, self._shapes)
        self._valid_sizes: list[Sizes] = []

    def weights(self, style: Style) -> list[Array]:
        drawn = [
            self._generator.weight(
                _evaluate(each.shape, {}),
                each.dtype,
                each.role,
                style,
                _Defaulting(1),
                may_be_wide=each.may_be_wide,
            )
            for each in self._parameters
        ]
        names = [each.name for each in self._parameters]
        if not has_scales_to_fit(self._model.graph, names) or not (sample := next(self.valid(drawn), None)):
            return drawn
        fitted = Calibration(
            self._shard.graph,
            self._model,
            self.types,
            self.feeds(sample.inputs, drawn),
            names,
            dyadic=style is Style.EXACT,
            threads=self._threads,
        ).fitted()
        return [fitted[name] for name in names]

    @functools.cached_property
    def steady(self) -> set[str]:
        """The values that must be right to the bit in the exact trial. None, if there is no such trial."""
        names = {each.name for each in self._parameters}
        has_scales = has_scales_to_fit(self._model.graph, names)
        return steady_values(self._model.graph, self.types, names) if has_scales else set()

    def scalars(self, trial: Trial) -> dict[str, Array]:
        """The trial's inputs of one element, which most often decide a branch."""
        given = zip(self._inputs, trial.inputs, strict=True)
        single = (pair for pair in given if all(dim.is_constant(1) for dim in pair[0].shape))
        return {each.name: array for each, array in single if each.value is None}

    def feeds(self, inputs: Sequence[Array], weights: Sequence[Array]) -> dict[str, Array]:
        names = [each.name for each in (*self._inputs, *self._parameters)]
        return dict(zip(names, (*inputs, *weights), strict=True))

    def valid(self, weights: Sequence[Array]) -> Iterator[Trial]:
        """Every style at sizes that are valid, then the sizes where dynamic code tends to go wrong."""
        for even, unequal in self._wishes(self._symbols):
            self._valid_sizes, tried = [], [self._wished(each) for each in (unequal, even)]
            for style, sizes in zip(self._styles, itertools.cycle(tried)):
                trial = self._draw(sizes, style, weights)
                if trial := trial or (self._draw(tried[1], style, weights) if sizes != tried[1] else None):
                    self._valid_sizes += [] if trial.sizes in self._valid_sizes else [trial.sizes]
                    yield trial
            if self._valid_sizes:
                yield from self._at_small_sizes(even, weights)
                return

    def at(self, given: Sizes, style: Style, weights: Sequence[Array]) -> Iterator[Trial]:
        """With some symbols at exactly these sizes, whatever that costs. A decoder gets padded rows too."""
        self.start_afresh()
        for wishes in self._wishes([symbol for symbol in self._symbols if symbol not in given]):
            for sizes in _distinct(self._wished(wish, given) for wish in reversed(wishes)):
                if trial := self._draw(sizes, style, weights):
                    yield trial
                    if self._turns and style is Style.ORDINARY:
                        yield from filter(None, [self._draw(sizes, Style.MASKED, weights)])
                    return

    def typical(self, weights: Sequence[Array]) -> Trial:
        """At sizes that are worth timing. Of several dynamic dims, the first is taken for a batch."""
        first = next(self.valid(weights))
        wish = dict.fromkeys(self._symbols, 128) | dict.fromkeys(self._symbols[:-1][:1], 1)
        return self._draw(self._wished(wish), Style.ORDINARY, weights) or first

    def at_boundaries(self, weights: Sequence[Array]) -> Iterator[Trial]:
        """At the constants that the shard compares with, and the sizes at which it turns. Call it after `valid`."""
        by_name = {each.name: weight for each, weight in zip(self._parameters, weights, strict=True)}
        landmarks = find_landmarks(self._model.graph, self._shapes, by_name)
        drawn = (self._at_landmarks(landmarks, sizes, weights) for sizes in self._valid_sizes)
        yield from itertools.chain.from_iterable(drawn)
        for sizes in itertools.islice(self._threshold_sizes(), _MOST_THRESHOLD_TRIALS):
            if trial := self._draw(sizes, Style.ORDINARY, weights):
                yield trial
        calls = self._turns.kinds(self._valid_sizes[-1]) if self._valid_sizes else ()
        for sizes in filter(self._can_afford, _distinct(self._solver.near(each, ()) for each in calls)):
            yield from filter(None, (self._draw(sizes, style, weights) for style in _AT_EACH_TURN))

    def drawn(self, styles: Sequence[Style], weights: Sequence[Array]) -> Iterator[Trial]:
        """One for each style, at sizes that were valid. Call it after `valid`."""
        for style, sizes in zip(styles, itertools.cycle(self._valid_sizes)):
            if trial := self._draw(sizes, style, weights):
                yield trial

    def _at_landmarks(
        self, landmarks: Mapping[str, Sequence[Landmark]], sizes: Sizes, weights: Sequence[Array]
    ) -> Iterator[Trial]:
        """In as few trials as the inputs have room for."""
        turns: dict[str, list[list[Landmark]]] = {}
        for each in self._inputs:
            room = math.prod(_evaluate(each.shape, sizes))
            largest = _LARGEST_COUNT if self._data_decides_work and not each.may_be_wide else math.inf
            marks = landmarks.get(each.name, ()) if room else ()
            valid = [mark for mark in marks if _admits(each, mark.number, sizes, largest)]
            scattered = [mark for mark in valid if not mark.fills]
            groups = [scattered[start : start + room] for start in range(0, len(scattered), room or 1)]
            if groups := [*groups, *([mark] for mark in valid if mark.fills)]:
                turns[each.name] = groups
        for turn in range(min(max(map(len, turns.values()), default=0), _MOST_BOUNDARY_TRIALS)):
            placed = {name: groups[turn % len(groups)] for name, groups in turns.items()}
            if trial := self._draw(sizes, Style.BOUNDARY, weights, placed):
                yield trial

    def empty(self, weights: Sequence[Array]) -> Iterator[Trial | None]:
        """Each dim at 0, where the guards let that through. None if onnxruntime does not.

        The other dims are small, unless the shard needs them large.
        """
        usual = self._wished(dict.fromkeys(self._symbols, 4)) or {}
        for sizes in _distinct(self._solver.near({**usual, name: 0}, [name]) for name in usual):
            yield self._draw(sizes, Style.ORDINARY, weights)

    def _wishes(self, free: Sequence[str]) -> Iterator[tuple[Sizes, Sizes]]:
        """Equal sizes and unequal ones. The later pairs are for when the first gives no valid trial."""
        for number, size in enumerate((_USUAL, *(_OTHER_WISHES if free else ()))):
            self._expect(is_guess=number > 0)
            unequal = (max(size * each // _USUAL, 1) for each in itertools.cycle(_UNEQUAL))
            yield dict.fromkeys(free, size), dict(zip(free, unequal, strict=False))

    def _expect(self, *, is_guess: bool) -> None:
        """Most guesses are refused, so they must be cheap."""
        self._in_every_body = is_guess
        self._budget = (_CHEAP if is_guess else _AFFORDABLE).at_least(self._least_cost, _TIMES_THE_LEAST)

    def _wished(self, wish: Sizes, exactly: Mapping[str, int] = {}) -> Sizes | None:
        """Valid sizes. The wish is halved until they are affordable, or as cheap as `exactly` allows."""
        while (sizes := self._solver.wished(wish, exactly, in_every_body=self._in_every_body)) is not None:
            if self._can_afford(sizes):
                break
            if max(wish.values(), default=1) == 1:
                return sizes if exactly else None
            wish = {name: (size + 1) // 2 for name, size in wish.items()}
        return sizes

    def _cost(self, sizes: Sizes) -> Cost:
        try:
            return self._costs.at(sizes)
        except ZeroDivisionError:  # No run gets far.
            return Cost(0, 0)

    def _can_afford(self, sizes: Sizes) -> bool:
        return self._cost(sizes).fits(self._budget)

    def _at_small_sizes(self, usual: Sizes, weights: Sequence[Array]) -> Iterator[Trial]:
        """Each dim at 1, all at 1, and the last at a few rows, for which a product has code of its own."""
        ones = dict.fromkeys(self._symbols, 1)
        wanted = [
            *((self._at_one(name, usual), Style.ORDINARY) for name in self._symbols),
            *([(self._wished(ones), Style.SMALL)] if len(self._symbols) > 1 else []),
            *((self._wished({**ones, s: n}), Style.ORDINARY) for s in self._symbols[-1:] for n in _FEW_ROWS),
        ]
        for place, (sizes, style) in enumerate(wanted):
            is_new = sizes not in self._valid_sizes and (sizes, style) not in wanted[:place]
            yield from filter(None, [self._draw(sizes, style, weights)] if is_new else [])

    def _at_one(self, name: str, usual: Sizes) -> Sizes | None:
        """Or at the least that it can be."""
        sizes = self._wished(usual, {name: 1})
        return sizes if sizes and self._can_afford(sizes) else self._wished({**usual, name: 1})

    def _threshold_sizes(self) -> Iterator[Sizes]:
        if not self._symbols or not self._valid_sizes:
            return
        thresholds = Thresholds(self._model.graph, self._shapes, frozenset(self._symbols))
        tried = list(self._valid_sizes)
        usual, least = tried[-1], self._wished(dict.fromkeys(self._symbols, 1)) or tried[-1]

        def around(symbol: str, others: Sizes) -> list[Sizes]:
            sizes = ({**others, symbol: size} for size in thresholds.around(symbol, others))
            return _distinct(self._solver.near(each, [symbol]) for each in sizes)

        wanted, beyond = [], dict(usual)
        for symbol in self._symbols:
            found = around(symbol, usual)
            beyond[symbol] = max(each[symbol] for each in (usual, *found))
            cheap = [each for each in found if self._cost(each).fits(_CHEAP)]
            wanted.append([*cheap, *(around(symbol, least) if cheap != found else [])])
        # In turns, so that no dim uses up the trials. The last is for a condition on several dims at once.
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*wanted))
        together = (
            each for each in _distinct([self._solver.near(beyond, ())]) if self._cost(each).fits(_CHEAP)
        )
        yield from (
            each for each in _distinct([*in_turns, *together]) if each not in tried and self._can_afford(each)
        )

    def _draw(
        self,
        sizes: Sizes | None,
        style: Style,
        weights: Sequence[Array],
        landmarks: Mapping[str, Sequence[Landmark]] | None = None,
    ) -> Trial | None:
        if sizes is None:
            return None
        try:
            shapes = [_evaluate(each.shape, sizes) for each in self._inputs]
        except ZeroDivisionError:
            return None
        elements, budget = sum(map(math.prod, shapes)), self._budget.at_least(self._cost(sizes), 2)
        # Axes, sizes and counts given at run time are valid only in some combinations.
        guessing = any(each.value is None and each.dtype.kind == "i" for each in self._inputs)
        for _ in range(_DRAWS if guessing and elements < 4096 else 1):
            inputs = [
                self._input(each, shape, style, sizes)
                for each, shape in zip(self._inputs, shapes, strict=True)
            ]
            for each, array in zip(self._inputs, inputs, strict=True):
                if (marks := (landmarks or {}).get(each.name)) and each.name not in self.pinned:
                    self._generator.place(array, [mark.number for mark in marks], fills=marks[0].fills)
            named = {each.name: array for each, array in zip(self._inputs, inputs, strict=True)}
            self._turns.set_lengths(named, sizes, padded=style in (Style.MASKED, Style.TIES))
            inputs = list(named.values())
            try:
                feeds = self.feeds(inputs, weights)
                answer = self._oracle.run(feeds, sizes, lambda found: self._cost(found).fits(budget))
                return Trial(sizes, style, inputs, weights, *answer)
            except OnnxRuntimeError as error:
                self.refusal = str(error)
        return None

    def _input(self, operand: _Operand, shape: tuple[int, ...], style: Style, sizes: Sizes) -> Array:
        if operand.value is not None:
            return np.array(_evaluate(operand.value, sizes)).astype(operand.dtype).reshape(shape)
        if operand.name in self.pinned:
            return self.pinned[operand.name]
        return self._generator.activation(
            shape, operand.dtype, operand.role, style, _Defaulting(1, sizes), may_be_wide=operand.may_be_wide
        )


def _distinct(sizes: Iterable[Sizes | None]) -> list[Sizes]:
    return list({tuple(sorted(each.items())): each for each in sizes if each is not None}.values())


class _Defaulting(dict[str, int]):
    """Sizes that depend on data are not known beforehand: index them as if they were this small."""

    def __init__(self, default: int, known: Sizes | None = None) -> None:
        super().__init__(known or {})
        self._default = default

    def __missing__(self, name: str) -> int:
        return self._default


def _admits(operand: _Operand, number: float, sizes: Sizes, largest: float) -> bool:
    """Whether the input may hold this number, by its type and its role."""
    role, dtype = operand.role, operand.dtype
    kind = role.kind if role else None
    if operand.value is not None or dtype.kind == "b":
        return False
    if role and role.limits:
        least, *limits = _evaluate((role.least, *role.limits), _Defaulting(1, sizes))
        return kind in (Kind.INDEX, Kind.LABEL) and least <= number < min(limits)
    if abs(number) > largest or (kind is Kind.COUNT and not 0 <= number <= _LARGEST_COUNT):
        return False
    if kind in (Kind.SCALE, Kind.POSITIVE) and number <= 0:
        return False
    if kind in (Kind.SHIFT, Kind.ZERO_POINT, Kind.SHARED_ZERO_POINT) or (kind is Kind.NONZERO and not number):
        return False
    if dtype.kind in "iu":
        return np.iinfo(dtype).min < number + (dtype.kind == "u") and number <= np.iinfo(dtype).max
    return math.isinf(number) or abs(number) <= float(
        np.finfo(dtype if dtype.kind == "f" else np.float32).max
    )


def _data_decides_sizes(nodes: Sequence[ir.Node], shapes: ShapeAnalysis) -> bool:
    for node in nodes:
        shapes.shape(node.outputs[0])
    return shapes.has_data_dependent_sizes()


def _operand(value: ir.Value, facts: Facts | None, role: Role | None, may_be_wide: bool) -> _Operand:
    assert facts is not None and value.name, "only tensors of known rank cross into compiled code"
    known = None if facts.value is None else tuple(map(Expr.parse, facts.value))
    return _Operand(
        value.name,
        ir.DataType(facts.dtype).numpy(),
        tuple(map(Expr.parse, facts.shape)),
        known,
        role,
        may_be_wide,
    )


def _evaluate(expressions: Sequence[Expr], sizes: Sizes) -> tuple[int, ...]:
    return tuple(expression.evaluate(sizes) for expression in expressions)
