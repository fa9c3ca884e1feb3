"""Writes down what a variant's compiled code takes for granted of its inputs' sizes."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from farm_runtime.bundle.program import SizeGuard
from passes.needs.agreements import agreements, are_over, limits
from passes.shapes import Expr
from passes.symbolic.naming import identifier
from workers.planning.cutting.placed import PlacedStep, label
from workers.planning.merging.numbering import Numbering
from workers.planning.preparing.prepare import VariantGraph


class Assuming:
    def __init__(self, prepared: VariantGraph, numbering: Numbering, bodies: Mapping[ir.Graph, int]) -> None:
        """`bodies` are those that are cut, with their numbers."""
        self._prepared, self._model, self._shapes = prepared, prepared.model, prepared.shapes
        self._numbering = numbering
        self._homes: dict[ir.Graph, int | None] = {self._model.graph: None, **bodies}
        self.symbols: dict[str, tuple[int, int]] = {}
        """Of all that it has written: the input value and axis that give each its size."""

    def sizes(self, placed: Sequence[PlacedStep]) -> tuple[SizeGuard, ...]:
        """A node that falls back gets none, because onnxruntime tests it."""
        if not self._prepared.dynamic_inputs:
            return ()
        steps = {node: number for number, each in enumerate(placed) if each.part for node in each.use.nodes}
        assumed = [
            (body, agreements(filter(steps.__contains__, graph), self._shapes))
            for graph, body in self._homes.items()
        ]
        found = (
            SizeGuard(
                node=label(nodes[0]),
                left=self.written(each.left),
                right=self.written(each.right),
                may_broadcast=each.may_broadcast,
                unready=tuple(sorted({steps[node] for node in nodes if node in steps})),
                body=body,
                rule=each.rule,
            )
            for body, own in (*assumed, (None, limits(self._shapes)))
            for each, nodes in own.items()
            if are_over((each.left, each.right), self._prepared.dynamic_inputs)
        )
        return (*self._ties(), *found)

    def _ties(self) -> Iterator[SizeGuard]:
        """A branch that is not cut has been dropped, or is left to onnxruntime."""
        for tie in self._prepared.branch_inputs.ties:
            if (home := (self._model.graph, *tie.undecided)[-1]) in self._homes:
                yield SizeGuard(
                    node=label(next(iter(tie.place[0].consumers()), None) or self._model.graph[0]),
                    left=self._own_symbol(*tie.place),
                    right=self._own_symbol(*tie.source),
                    may_broadcast=False,
                    body=self._homes[home],
                    rule="the model gives these dims one name",
                )

    def _own_symbol(self, value: ir.Value, axis: int) -> str:
        number = self._numbering.number(value)
        name = identifier(f"{value.name}_input{number}_dim{axis}")
        self.symbols[name] = (number, axis)
        return name

    def written(self, expression: Expr) -> str:
        """Notes where its symbols get their sizes."""
        for symbol in expression.symbols():
            assert symbol.source is not None
            self.symbols[symbol.name] = (self._numbering.values[symbol.source], symbol.index)
        return str(expression)
