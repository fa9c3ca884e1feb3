"""Numbers a variant's values and constants, and writes down its plan."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from farm.model.constants import Weight
from farm.planning.placed import Placement, label
from farm.planning.plan import (
    Constant,
    IndexAssumption,
    IndexAssumptions,
    Peak,
    PlannedStep,
    ShardCall,
    SizeAssumption,
    Terminal,
    VariantPlan,
)
from farm.planning.prepare import VariantGraph
from farm.planning.steps import direct_predecessors, placed_nodes, predecessors
from passes.assumptions.agreements import Agreement, agreements, limits
from passes.assumptions.indexing import CheapValues, Index
from passes.graph.edges import constant_of, operands
from passes.shapes import Expr, Unknown
from passes.shards import Use, encapsulate
from workers import backend


class Wiring:
    def __init__(self, prepared: VariantGraph) -> None:
        self._prepared, self._model, self._shapes = prepared, prepared.model, prepared.shapes
        self._cheap = CheapValues(self._model.graph, self._shapes)
        self._values: dict[ir.Value, int] = {}
        self._parameters: dict[ir.Value, int] = {}
        self._symbols: dict[str, tuple[int, int]] = {}
        self._constants: list[Constant] = []
        self._shards: dict[str, bytes] = {}

    def plan(self, placed: Sequence[Placement], peak: Peak) -> VariantPlan:
        graph, after = self._model.graph, predecessors(placed)
        inputs = tuple(self._input(value) for value in graph.inputs)
        steps = tuple(map(self._step, placed, after, direct_predecessors(after)))
        outputs = tuple(self._output(value) for value in graph.outputs)
        has_code = any(each.part for each in placed)  # onnxruntime checks for itself.
        sizes = self._sizes(placed, has_code)
        by_shape, by_contents = self._indices() if has_code else (None, None)
        ends_fit = all(backend.takes_type(self._shapes.dtype(v)) for v in (*graph.inputs, *graph.outputs))
        return VariantPlan(
            values=tuple((value.name or "", self._dtype(value)) for value in self._values),
            constants=tuple(self._constants),
            inputs=inputs,
            outputs=outputs,
            steps=steps,
            shards=self._shards,
            is_all_compiled=ends_fit and not any(each.outside for each in placed),
            symbols=self._symbols,
            sizes=sizes,
            indices_by_shape=by_shape,
            indices_by_contents=by_contents,
            peak=peak,
            reproducers={
                f"{item.reproducer_name}/{name}": content
                for each in placed
                for item in each.outside
                for name, content in item.reproducer.items()
            },
        )

    def _number(self, value: ir.Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _parameter(self, value: ir.Value) -> int:
        if value not in self._parameters:
            self._parameters[value] = len(self._constants)
            self._constants.append(_constant(value))
        return self._parameters[value]

    def _dtype(self, value: ir.Value) -> str:
        dtype = self._shapes.dtype(value)
        return "" if isinstance(dtype, Unknown) else dtype.numpy().name

    def _input(self, value: ir.Value) -> Terminal:
        default = self._parameter(value) if value.is_initializer() else None
        return input_terminal(value, self._number(value), default)

    def _output(self, value: ir.Value) -> Terminal:
        dtype, shape = self._shapes.dtype(value), self._shapes.shape(value)
        return Terminal(
            value=self._number(value),
            type=_type(value.type if isinstance(dtype, Unknown) else ir.TensorType(dtype)),
            shape=None
            if isinstance(shape, Unknown)
            else tuple(str(dim) if dim.constant is None else dim.constant for dim in shape),
        )

    def _step(self, placed: Placement, after: tuple[int, ...], directly: tuple[int, ...]) -> PlannedStep:
        shapes = map(self._shapes.shape, placed.use.inputs if placed.part else ())
        dims = dict.fromkeys(dim for shape in shapes if not isinstance(shape, Unknown) for dim in shape)
        doubtful = [dim for dim in dims if not dim.is_known_not(0) and self._cheap.are_over_input_dims([dim])]
        return PlannedStep(
            call=self._call(placed.use),
            is_compiled=placed.part is not None,
            nodes=placed_nodes(placed, self._shapes),
            after=after,
            directly_after=directly,
            dims_that_may_be_zero=tuple(map(self._written, doubtful)),
        )

    def _call(self, use: Use) -> ShardCall:
        self._shards[use.shard.digest] = use.shard.graph
        return ShardCall(
            shard=use.shard.digest,
            inputs=tuple(map(self._number, use.inputs)),
            constants=tuple(map(self._parameter, use.parameters)),
            outputs=tuple(map(self._number, use.outputs)),
        )

    def _sizes(self, placed: Sequence[Placement], has_code: bool) -> tuple[SizeAssumption, ...]:
        graph = self._model.graph
        if not self._prepared.dynamic_inputs:
            return ()
        assumed = (agreements(graph, self._shapes) if has_code else {}) | limits(self._shapes)
        equal_in: dict[Agreement, list[int]] = {}
        for number, step in enumerate(placed):
            for agreement in self._prepared.equalities(step.use.nodes).rests_on if step.part else ():
                equal_in.setdefault(agreement, []).append(number)
        homes = {node: number for number, each in enumerate(placed) for node in each.use.nodes}
        return tuple(
            SizeAssumption(
                node=label(nodes[0]),
                left=self._written(each.left),
                right=self._written(each.right),
                may_broadcast=each.may_broadcast,
                steps=tuple(sorted({homes[node] for node in nodes if node in homes})),
                equal_in=tuple(equal_in.get(each, ())),
            )
            for each, nodes in assumed.items()
            if self._cheap.are_over_input_dims([each.left, each.right])
        )

    def _indices(self) -> tuple[IndexAssumptions, IndexAssumptions]:
        """Those that the inputs' shapes decide, and those that their contents do."""
        cheap = self._cheap
        distinct: dict[Hashable, Index] = {}
        for index in cheap.indices():
            distinct.setdefault(
                (cheap.from_dims(index.value) or index.value, index.limits, index.when), index
            )
        by_shape, by_contents = (
            self._index_assumptions([i for i in distinct.values() if cheap.read_contents(i.reads) == kind])
            for kind in (False, True)
        )
        return by_shape, by_contents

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
            if value.is_graph_input() or (use and value in use.outputs):
                continue
            elements, shape = cheap.from_dims(value), self._shapes.shape(value)
            if elements is None or isinstance(shape, Unknown):
                constants[self._number(value)] = self._parameter(value)
            else:
                dims = tuple(dim.constant or 0 for dim in shape)
                size_tensors[self._number(value)] = (dims, tuple(map(self._written, elements)))
        return IndexAssumptions(
            indices=tuple(map(self._index_assumption, kept)),
            makers=self._call(use) if use else None,
            from_sizes=size_tensors,
            constants=constants,
        )

    def _index_assumption(self, index: Index) -> IndexAssumption:
        cheap = self._cheap
        read = {index.value, *(value for node in cheap.makers([index.value]) for value in operands(node))}
        return IndexAssumption(
            node=label(index.node),
            value=self._number(index.value),
            limits=tuple(map(self._written, index.limits)),
            inputs=tuple(value.name or "" for value in self._model.graph.inputs if value in read),
            when=tuple((self._number(value), wanted) for value, wanted in index.when),
        )

    def _written(self, expression: Expr) -> str:
        """Notes where its symbols get their sizes."""
        for symbol in expression.symbols():
            assert symbol.source is not None
            self._symbols[symbol.name] = (self._values[symbol.source], symbol.index)
        return str(expression)


def input_terminal(value: ir.Value, number: int, default: int | None) -> Terminal:
    dims = None if value.shape is None else tuple(map(_declared, value.shape))
    return Terminal(value=number, type=_type(value.type), shape=dims, default=default)


def _constant(value: ir.Value) -> Constant:
    tensor = constant_of(value) if value.const_value is None else value.const_value
    assert tensor is not None
    constant = Constant(name=value.name or "", dtype=int(tensor.dtype), shape=tuple(tensor.shape.numpy()))
    if isinstance(tensor, Weight):
        return constant.model_copy(update={"weight": tensor.number, "name": ""})
    is_text = tensor.dtype == ir.DataType.STRING
    data = ir.serde.serialize_tensor(tensor).SerializeToString() if is_text else tensor.tobytes()
    return constant.model_copy(update={"data": bytes(data)})


def _declared(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?") else str(dim.value)


def _type(declared: ir.TypeProtocol | None) -> str:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return (
            f"{'seq' if isinstance(declared, ir.SequenceType) else 'optional'}({_type(declared.elem_type)})"
        )
    return "" if declared is None else f"tensor({str(declared.dtype).lower()})"
