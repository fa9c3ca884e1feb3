"""Writes down what a variant's compiled code takes for granted of its inputs' sizes, and of indices."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from passes.assumptions.agreements import Agreement, agreements, limits
from passes.assumptions.indexing import CheapValues, Index
from passes.graph.edges import operands
from passes.shapes import Expr, Unknown
from passes.shapes.naming import identifier
from passes.shards import encapsulate
from workers.planning.numbering import Numbering
from workers.planning.placed import Placement, label
from workers.planning.plan import IndexAssumption, IndexAssumptions, SizeAssumption
from workers.planning.prepare import VariantGraph


class Assuming:
    def __init__(
        self, prepared: VariantGraph, cheap: CheapValues, numbering: Numbering, bodies: Mapping[ir.Graph, int]
    ) -> None:
        """`bodies` are those that are cut, with their numbers."""
        self._prepared, self._model, self._shapes = prepared, prepared.model, prepared.shapes
        self._cheap, self._numbering = cheap, numbering
        self._homes: dict[ir.Graph, int | None] = {self._model.graph: None, **bodies}
        self.symbols: dict[str, tuple[int, int]] = {}
        """Of all that it has written: the input value and axis that give each its size."""

    def sizes(self, placed: Sequence[Placement], *, has_code: bool) -> tuple[SizeAssumption, ...]:
        if not self._prepared.dynamic_inputs:
            return ()
        assumed = [(body, agreements(graph, self._shapes)) for graph, body in self._homes.items() if has_code]
        equal_in: dict[Agreement, list[int]] = {}
        for number, step in enumerate(placed):
            for agreement in self._prepared.equalities(step.use.nodes).rests_on if step.part else ():
                equal_in.setdefault(agreement, []).append(number)
        steps = {node: number for number, each in enumerate(placed) for node in each.use.nodes}
        found = (
            SizeAssumption(
                node=label(nodes[0]),
                left=self.written(each.left),
                right=self.written(each.right),
                may_broadcast=each.may_broadcast,
                steps=tuple(sorted({steps[node] for node in nodes if node in steps})),
                equal_in=tuple(equal_in.get(each, ())),
                body=body,
                rule=each.rule,
            )
            for body, own in (*assumed, (None, limits(self._shapes)))
            for each, nodes in own.items()
            if self._cheap.are_over_input_dims([each.left, each.right])
        )
        return (*self._ties(), *found)

    def indices(self) -> tuple[tuple[int | None, IndexAssumptions, IndexAssumptions], ...]:
        cheap = self._cheap
        distinct: dict[ir.Graph, dict[Hashable, Index]] = {}
        for index in cheap.indices():
            key = (cheap.from_dims(index.value) or index.value, index.limits, index.when)
            distinct.setdefault(index.home, {}).setdefault(key, index)
        return tuple(
            (
                self._homes[home],
                self._index_assumptions([i for i in own.values() if not cheap.read_contents(i.reads)]),
                self._index_assumptions([i for i in own.values() if cheap.read_contents(i.reads)]),
            )
            for home, own in distinct.items()
        )

    def _ties(self) -> Iterator[SizeAssumption]:
        """A branch that is not cut has been dropped, or is left to onnxruntime."""
        for tie in self._prepared.branch_inputs.ties:
            if (home := (self._model.graph, *tie.undecided)[-1]) in self._homes:
                yield SizeAssumption(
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

    def _index_assumptions(self, indices: Sequence[Index]) -> IndexAssumptions:
        cheap = self._cheap
        makers = cheap.makers([value for index in indices for value in index.reads])
        use = encapsulate(self._model, self._shapes, [makers])[0] if makers else None
        # An index that is read only within the step is checked there, by onnxruntime.
        hidden = {value for node in makers for value in node.outputs} - set(use.outputs if use else ())
        kept = [index for index in indices if index.value not in hidden]
        read = [*(use.inputs if use else ()), *(value for index in kept for value in index.reads)]
        size_tensors, constants = {}, {}
        for value in read:
            if value in self._model.graph.inputs or (use and value in use.outputs):
                continue
            elements, shape = cheap.from_dims(value), self._shapes.shape(value)
            if elements is None or isinstance(shape, Unknown):
                constants[self._numbering.number(value)] = self._numbering.parameter(value)
            else:
                dims = tuple(dim.constant or 0 for dim in shape)
                size_tensors[self._numbering.number(value)] = (dims, tuple(map(self.written, elements)))
        return IndexAssumptions(
            indices=tuple(map(self._index_assumption, kept)),
            makers=self._numbering.call(use) if use else None,
            from_sizes=size_tensors,
            constants=constants,
        )

    def _index_assumption(self, index: Index) -> IndexAssumption:
        cheap = self._cheap
        read = {index.value, *(value for node in cheap.makers([index.value]) for value in operands(node))}
        return IndexAssumption(
            node=label(index.node),
            value=self._numbering.number(index.value),
            limits=tuple(map(self.written, index.limits)),
            inputs=tuple(value.name or "" for value in self._model.graph.inputs if value in read),
            when=tuple((self._numbering.number(value), wanted) for value, wanted in index.when),
        )

    def written(self, expression: Expr) -> str:
        """Notes where its symbols get their sizes."""
        for symbol in expression.symbols():
            assert symbol.source is not None
            self.symbols[symbol.name] = (self._numbering.values[symbol.source], symbol.index)
        return str(expression)
