"""Finds the sizes at which a shard with dynamic dims starts to behave differently."""

import itertools
import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.ops import Trait, record_of
from passes.ops.elementwise.operators import truncates
from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.symbolic.atoms import Operation

_SAMPLES = (*range(1, 33), *(1 << power for power in range(6, 25)))
_MOST_FOR_EACH = 4
_PAST_THE_STEPS = 300


class Thresholds:
    def __init__(self, graph: ir.Graph, shapes: ShapeAnalysis, symbols: frozenset[str]) -> None:
        """`symbols` are those that the inputs decide."""
        self._shapes = shapes
        gaps: dict[Expr, None] = {}
        behind: dict[ir.Value, frozenset[Expr]] = {}
        for node in graph.all_nodes():
            for value in (value for value in node.outputs if value.name):
                shape, elements = shapes.shape(value), self._elements(value)
                for each in (*(() if isinstance(shape, Unknown) else shape), *elements):
                    gaps |= dict.fromkeys(_clamps(each))
                # Positions and floats computed from a size are not followed, but stay near it.
                given = [operand for operand in node.inputs if operand is not None]
                is_of_sizes = all(operand in behind or constant_of(operand) is not None for operand in given)
                if elements or is_of_sizes:
                    inherited = (size for operand in given for size in behind.get(operand, ()))
                    behind[value] = frozenset(size for size in elements or inherited if size.constant is None)
            if record_of(node).has(Trait.COMPARES | Trait.BOUNDS):
                gaps |= dict.fromkeys(self._compared(node, behind))
            if truncates(shapes.view(node)) and node.inputs[0] in behind:
                # Such integers are buckets or indices, and step at sizes that no comparison tells.
                gaps |= dict.fromkeys(size - _PAST_THE_STEPS for size in behind[node.outputs[0]])
        self._gaps = [gap for gap in gaps if gap.symbols() and symbols >= {s.name for s in gap.symbols()}]
        """Each changes its sign at a threshold."""

    def around(self, symbol: str, others: Mapping[str, int]) -> list[int]:
        """Sizes of `symbol` below, at and above each threshold, while the other symbols stay as they are."""
        found: set[int] = set()
        for gap in self._gaps:
            if any(each.name == symbol for each in gap.symbols()):
                found.update(itertools.islice(_around(gap, symbol, others), _MOST_FOR_EACH))
        return sorted(found)

    def _compared(self, node: ir.Node, behind: Mapping[ir.Value, frozenset[Expr]]) -> Iterator[Expr]:
        given = [value for value in node.inputs if value is not None]
        sides = [self._elements(v) or self._numbers(v) or sorted(behind.get(v, ()), key=str) for v in given]
        for left, right in itertools.combinations(sides, 2):
            pairs = (
                zip(left, right, strict=True) if len(left) == len(right) else itertools.product(left, right)
            )
            yield from (one - other for one, other in pairs)

    def _elements(self, value: ir.Value) -> list[Expr]:
        return [each for each in self._shapes.info(value).elements or () if isinstance(each, Expr)]

    def _numbers(self, value: ir.Value) -> list[Expr]:
        elements = self._shapes.info(value).elements or ()
        return [Expr.of(int(each)) for each in elements if isinstance(each, float) and math.isfinite(each)]


def _clamps(expression: Expr) -> Iterator[Expr]:
    """A min or a max, as in the length of a slice, turns where two of its arguments are equal."""
    for monomial, _ in expression.terms:
        for atom in monomial:
            if isinstance(atom, Operation):
                if atom.op in ("max", "min"):
                    yield from (one - other for one, other in itertools.combinations(atom.args, 2))
                for argument in atom.args:
                    yield from _clamps(argument)


def _around(gap: Expr, symbol: str, others: Mapping[str, int]) -> Iterator[int]:
    def sign(size: int) -> int:
        try:
            number = gap.evaluate({**others, symbol: size})
        except ZeroDivisionError:
            return 0
        return (number > 0) - (number < 0)

    last = 1  # Every dim is tried at 1 anyway.
    for low, high in itertools.pairwise(_SAMPLES):
        if (before := sign(low)) != sign(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if sign(middle) == before else (low, middle)
            for size in (low, high, high + (sign(high) == 0)):
                if size > last:
                    yield (last := size)
