"""The engine: runs rules on demand, producers first, and remembers the answers."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod
from typing import NoReturn

import onnx_ir as ir

from passes.graph.edges import attribute_tensor, bodies, captures
from passes.graph.search import sources_first
from passes.graph.withheld import Withheld
from passes.ops import Trait, ops_with, record_of
from passes.ops.record.view import MisfitError, NodeView, UndecidedError, describe, no_rule
from passes.shapes import builtin, exactness
from passes.shapes.foreign import runtime_of
from passes.shapes.twins import Twins, fingerprint
from passes.symbolic.answers import ShapeError
from passes.symbolic.expr import Expr
from passes.symbolic.info import (
    FLOATS,
    MAX_ELEMENTS,
    Element,
    Info,
    Output,
    describe_tensor,
    is_followed,
    seen_from_outside,
)
from passes.symbolic.symbols import SymbolTable

MAX_COMPLEXITY = 64  # a longer expression becomes a fresh symbol, which keeps the cost of a node bounded
_INT64_LIMIT = 2**63
_CONTROLS = ops_with(Trait.CONTROL)


class Inference:
    """The answers for the main graph and its bodies, or for one call of a function."""

    def __init__(self, model: ir.Model, symbols: SymbolTable, graph: ir.Graph) -> None:
        self.model = model
        self.symbols = symbols
        self.infos: dict[ir.Value, Info] = {}
        self._graph = graph
        self._opsets = {**model.opset_imports, **graph.opset_imports}
        self._arguments: Mapping[str, ir.Attr] = {}
        self._callers: tuple[ir.Function, ...] = ()
        self._always_runs = True
        self._interned: dict[Hashable, Info] = {}
        self._memo: dict[Hashable, list[Info]] = {}
        self._twins = Twins(self.infos)
        self._owners: dict[ir.Graph | None, ir.Node] = {}

    def info(self, value: ir.Value) -> Info:
        if (known := self.infos.get(value)) is not None:
            return known
        if (node := value.producer()) is None:
            return self._leaf(value)
        for each in sources_first([node], self._waits_for, _refuse_cycle):
            self.infos.update(zip(each.outputs, self._infer(each), strict=True))
        return self.infos[value]

    def view(self, node: ir.Node) -> NodeView:
        inputs = [None if value is None else self.info(value) for value in node.inputs]
        return NodeView(node, self._opsets.get(node.domain, 1), self._attributes(node), inputs, self)

    def infer_body(self, body: ir.Graph, inputs: Sequence[Output]) -> list[Info]:
        for graph in (body, *body.subgraphs()):
            for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
                self.infos.pop(value, None)
        for value, seed in zip(body.inputs, inputs, strict=True):
            self.infos[value] = self._settle(value, seed)
        return [self.info(value) for value in body.outputs]

    def ask_onnx(self, view: NodeView) -> list[Output]:
        return builtin.infer(view, no_rule(view.node), runtime_of(self.model))

    def is_held_exactly(self, view: NodeView, expr: Expr, dtype: ir.DataType | None) -> bool:
        return exactness.is_held_exactly(view, expr, dtype)

    def _settle(
        self, value: ir.Value, result: Output, sizes: frozenset[Expr] = frozenset(), from_weight: bool = False
    ) -> Info:
        """Turns a rule's result into an Info, with a fresh symbol for each dim that it left open."""
        shape = None
        if result.shape is not None:
            shape = tuple(
                self.symbols.fresh(value, "shape", axis) if dim is None or _too_long(dim) else Expr.of(dim)
                for axis, dim in enumerate(result.shape)
            )
        elements = _followed(result.elements, shape)
        if elements is None:
            sizes, from_weight = frozenset(), False
        # 0.0 equals -0.0, but they print differently.
        contents = repr(elements) if elements and result.dtype in FLOATS else elements
        key = (result.dtype, shape, contents, result.reason, result.container, sizes, from_weight)
        if (info := self._interned.get(key)) is None:
            info = Info(result.dtype, shape, elements, result.reason, result.container, sizes, from_weight)
            self._interned[key] = info
        return info

    def _waits_for(self, node: ir.Node) -> Iterator[ir.Node]:
        for operand in [*node.inputs, *captures(node)] if node.op_type in _CONTROLS else node.inputs:
            if operand is not None and operand not in self.infos:
                if (producer := operand.producer()) is None:
                    self._leaf(operand)
                else:
                    yield producer

    def _leaf(self, value: ir.Value) -> Info:
        # Before IR version 4, every initializer had to be listed as an input, and none could be overridden.
        if value.const_value is not None and (not value.is_graph_input() or self.model.ir_version < 4):
            info = self._constant(value, value.const_value)
        elif value.graph is self.model.graph:
            info = self._settle(value, self.symbols.describe_input(value))
        else:
            if value.graph not in self._owners:
                self._owners = {body: node for node in self._graph.all_nodes() for body in bodies(node)}
            owner = self._owners.get(value.graph)
            if owner is not None and owner.outputs:
                self.info(owner.outputs[0])  # which seeds the body's inputs
            dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
            reason = f'nothing is known of what feeds "{value.name}"'
            info = self.infos.get(value) or self._settle(value, Output(dtype, None, reason=reason))
        self.infos[value] = info
        return info

    def _constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Info:
        dtype, dims = tensor.dtype, tuple(tensor.shape.numpy())
        is_read = is_followed(dtype, prod(dims)) and all(dims) and not isinstance(tensor, Withheld)
        key = (dtype, dims, tensor.tobytes() if is_read else b"")
        if key not in self._interned:  # exporters repeat a few small constants thousands of times
            from_weight = dtype in FLOATS and bool(dims)
            self._interned[key] = self._settle(value, describe_tensor(tensor), from_weight=from_weight)
        return self._interned[key]

    def _infer(self, node: ir.Node) -> list[Info]:
        attributes = self._attributes(node)
        if node.op_type == "Constant" and not node.domain:
            for name, attribute in attributes.items():
                if (tensor := attribute_tensor(name, attribute)) is not None:
                    return [self._constant(value, tensor) for value in node.outputs]
        known = self.infos
        inputs = tuple([None if v is None else known[v] if v in known else self.info(v) for v in node.inputs])
        settings = tuple([(name, fingerprint(attribute)) for name, attribute in attributes.items()])
        key = (node.op_type, node.domain, node.overload, len(node.outputs), settings, inputs)
        if (infos := self._memo.get(key)) is not None:
            return infos

        view = NodeView(node, self._opsets.get(node.domain, 1), attributes, inputs, self)
        try:
            results = self._apply(view)
            for result in results:
                if any(d is not None and (Expr.of(d).constant or 0) < 0 for d in result.shape or ()):
                    raise MisfitError(f"the result would be {_show(result.shape)}")
        except MisfitError as error:
            shapes = ", ".join(_show(info.shape) for info in inputs[:8] if info is not None)
            message = f"{describe(node)}: {error} (operands: {shapes})"
            if self._always_runs and node.graph is self._graph:
                raise ShapeError(message) from None
            view.reusable = False
            results = builtin.infer_dtypes(view, message)
        if len(results) < len(node.outputs):
            results = results + view.declared(f"no rule covers {describe(node)}")[len(results) :]

        complete = all(map(_is_complete, results))
        if not complete and node.graph is self.model.graph and (twin := self._twins.earlier(node)):
            return [self.infos[value] for value in twin.outputs]
        sizes, from_weight = _provenance(view) if any(r.elements for r in results) else (frozenset(), False)
        infos = [self._settle(v, r, sizes, from_weight) for v, r in zip(node.outputs, results, strict=False)]
        if view.reusable and complete:
            self._memo[key] = infos
        return infos

    def _apply(self, view: NodeView) -> list[Output]:
        node = view.node
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            return self._call_function(view, function)
        record = record_of(node)
        if record.shape is None or view.opset < record.since:
            return self.ask_onnx(view)
        if record.has(Trait.CONTROL):  # Its answer rests on more than its operands.
            view.reusable = False
        try:
            results = record.shape(view)
        except ShapeError:  # A fault of the graph, which was met in a body.
            raise
        except UndecidedError as undecided:
            return builtin.infer(view, str(undecided))
        except (IndexError, ValueError, ZeroDivisionError) as error:  # such as a block size of 0
            return builtin.infer_dtypes(view, f"{describe(node)} is malformed: {error}")
        return [results] if isinstance(results, Output) else results

    def _attributes(self, node: ir.Node) -> Mapping[str, ir.Attr]:
        """With references to the enclosing function's attributes resolved."""
        if not node.attributes:
            return {}
        resolved = {}
        for name, attribute in node.attributes.data.items():
            if attribute.ref_attr_name is None:
                resolved[name] = attribute
            elif attribute.ref_attr_name in self._arguments:
                resolved[name] = self._arguments[attribute.ref_attr_name]
        return resolved

    def _call_function(self, view: NodeView, function: ir.Function) -> list[Output]:
        if function in self._callers:
            return view.declared(f'function "{function.name}" calls itself')
        inner = Inference(self.model, self.symbols.for_call(), function.graph)
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        inner._arguments = {**defaults, **view.attributes}
        inner._callers = (*self._callers, function)
        inner._always_runs = self._always_runs and view.node.graph is self._graph
        inner._interned = self._interned
        if inner._opsets == self._opsets:
            inner._memo = self._memo
        passed = [*view.inputs, *[None] * len(function.inputs)]
        inner.infos.update(zip(function.inputs, passed, strict=False))  # type: ignore[arg-type]
        try:
            outputs = [inner.info(value) for value in function.outputs[: len(view.node.outputs)]]
        except ShapeError as error:
            raise ShapeError(f"in {describe(view.node)}: {error}") from None
        results = [seen_from_outside(info, [function.graph]) for info in outputs]
        if any(info is not None and info.from_weight for info in outputs):
            results = [result._replace(elements=None) for result in results]
        return results


