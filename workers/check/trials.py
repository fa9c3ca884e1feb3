"""Chooses the sizes and values at which a shard is checked, and gets onnxruntime's answers for them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards import Shard
from workers.check.compare import Array
from workers.check.oracle import Oracle
from workers.check.roles import Role, input_roles, truncates
from workers.check.values import Generator, Style

Sizes = Mapping[str, int]

_UNEQUAL_SIZES = (3, 19, 5, 7, 11, 13, 17)
_SIZES = (8, 4, 2, 16, 64, 256, 1024, 4096, 1)
"""Tried in turn, until onnxruntime takes one."""
_MAX_DYNAMIC_ELEMENTS = 1 << 22
_DRAWS = 40
_FEW_ELEMENTS = 256
_FEW_NODES = 8


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    style: Style
    inputs: list[Array]
    expected: list[Array]

    def __str__(self) -> str:
        shapes = ", ".join(str(list(array.shape)) for array in self.inputs)
        return f"{self.style.name.lower()} inputs" + (f" of shapes {shapes}" if self.sizes else "")


@dataclass(frozen=True)
class _Operand:
    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[Expr, ...]
    value: tuple[Expr, ...] | None
    role: Role | None


class Trials:
    def __init__(self, shard: Shard, model: ir.Model, shapes: ShapeAnalysis, threads: int) -> None:
        roles = input_roles(model.graph, shapes)
        facts = (*shard.inputs, *shard.parameters)
        described = [_operand(v, f, roles.get(v)) for v, f in zip(model.graph.inputs, facts, strict=True)]
        self._inputs, self._parameters = described[: len(shard.inputs)], described[len(shard.inputs) :]
        self._oracle = Oracle(shard.graph, model, shapes, threads)
        self._generator = Generator(seed=0)
        self._symbols = sorted(
            {s.name for each in self._inputs for e in (*each.shape, *(each.value or ())) for s in e.symbols()}
        )
        self._styles: list[Style] = (
            [each for each in Style if each is not Style.ZEROS] if shard.inputs else [Style.ORDINARY]
        )
        if shard.inputs and _floats_decide_sizes(model, shapes):
            self._styles.remove(Style.LARGE)  # They could ask for any amount of memory.
        dims = [[dim.constant for dim in each.shape] for each in described]
        if not self._symbols and sum(math.prod(filter(None, shape)) for shape in dims) < _FEW_ELEMENTS:
            self._styles *= 3  # A few elements may agree by chance.
        if shard.inputs and shard.nodes <= _FEW_NODES:  # Zeros do not reach far into a graph.
            self._styles.append(Style.ZEROS)
        self.refusal = "no valid sizes were found"
        """Why the last trial that was left out was not valid."""

    def weights(self, style: Style) -> list[Array]:
        smallest = _Defaulting(1)
        return [
            self._generator.weight(_evaluate(each.shape, {}), each.dtype, each.role, style, smallest)
            for each in self._parameters
        ]

    def feeds(self, inputs: Sequence[Array], weights: Sequence[Array]) -> dict[str, Array]:
        names = [each.name for each in (*self._inputs, *self._parameters)]
        return dict(zip(names, (*inputs, *weights), strict=True))

    def valid(self, weights: Sequence[Array]) -> Iterator[Trial]:
        """Every style at sizes that are valid, then the sizes where dynamic code tends to go wrong."""
        for size, doubled in self._starting_sizes():
            even = {s: size * (1 + (s == doubled)) for s in self._symbols}
            unequal = {
                s: max(size * n // 8, 1) for s, n in zip(self._symbols, itertools.cycle(_UNEQUAL_SIZES))
            }
            found = False
            for style, sizes in zip(self._styles, itertools.cycle((unequal, even))):
                trial = self._draw(sizes, style, weights)
                if trial := trial or (self._draw(even, style, weights) if sizes != even else None):
                    found = True
                    yield trial
            if found:
                yield from self._with_each(1, even, weights)
                least = {symbol: each // size for symbol, each in even.items()}
                if len(self._symbols) > 1 and (trial := self._draw(least, Style.SMALL, weights)):
                    yield trial
                return

    def _starting_sizes(self) -> list[tuple[int, str | None]]:
        """A size for all dims, and which has twice that: it may be the sum of two, as a decoder's mask is."""
        if not self._symbols:
            return [(0, None)]
        usual, *others = _SIZES
        doubled = self._symbols if len(self._symbols) > 1 else []
        return [(usual, None), *((usual, symbol) for symbol in doubled), *((size, None) for size in others)]

    def empty(self, weights: Sequence[Array]) -> Iterator[Trial]:
        return self._with_each(0, dict.fromkeys(self._symbols, 4), weights)

    def _with_each(self, size: int, others: Sizes, weights: Sequence[Array]) -> Iterator[Trial]:
        for symbol in self._symbols:
            if trial := self._draw({**others, symbol: size}, Style.ORDINARY, weights):
                yield trial

    def _draw(self, sizes: Sizes, style: Style, weights: Sequence[Array]) -> Trial | None:
        try:
            shapes = [_evaluate(each.shape, sizes) for each in self._inputs]
        except ZeroDivisionError:
            return None
        if any(dim < 0 for shape in shapes for dim in shape):
            return None
        elements = sum(map(math.prod, shapes))
        if sizes and max(sizes.values()) > max(_UNEQUAL_SIZES) and elements > _MAX_DYNAMIC_ELEMENTS:
            return None
        # Axes, sizes and counts given at run time are valid only in some combinations.
        guessing = any(each.value is None and each.dtype.kind == "i" for each in self._inputs)
        for _ in range(_DRAWS if guessing and elements < 4096 else 1):
            inputs = [
                self._input(each, shape, style, sizes)
                for each, shape in zip(self._inputs, shapes, strict=True)
            ]
            try:
                return Trial(sizes, style, inputs, self._oracle.run(self.feeds(inputs, weights)))
            except OnnxRuntimeError as error:
                self.refusal = str(error)
        return None

    def _input(self, operand: _Operand, shape: tuple[int, ...], style: Style, sizes: Sizes) -> Array:
        if operand.value is not None:
            return np.array(_evaluate(operand.value, sizes)).astype(operand.dtype).reshape(shape)
        return self._generator.activation(shape, operand.dtype, operand.role, style, _Defaulting(1, sizes))


class _Defaulting(dict[str, int]):
    """Sizes that depend on data are not known beforehand: index them as if they were this small."""

    def __init__(self, default: int, known: Sizes | None = None) -> None:
        super().__init__(known or {})
        self._default = default

    def __missing__(self, name: str) -> int:
        return self._default


def _floats_decide_sizes(model: ir.Model, shapes: ShapeAnalysis) -> bool:
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        shapes.shape(node.outputs[0])
    return shapes.has_data_dependent_sizes() and any(truncates(node, shapes) for node in nodes)


def _operand(value: ir.Value, facts: Facts | None, role: Role | None) -> _Operand:
    assert facts is not None and value.name, "only tensors of known rank cross into compiled code"
    known = None if facts.value is None else tuple(map(Expr.parse, facts.value))
    return _Operand(
        value.name, ir.DataType(facts.dtype).numpy(), tuple(map(Expr.parse, facts.shape)), known, role
    )


def _evaluate(expressions: Sequence[Expr], sizes: Sizes) -> tuple[int, ...]:
    return tuple(expression.evaluate(sizes) for expression in expressions)
