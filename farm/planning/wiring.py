"""Numbers a variant's values and parameters, and writes down its program."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from farm.model.graph import Weight
from farm.planning.placed import Placement, label
from farm.planning.plan import Constant
from farm.planning.prepare import VariantGraph
from farm_runtime.bundle.program import (
    Guards,
    IndexGuard,
    IndexGuards,
    Port,
    Program,
    ProgramStep,
    SizeGuard,
    SizeTensor,
    Value,
)
from passes.assumptions.agreements import agreements
from passes.assumptions.indexing import CheapValues, Index
from passes.graph.edges import constant_of, operands
from passes.shapes import Expr, Unknown
from passes.shards import Use, encapsulate
from workers.iree_backend.recipes import CAUTIOUS
from workers.iree_backend.support import TYPES


class Wiring:
    def __init__(self, prepared: VariantGraph) -> None:
        self._model, self._shapes = prepared.model, prepared.shapes
        self._values: dict[ir.Value, int] = {}
        self._parameters: dict[ir.Value, int] = {}
        self._symbols: dict[str, tuple[int, int]] = {}
        self.constants: list[Constant] = []
        self.shards: dict[str, bytes] = {}

    def program(self, placed: Sequence[Placement]) -> Program:
        graph = self._model.graph
        inputs = tuple(self._input(value) for value in graph.inputs)
        steps = tuple(self._placed_step(each) for each in placed)
        outputs = tuple(self._output(value) for value in graph.outputs)
        guards = self._guards(placed) if any(each.part for each in placed) else Guards()
        ends_fit = all(self._shapes.dtype(value) in TYPES for value in (*graph.inputs, *graph.outputs))
        return Program(
            values=tuple(Value(name=value.name or "", dtype=self._dtype(value)) for value in self._values),
            inputs=inputs,
            outputs=outputs,
            steps=steps,
            guards=guards,
            is_whole=ends_fit and not any(each.outside for each in placed),
        )

    def _number(self, value: ir.Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _parameter(self, value: ir.Value) -> int:
        if value not in self._parameters:
            self._parameters[value] = len(self.constants)
            self.constants.append(_constant(value))
        return self._parameters[value]

    def _dtype(self, value: ir.Value) -> str:
        dtype = self._shapes.dtype(value)
        return "" if isinstance(dtype, Unknown) else dtype.numpy().name

    def _input(self, value: ir.Value) -> Port:
        dims = None if value.shape is None else tuple(map(_declared, value.shape))
        default = self._parameter(value) if value.is_initializer() else None
        return Port(
            value=self._number(value),
            name=value.name or "",
            type=_type(value.type),
            shape=dims,
            default=default,
        )

    def _output(self, value: ir.Value) -> Port:
        dtype, shape = self._shapes.dtype(value), self._shapes.shape(value)
        return Port(
            value=self._number(value),
            name=value.name or "",
            type=_type(value.type if isinstance(dtype, Unknown) else ir.TensorType(dtype)),
            shape=None
            if isinstance(shape, Unknown)
            else tuple(str(dim) if dim.constant is None else dim.constant for dim in shape),
        )

    def _placed_step(self, placed: Placement) -> ProgramStep:
        piece = placed.code.piece.prefix if placed.code else ""
        compiled = {"piece": piece, "handles_empty": _handles_empty(placed)} if placed.part else {}
        return self._step(placed.use).model_copy(update=compiled)

    def _step(self, use: Use) -> ProgramStep:
        self.shards[use.shard.digest] = use.shard.graph
        return ProgramStep(
            shard=use.shard.digest,
            piece=None,
            inputs=tuple(map(self._number, use.inputs)),
            parameters=tuple(map(self._parameter, use.parameters)),
            outputs=tuple(map(self._number, use.outputs)),
        )

    def _guards(self, placed: Sequence[Placement]) -> Guards:
        graph = self._model.graph
        cheap = CheapValues(graph, self._shapes)
        is_dynamic = any(value.shape is None or not value.shape.is_static() for value in graph.inputs)
        # IREE assumes that a dynamic dim never broadcasts, unless it is told to be cautious.
        strict = {
            node: number
            for number, each in enumerate(placed if is_dynamic else ())
            if each.part and CAUTIOUS not in each.part.outcome.tried.recipe.name
            for node in each.use.nodes
        }
        sizes = tuple(
            SizeGuard(
                node=label(nodes[0]),
                left=self._written(each.left),
                right=self._written(each.right),
                may_broadcast=each.may_broadcast,
                unready=tuple(
                    sorted({strict[node] for node in nodes if each.may_broadcast and node in strict})
                ),
            )
            for each, nodes in (agreements(graph, self._shapes) if is_dynamic else {}).items()
            if cheap.are_over_input_dims([each.left, each.right])
        )
        distinct: dict[Hashable, Index] = {}
        for index in cheap.indices():
            distinct.setdefault(
                (cheap.from_dims(index.value) or index.value, index.limits, index.when), index
            )
        by_shape, by_contents = (
            self._index_guards(cheap, [i for i in distinct.values() if cheap.read_contents(i.reads) == kind])
            for kind in (False, True)
        )
        nonzero = self._nonzero(cheap, placed)
        return Guards(
            symbols=self._symbols, sizes=sizes, nonzero=nonzero, by_shape=by_shape, by_contents=by_contents
        )

    def _nonzero(self, cheap: CheapValues, placed: Sequence[Placement]) -> dict[str, tuple[int, ...]]:
        steps: dict[Expr, dict[int, None]] = {}
        for number, each in enumerate(placed):
            for shape in () if _handles_empty(each) else map(self._shapes.shape, each.use.inputs):
                for dim in () if isinstance(shape, Unknown) else shape:
                    if not dim.is_known_not(0) and cheap.are_over_input_dims([dim]):
                        steps.setdefault(dim, {})[number] = None
        return {self._written(dim): tuple(numbers) for dim, numbers in steps.items()}

    def _index_guards(self, cheap: CheapValues, indices: Sequence[Index]) -> IndexGuards:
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
                size_tensors[self._number(value)] = SizeTensor(
                    shape=tuple(dim.constant or 0 for dim in shape),
                    elements=tuple(map(self._written, elements)),
                )
        return IndexGuards(
            indices=tuple(self._index_guard(cheap, index) for index in kept),
            step=self._step(use) if use else None,
            size_tensors=size_tensors,
            constants=constants,
        )

    def _index_guard(self, cheap: CheapValues, index: Index) -> IndexGuard:
        read = {index.value, *(value for node in cheap.makers([index.value]) for value in operands(node))}
        return IndexGuard(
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


def _handles_empty(placed: Placement) -> bool:
    if placed.part is None:
        return True
    verdict = placed.part.outcome.tried.verdict
    is_static = all(dim.isdigit() for facts in placed.use.shard.inputs if facts for dim in facts.shape)
    return is_static or bool(verdict and verdict.handles_empty)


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
