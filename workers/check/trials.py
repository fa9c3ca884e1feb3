"""Chooses the sizes and values at which a shard is checked, and gets onnxruntime's answers for them."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.check.calibration import Calibration, has_scales_to_fit, steady_values
from workers.check.compare import Array
from workers.check.landmarks import Landmark, find_landmarks
from workers.check.lengths import LONGEST, Lengths
from workers.check.oracle import Oracle, element_types
from workers.check.paths import Choice
from workers.check.roles import Kind, Role, input_roles, truncates
from workers.check.sizes import UNEQUAL_SIZES, Fit, Sizes, guesses
from workers.check.thresholds import Thresholds
from workers.check.turns import Turns
from workers.check.values import Generator, Style
from workers.check.widths import narrow_values

_MAX_DYNAMIC_ELEMENTS = 1 << 22
_DRAWS = 40
_FEW_ELEMENTS = 256
_FEW_NODES = 8
_FEW_ROWS = (2, 4)
_USUAL_STYLES = (Style.ORDINARY, Style.SMALL, Style.LARGE, Style.TIES)
_AT_EACH_TURN = (Style.ORDINARY, Style.MASKED)
"""A decoder's rows are as long as they can be in the first, and padded in the second."""
_MOST_BOUNDARY_TRIALS = 24
_MOST_THRESHOLD_TRIALS = 16
_CHEAP_TENSOR, _LARGEST_TENSOR = 1 << 20, 1 << 25
"""In elements, at a threshold. Above the first the other dims shrink, and above the second it is not tried."""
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
    def __init__(self, shard: Shard, model: ir.Model, shapes: ShapeAnalysis, threads: int) -> None:
        self._shard, self._model, self._shapes, self._threads = shard, model, shapes, threads
        roles, narrow = input_roles(model.graph, shapes), narrow_values(model.graph, shapes)
        facts = (*shard.inputs, *shard.parameters)
        described = [
            _operand(v, f, roles.get(v), v not in narrow)
            for v, f in zip(model.graph.inputs, facts, strict=True)
        ]
        self._inputs, self._parameters = described[: len(shard.inputs)], described[len(shard.inputs) :]
        self._oracle = Oracle(shard.graph, model, shapes, threads)
        self._symbols = sorted(
            {s.name for each in self._inputs for e in (*each.shape, *(each.value or ())) for s in e.symbols()}
        )
        self._styles = list(_USUAL_STYLES) if shard.inputs else [Style.ORDINARY]
        nodes = list(model.graph.all_nodes())
        self._data_decides_work = _data_decides_sizes(nodes, shapes) or any(
            n.op_type == "Loop" for n in nodes
        )
        self._lengths: Lengths | None = None
        if shard.inputs and shapes.has_data_dependent_sizes() and any(truncates(n, shapes) for n in nodes):
            self._lengths = Lengths(shard.graph, model, shapes)
            self._styles.remove(Style.LARGE)  # Floats that become sizes could ask for any amount of memory.
        dims = [[dim.constant for dim in each.shape] for each in described]
        if not self._symbols and sum(math.prod(filter(None, shape)) for shape in dims) < _FEW_ELEMENTS:
            self._styles *= 3  # A few elements may agree by chance.
        if shard.inputs and shard.nodes <= _FEW_NODES:  # Zeros do not reach far into a graph.
            self._styles.append(Style.ZEROS)
        self.refusal = "no valid sizes were found"
        """Why the last trial that was left out was not valid."""
        self.pinned: Mapping[str, Array] = {}
        """Inputs that keep these values in every trial."""
        self.start_afresh()

    def start_afresh(self) -> None:
        """What is drawn next does not depend on what was drawn before."""
        self._generator, self._turns = Generator(seed=0), Turns(self._model.graph, self._shapes)
        self._valid_sizes: list[Sizes] = []
        self._fit = Fit()
        """Of the guess that was valid. It applies to all sizes that are asked for."""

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
    def types(self) -> dict[str, ir.DataType]:
        return element_types(self._model, self._shapes)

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
        dims, known = [each.shape for each in self._inputs], self._fit
        for guess in guesses(self._symbols, dims, self._model.graph, self._shapes):
            even, unequal, self._fit = guess.even, guess.unequal, guess.fit
            valid: list[Sizes] = []
            for style, sizes in zip(self._styles, itertools.cycle((unequal, even))):
                trial = self._draw(sizes, style, weights)
                if trial := trial or (self._draw(even, style, weights) if sizes != even else None):
                    valid += [] if trial.sizes in valid else [trial.sizes]
                    self._valid_sizes = valid
                    yield trial
            if valid:
                yield from self._with_each(1, even, weights)
                if len(self._symbols) > 1 and (trial := self._draw(guess.least, Style.SMALL, weights)):
                    yield trial
                yield from self._with_few_rows(guess.least, weights)
                return
        self._fit = known

    def at(self, given: Sizes, style: Style, weights: Sequence[Array]) -> Iterator[Trial]:
        """With some symbols at exactly these sizes, however large. A decoder gets padded rows too."""
        self.start_afresh()
        free = [symbol for symbol in self._symbols if symbol not in given]
        for guess in guesses(free, [each.shape for each in self._inputs], self._model.graph, self._shapes):
            stretched = {name: dim for name, dim in guess.fit.stretched.items() if name in free}
            self._fit = Fit({**guess.fit.fixed, **given}, stretched, guess.fit.small)
            for sizes in ({**guess.unequal, **given}, {**guess.even, **given})[: 1 + bool(free)]:
                if trial := self._draw(sizes, style, weights, exactly=given):
                    yield trial
                    if self._turns and style is Style.ORDINARY:
                        yield from filter(None, [self._draw(sizes, Style.MASKED, weights, exactly=given)])
                    return

    def typical(self, weights: Sequence[Array]) -> Trial:
        """At sizes that are worth timing. Of several dynamic dims, the first is taken for a batch."""
        first = next(self.valid(weights))
        for size in (128, 32):
            sizes = dict.fromkeys(self._symbols, size) | dict.fromkeys(self._symbols[:-1][:1], 1)
            if trial := self._draw(sizes, Style.ORDINARY, weights):
                return trial
        return first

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
        for sizes in {tuple(each.items()): each for each in calls}.values():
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
        fitted = self._turns.fitted(self._fit(sizes))
        for each in self._inputs:
            room = math.prod(_evaluate(each.shape, fitted))
            largest = _LARGEST_COUNT if self._data_decides_work and not each.may_be_wide else math.inf
            marks = landmarks.get(each.name, ()) if room else ()
            valid = [mark for mark in marks if _admits(each, mark.number, fitted, largest)]
            scattered = [mark for mark in valid if not mark.fills]
            groups = [scattered[start : start + room] for start in range(0, len(scattered), room or 1)]
            if groups := [*groups, *([mark] for mark in valid if mark.fills)]:
                turns[each.name] = groups
        for turn in range(min(max(map(len, turns.values()), default=0), _MOST_BOUNDARY_TRIALS)):
            placed = {name: groups[turn % len(groups)] for name, groups in turns.items()}
            if trial := self._draw(sizes, Style.BOUNDARY, weights, placed):
                yield trial

    def _threshold_sizes(self) -> Iterator[Sizes]:
        if not self._symbols or not self._valid_sizes or self._fit.stretched:
            return
        thresholds = Thresholds(self._model.graph, self._shapes, frozenset(self._symbols))
        tried = list(map(self._fit, self._valid_sizes))
        usual, least = tried[-1], self._fit(dict.fromkeys(self._symbols, 1))
        wanted, beyond = [], dict(usual)
        for symbol in self._symbols:
            around = [{**usual, symbol: size} for size in thresholds.around(symbol, usual)]
            beyond[symbol] = max(each[symbol] for each in (usual, *around))
            cheap = [each for each in around if thresholds.largest_tensor(each) <= _CHEAP_TENSOR]
            shrunk = (
                [{**least, symbol: size} for size in thresholds.around(symbol, least)]
                if cheap != around
                else []
            )
            wanted.append([*cheap, *shrunk])
        # In turns, so that no dim uses up the trials. The last is for a condition on several dims at once.
        for sizes in (*filter(None, itertools.chain.from_iterable(itertools.zip_longest(*wanted))), beyond):
            limit = _CHEAP_TENSOR if sizes is beyond else _LARGEST_TENSOR
            if sizes not in tried and thresholds.largest_tensor(sizes) <= limit:
                tried.append(sizes)
                yield sizes

    def empty(self, weights: Sequence[Array]) -> Iterator[Trial]:
        """The other dims are small, unless the shard needs them large."""
        usual = self._valid_sizes[-1] if self._valid_sizes else {}
        return self._with_each(
            0, {name: size if size > max(UNEQUAL_SIZES) else 4 for name, size in usual.items()}, weights
        )

    def _with_few_rows(self, least: Sizes, weights: Sequence[Array]) -> Iterator[Trial]:
        """A product has code of its own for these."""
        for symbol, size in itertools.product(self._symbols[-1:], _FEW_ROWS):
            if trial := self._draw({**least, symbol: size}, Style.ORDINARY, weights):
                yield trial

    def _with_each(self, size: int, others: Sizes, weights: Sequence[Array]) -> Iterator[Trial]:
        for symbol in self._symbols:
            if symbol not in self._fit.fixed and (
                trial := self._draw({**others, symbol: size}, Style.ORDINARY, weights)
            ):
                yield trial

    def _draw(
        self,
        asked: Sizes,
        style: Style,
        weights: Sequence[Array],
        landmarks: Mapping[str, Sequence[Landmark]] | None = None,
        exactly: Mapping[str, int] = {},
    ) -> Trial | None:
        try:
            sizes = self._turns.fitted(self._fit(asked))
            shapes = [_evaluate(each.shape, sizes) for each in self._inputs]
        except ZeroDivisionError:
            return None
        if any(dim < 0 for shape in shapes for dim in shape) or not self._turns.are_valid(sizes):
            return None
        elements = sum(map(math.prod, shapes))
        if not exactly.items() <= sizes.items():
            return None
        chosen = [size for name, size in sizes.items() if name not in exactly]
        if max(chosen, default=0) > max(UNEQUAL_SIZES) and elements > _MAX_DYNAMIC_ELEMENTS:
            return None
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
                if self._lengths and not self._lengths.are_modest(self.feeds(inputs, weights)):
                    self.refusal = f"a float that may become a size is above {LONGEST:,}"
                    return None
                return Trial(asked, style, inputs, weights, *self._oracle.run(self.feeds(inputs, weights)))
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
        limit = min(_evaluate(role.limits, _Defaulting(1, sizes)))
        return kind in (Kind.INDEX, Kind.LABEL) and 0 <= number < limit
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
