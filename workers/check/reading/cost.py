"""Tells from its shapes what one run of a shard on onnxruntime costs, before anything is allocated."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from passes.graph.edges import nested_nodes, operands
from passes.ops import Trait, record_of
from passes.shapes import Expr, ShapeAnalysis
from passes.symbolic.expr import ZERO, extremum, product, total

_WORK_OF_AN_ELEMENT = 8
"""Writing an element takes about as long as this many multiplications in a product."""


@dataclass(frozen=True)
class Cost:
    memory: int
    """The most bytes that are in use at once, without the weights."""
    work: int
    """In multiplications."""

    def fits(self, budget: "Cost") -> bool:
        return self.memory <= budget.memory and self.work <= budget.work

    def at_least(self, other: "Cost", times: int) -> "Cost":
        return Cost(max(self.memory, times * other.memory), max(self.work, times * other.work))


class Costs:
    def __init__(self, graph: ir.Graph, shapes: ShapeAnalysis, inputs: int) -> None:
        """The graph's first `inputs` are no weights. A body counts as if it ran once."""
        nodes = list(graph)
        last = {value: place for place, node in enumerate(nodes) for value in operands(node)}
        last |= dict.fromkeys(graph.outputs, len(nodes))
        self._lives = [(0, len(nodes), bytes_of(value, shapes)) for value in graph.inputs[:inputs]]
        work: list[Expr] = []
        for place, node in enumerate(nodes):
            for each in (node, *nested_nodes(node)):
                made = [value for value in each.outputs if value.name]
                self._lives += [(place, last.get(value, place), bytes_of(value, shapes)) for value in made]
                self._lives.append((place, place, 4 * hidden_scores(each, shapes)))
                work += _work(each, shapes)
        self._work, self._steps = total(work), len(nodes) + 2

    def at(self, sizes: Mapping[str, int]) -> Cost:
        """A size that is not given counts as 1. Raises ZeroDivisionError for sizes that no run can have."""
        known, changes = defaultdict(lambda: 1, sizes), [0] * self._steps
        for first, last, size in self._lives:
            changes[first] += (count := max(size.evaluate(known), 0))
            changes[last + 1] -= count
        return Cost(max(itertools.accumulate(changes)), self._work.evaluate(known))


def bytes_of(value: ir.Value, shapes: ShapeAnalysis) -> Expr:
    info = shapes.info(value)
    is_number = info.dtype not in (None, ir.DataType.STRING)
    return product(info.shape or ()) * (math.ceil(info.dtype.itemsize) if info.dtype and is_number else 8)


def hidden_scores(node: ir.Node, shapes: ShapeAnalysis) -> Expr:
    """How many scores an attention op holds while it runs."""
    given = shapes.view(node)
    if not record_of(node).has(Trait.ATTENDS) or len(given[0]) < 3:
        return ZERO
    heads = given.attribute("num_heads") or given.attribute("q_num_heads") or 1
    lengths = [shape[-2] for shape in given if len(shape) > 2]
    return product(given[0][:-1]) * (heads if len(given[0]) == 3 else 1) * extremum("max", lengths)


def _work(node: ir.Node, shapes: ShapeAnalysis) -> Iterator[Expr]:
    given = shapes.view(node)
    made = total(product(shapes.info(value).shape or ()) for value in node.outputs if value.name)
    yield made * _WORK_OF_AN_ELEMENT
    yield hidden_scores(node, shapes) * 2 * product(given[0][-1:])
    if (work := record_of(node).work) is not None:
        yield work(given)
