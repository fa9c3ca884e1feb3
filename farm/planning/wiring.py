"""Numbers a variant's values and parameters, and writes down its program."""

from collections.abc import Sequence

import onnx_ir as ir

from farm.bundle.program import Guards, IndexGuard, Port, Program, SizeGuard, Step, Value
from farm.model.graph import Weight
from farm.planning.placed import Placed, label
from farm.planning.plan import Constant
from farm.planning.prepare import Prepared
from passes.agreements import agreements
from passes.edges import operands, post_order
from passes.indexing import indices_from_inputs
from passes.shapes import Expr, Unknown
from passes.shards import Use, encapsulate
from workers.iree_backend.support import TYPES


class Wiring:
    def __init__(self, prepared: Prepared) -> None:
        self._model, self._shapes = prepared.model, prepared.shapes
        self._values: dict[ir.Value, int] = {}
        self._parameters: dict[ir.Value, int] = {}
        self._symbols: dict[str, tuple[int, int]] = {}
        self.constants: list[Constant] = []
        self.shards: dict[str, bytes] = {}

    def program(self, placed: Sequence[Placed]) -> Program:
        graph = self._model.graph
        inputs = tuple(self._input(value) for value in graph.inputs)
        steps = tuple(self._placed_step(each) for each in placed)
        outputs = tuple(self._output(value) for value in graph.outputs)
        guards = self._guards() if any(each.part for each in placed) else Guards()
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

    def _placed_step(self, placed: Placed) -> Step:
        if placed.part is None:
            return self._step(placed.use)
        verdict = placed.part.outcome.tried.verdict
        is_static = all(dim.isdigit() for facts in placed.use.shard.inputs if facts for dim in facts.shape)
        compiled = {
            "piece": placed.code.piece.prefix if placed.code else "",
            "handles_empty": is_static or bool(verdict and verdict.handles_empty),
        }
        return self._step(placed.use).model_copy(update=compiled)

    def _step(self, use: Use) -> Step:
        self.shards[use.shard.digest] = use.shard.graph
        return Step(
            shard=use.shard.digest,
            piece=None,
            inputs=tuple(map(self._number, use.inputs)),
            parameters=tuple(map(self._parameter, use.parameters)),
            outputs=tuple(map(self._number, use.outputs)),
        )

    def _guards(self) -> Guards:
        graph = self._model.graph
        is_dynamic = any(value.shape is None or not value.shape.is_static() for value in graph.inputs)
        sizes = tuple(
            SizeGuard(
                node=label(node), left=str(each.left), right=str(each.right), may_broadcast=each.may_broadcast
            )
            for each, node in (agreements(graph, self._shapes) if is_dynamic else {}).items()
            if self._from_input_dims([each.left, each.right])
        )
        indices: dict[tuple[ir.Value, tuple[Expr, ...]], IndexGuard] = {}
        nodes, needed = set(graph), dict[ir.Node, None]()
        for index in indices_from_inputs(graph, self._shapes):
            if (index.value, index.limits) not in indices and self._from_input_dims(index.limits):
                makers = post_order([index.value], nodes)
                needed |= dict.fromkeys(makers)
                read = {index.value, *(value for node in makers for value in operands(node))}
                indices[index.value, index.limits] = IndexGuard(
                    node=label(index.node),
                    value=self._number(index.value),
                    limits=tuple(map(str, index.limits)),
                    inputs=tuple(value.name or "" for value in graph.inputs if value in read),
                )
        step = self._step(encapsulate(self._model, self._shapes, [list(needed)])[0]) if needed else None
        computed = {*(step.outputs if step else ()), *(self._values[value] for value in graph.inputs)}
        # The others are read only within the step, where onnxruntime checks them itself.
        kept = tuple(guard for guard in indices.values() if guard.value in computed)
        return Guards(symbols=self._symbols, sizes=sizes, indices=kept, step=step)

    def _from_input_dims(self, expressions: Sequence[Expr]) -> bool:
        """If so, it notes where their symbols get their sizes."""
        symbols = [symbol for expression in expressions for symbol in expression.symbols()]
        places = {
            symbol.name: (self._values[symbol.source], symbol.index)
            for symbol in symbols
            if symbol.kind == "shape"
            and symbol.source is not None
            and symbol.source in self._model.graph.inputs
        }
        if any(symbol.name not in places for symbol in symbols):
            return False
        self._symbols |= places
        return True


def _constant(value: ir.Value) -> Constant:
    tensor = value.const_value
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