def _refuse_cycle(nodes: list[ir.Node]) -> NoReturn:
    raise ShapeError("the graph has a cycle: " + " -> ".join(map(describe, nodes)))


def _provenance(view: NodeView) -> tuple[frozenset[Expr], bool]:
    """The dims that a node's computed elements come from, and whether they come from a weight."""
    if record_of(view.node).has(Trait.MEASURES):
        return frozenset(
            d for d in view.input(0).shape or () if d.constant is None and not d.singleton()
        ), False
    operands = [info for info in view.inputs[: 1 if view.op == "CastLike" else None] if info is not None]
    sizes = frozenset(size for info in operands for size in info.sizes)
    return sizes if len(sizes) <= 8 else frozenset(), any(info.from_weight for info in operands)


def _too_long(item: object) -> bool:
    if not isinstance(item, Expr):
        return False
    if item.constant is not None:
        return not -_INT64_LIMIT <= item.constant < _INT64_LIMIT
    return item.complexity() > MAX_COMPLEXITY or any(abs(f) >= _INT64_LIMIT for _, f in item.terms)


def _followed(items: Sequence[Element] | None, shape: tuple[Expr, ...] | None) -> tuple[Element, ...] | None:
    if items is None or shape is None or len(items) > MAX_ELEMENTS:
        return None
    if any(dim.constant is None for dim in shape) or prod(dim.constant or 0 for dim in shape) != len(items):
        return None
    kept = tuple(None if _too_long(item) else item for item in items)
    return None if kept and all(item is None for item in kept) else kept


def _is_complete(result: Output) -> bool:
    return result.shape is not None and not any(dim is None or _too_long(dim) for dim in result.shape)


def _show(shape: Sequence[object] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join('?' if d is None else str(d) for d in shape)}]"
