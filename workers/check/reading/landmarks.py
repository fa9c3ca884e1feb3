"""Finds the input values at which a shard's comparisons change their answer."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.ops import Trait, record_of
from passes.shapes import ShapeAnalysis, Unknown
from workers.check.compare import Array
from workers.check.reading.spans import SAME_ELEMENTS

Number = int | float

_MOST_CONSTANTS = 8
_MOST_STEPS = 64


@dataclass(frozen=True)
class Landmark:
    number: Number
    fills: bool
    """What is compared is a summary of the tensor, such as its mean, so all of it must be near the number."""


@dataclass(frozen=True)
class _Aim:
    """Numbers on each side of a constant, at three distances. Each step towards the input may lose the nearest."""

    exact: tuple[Number, ...]
    near: tuple[Number, ...]
    far: tuple[Number, ...]
    fills: bool = False

    def mapped(self, inverse: Callable[[Any], tuple[Number, ...]], *, is_exact: bool = True) -> "_Aim":
        exact, near, far = (
            tuple(y for x in each for y in inverse(x)) for each in (self.exact, self.near, self.far)
        )
        return _Aim(exact if is_exact else (), near, far, self.fills)


def find_landmarks(
    graph: ir.Graph, shapes: ShapeAnalysis, weights: Mapping[str, Array]
) -> dict[str, list[Landmark]]:
    """By the name of the input. A constant that is a parameter has its value in `weights`."""
    search = _Search(shapes, weights)
    found: dict[str, dict[Landmark, None]] = {}
    for node in graph.all_nodes():
        for value, number in search.compared(node):
            first = _aim_at(number, search.dtype(value))
            if record_of(node).has(Trait.BOUNDS):
                # Just past a bound, the result is within the tolerance either way.
                first = _Aim(first.far, first.far, first.far)
            for name, aim in search.inputs_behind(value, first):
                numbers = aim.exact or (aim.far if aim.fills else aim.near)
                found.setdefault(name, {}).update((Landmark(each, aim.fills), None) for each in numbers)
    return {name: list(landmarks) for name, landmarks in found.items()}


def _aim_at(number: Number, dtype: np.dtype[Any]) -> _Aim:
    if dtype.kind in "iu":
        steps = (number, number - 1, number + 1)
        return _Aim(steps, steps, steps)
    if not math.isfinite(number):
        return _Aim((number,), (), ())
    near, far = max(abs(number), 1) / 64, max(abs(number) / 4, 1)
    # The neighbours of 0 are subnormal, and a CPU may be told to take those for 0.
    beside = [float(np.nextafter(dtype.type(number), dtype.type(way * math.inf))) for way in (-1, 1)]
    exact = (number, *(beside if abs(number) > 2.0**-14 else (number - 2.0**-10, number + 2.0**-10)))
    return _Aim(exact, (number - near, number + near), (number - far, number + far))


class _Search:
    def __init__(self, shapes: ShapeAnalysis, weights: Mapping[str, Array]) -> None:
        self._shapes, self._weights = shapes, weights

    def dtype(self, value: ir.Value) -> np.dtype[Any]:
        dtype = self._shapes.dtype(value)
        return np.dtype(bool) if isinstance(dtype, Unknown) else dtype.numpy()

    def compared(self, node: ir.Node) -> Iterator[tuple[ir.Value, Number]]:
        given = [value for value in node.inputs if value is not None]
        record = record_of(node)
        if record.thresholds is not None:
            yield from ((given[0], number) for number in record.thresholds(self._shapes.view(node)))
        if not record.has(Trait.COMPARES | Trait.BOUNDS) or self.dtype(given[0]).kind in "bO":
            return
        # A bound near the end of the type stands for none, and values that large would overflow what follows.
        largest = (
            math.inf if record.has(Trait.COMPARES) else 1e3 if self.dtype(given[0]).itemsize <= 2 else 1e9
        )
        numbers = [number for value in given for number in self._numbers(value) if abs(number) <= largest]
        yield from ((value, number) for value in given if not self._numbers(value) for number in numbers)

    def inputs_behind(self, start: ir.Value, first: _Aim) -> Iterator[tuple[str, _Aim]]:
        pending = [(start, first)]
        for _ in range(_MOST_STEPS):
            if not pending:
                return
            value, aim = pending.pop()
            if (producer := value.producer()) is not None:
                pending += self._before(producer, aim)
            elif value.name and value.name not in self._weights and constant_of(value) is None:
                yield value.name, aim

    def _before(self, node: ir.Node, aim: _Aim) -> list[tuple[ir.Value, _Aim]]:
        """What the node's operands must be for its result to be `aim`, where that is easy to tell."""
        op, given = node.op_type, [value for value in node.inputs if value is not None]
        if op == "Cast":
            return [(given[0], _before_cast(aim, self.dtype(given[0]), self.dtype(node.outputs[0])))]
        if op in ("Concat", "Max", "Min", "Where"):
            return [(value, aim) for value in given[op == "Where" :]]
        if op in SAME_ELEMENTS or op in ("Ceil", "Clip", "Floor", "Mod", "Relu", "Round"):
            return [(given[0], aim)]
        if op in ("Abs", "Neg"):
            return [(given[0], aim.mapped(lambda y: (y, -y) if op == "Abs" else (-y,)))]
        if record_of(node).has(Trait.SUMMARISES):
            exact = aim.exact if self.dtype(given[0]).kind in "iu" else ()
            return [(given[0], _Aim(exact, aim.near, aim.far, fills=True))]
        if op in ("Add", "Div", "Mul", "Sub"):
            return [each for place in (0, 1) for each in self._before_arithmetic(op, given, place, aim)]
        return []

    def _before_arithmetic(
        self, op: str, given: list[ir.Value], place: int, aim: _Aim
    ) -> list[tuple[ir.Value, _Aim]]:
        numbers = self._numbers(given[1 - place])
        if len(numbers) != 1 or not math.isfinite(k := numbers[0]) or not k or (op, place) == ("Div", 1):
            return []
        is_integer = isinstance(k, int)
        inverses: dict[str, Callable[[Any], tuple[Number, ...]]] = {
            "Add": lambda y: (y - k,),
            "Div": lambda y: (y * k,),
            "Mul": lambda y: (y // k, y // k + 1) if is_integer else (y / k,),
            "Sub": lambda y: (k - y if place else y + k,),
        }
        return [(given[place], aim.mapped(inverses[op], is_exact=is_integer))]

    def _numbers(self, value: ir.Value) -> list[Number]:
        """A few of a constant's or a parameter's elements. None for any other value."""
        while (producer := value.producer()) and producer.op_type in SAME_ELEMENTS and producer.inputs[0]:
            value = producer.inputs[0]
        tensor = constant_of(value)
        array = self._weights.get(value.name or "") if tensor is None else tensor.numpy()
        if array is None or array.dtype.kind in "bOUS":
            return []
        first = array.reshape(-1)[:64]
        numbers = (first if array.dtype.kind in "iu" else first.astype(np.float64)).tolist()
        return [number for number in dict.fromkeys(numbers) if not math.isnan(number)][:_MOST_CONSTANTS]


def _before_cast(aim: _Aim, source: np.dtype[Any], target: np.dtype[Any]) -> _Aim:
    if source.kind in "iu" and target.kind not in "iu":
        return aim.mapped(lambda y: (math.floor(y), math.ceil(y)) if math.isfinite(y) else ())
    return aim.mapped(lambda y: (y,), is_exact=target.kind in "iu" or target.itemsize >= source.itemsize)
