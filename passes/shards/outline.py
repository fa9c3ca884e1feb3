"""An outline is all of a cluster but its constants' values and its boundary facts, as nested tuples.

It is cheap to make and to compare. A shard's graph is written from the outline alone, so nothing that
the outline leaves out can reach the compiler.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passes.graph.edges import GraphError, canonical_order, constant_of, is_constant, nested_nodes
from passes.ops import op_name
from passes.shards.encoding import anonymous_type, attribute_bytes, plain_attributes, serialised
from passes.shards.positions import awaits_scale

FUNCTION_DOMAIN = "local"
_CANONICAL = re.compile(r"[cpvxy]\d+")


class Slot(NamedTuple):
    """One operand position that holds a constant. Steps name slot i as `c<i>`."""

    dtype: int
    dims: tuple[int, ...]
    is_scale: bool


class OutlineNode(NamedTuple):
    """A node. Its operands and results are canonical names; a skipped one is empty."""

    op: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    attributes: tuple[bytes, ...] = ()
    bodies: tuple[
        tuple[str, int, tuple["OutlineBody", ...]], ...
    ] = ()  # attribute name, its type, its graphs
    references: tuple[tuple[str, int, str], ...] = ()  # attribute name, its type, the function's attribute


class OutlineBody(NamedTuple):
    inputs: tuple[tuple[str, bytes], ...]  # name, TypeProto
    steps: tuple[OutlineNode, ...]
    outputs: tuple[tuple[str, bytes], ...]


class OutlineFunction(NamedTuple):
    """A local function. Function i is called as `local::f<i>`, and its attributes are `a0`, `a1`..."""

    body: OutlineBody
    defaults: tuple[bytes, ...]  # for each attribute, its default, or nothing
    opsets: tuple[tuple[str, int], ...]


class Outline(NamedTuple):
    steps: tuple[OutlineNode, ...]
    slots: tuple[Slot, ...]
    functions: tuple[OutlineFunction, ...]
    opsets: tuple[tuple[str, int], ...]


class TracedOutline(NamedTuple):
    """An outline, with the values of one model that stand behind its inputs and slots."""

    outline: Outline
    inputs: tuple[ir.Value, ...]
    constants: tuple[ir.Value, ...]
    tensors: tuple[ir.TensorProtocol, ...]


def trace(model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> TracedOutline:
    """Outlines `nodes`, which are in canonical order."""
    tracer = _Tracer(model)
    tracer.names.update((value, f"y{i}") for i, value in enumerate(outputs))
    scope = _Scope(model.opset_imports, lifts=True)
    steps = tuple(tracer.step(node, scope) for node in nodes)
    opsets = {**{d: v for f in tracer.functions for d, v in f.opsets}, **scope.opsets}
    outline = Outline(steps, tuple(tracer.slots), tuple(tracer.functions), tuple(sorted(opsets.items())))
    return TracedOutline(outline, tuple(tracer.inputs), tuple(tracer.constants), tuple(tracer.tensors))


class _Scope:
    """The main graph or one function. A function cannot see parameters, so its constants stay in it."""

    def __init__(self, imports: dict[str, int], lifts: bool) -> None:
        self.imports = imports
        self.lifts = lifts
        self.opsets: dict[str, int] = {}
        self.attributes: dict[str, str] = {}

    def use_opset(self, domain: str) -> None:
        version = self.imports.get(domain, self.imports.get("ai.onnx") if domain == "" else None)
        if version is not None:
            self.opsets[domain] = version


class _Tracer:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._fresh: Iterator[str] = (f"v{i}" for i in itertools.count())
        self._callees: dict[ir.OperatorIdentifier, tuple[int, dict[str, str]] | None] = {}
        self.names: dict[ir.Value, str] = {}
        self.inputs: list[ir.Value] = []
        self.slots: list[Slot] = []
        self.constants: list[ir.Value] = []
        self.tensors: list[ir.TensorProtocol] = []
        self.functions: list[OutlineFunction] = []

    def step(self, node: ir.Node, scope: _Scope) -> OutlineNode:
        is_scale = node.op_type == "Mul" and any(v is not None and awaits_scale(v) for v in node.inputs)
        operands = _trimmed(["" if v is None else self._operand(v, scope, is_scale) for v in node.inputs])
        if self._model.functions and node.op_identifier() in self._model.functions:
            index, renamed = self._callee(node.op_identifier())
            op, scope.opsets[FUNCTION_DOMAIN] = f"{FUNCTION_DOMAIN}::f{index}", 1
            given = {new: node.attributes[old] for old, new in renamed.items() if old in node.attributes}
            plain = tuple(attribute_bytes(name, a) for name, a in given.items() if _is_plain(a))
        else:
            op, plain = op_name(node), plain_attributes(node)
            given = dict(node.attributes) if len(plain) < len(node.attributes) else {}
            if node.domain not in scope.opsets:
                scope.use_opset(node.domain)
        bodies, references = [], []
        for name, attribute in sorted(given.items()):
            if attribute.ref_attr_name is not None:
                target = scope.attributes.setdefault(attribute.ref_attr_name, f"a{len(scope.attributes)}")
                references.append((name, int(attribute.type), target))
            elif not _is_plain(attribute):
                graphs = [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
                bodies.append((name, int(attribute.type), tuple(self._body(g, scope, node) for g in graphs)))
        results = _trimmed([self._define(value) for value in node.outputs])
        return OutlineNode(op, operands, results, plain, tuple(bodies), tuple(references))

    def _define(self, value: ir.Value) -> str:
        if value not in self.names:
            skipped = value.name == "" and not value.uses() and not value.is_graph_output()
            self.names[value] = "" if skipped and value.producer() is not None else next(self._fresh)
        return self.names[value]

    def _operand(self, value: ir.Value, scope: _Scope, is_scale: bool = False) -> str:
        if name := self.names.get(value):
            return name
        tensor = constant_of(value) if scope.lifts else None
        if tensor is None:
            self.names[value] = f"x{len(self.inputs)}"
            self.inputs.append(value)
            return self.names[value]
        self.slots.append(Slot(int(tensor.dtype), tuple(tensor.shape.numpy()), is_scale))
        self.constants.append(value)
        self.tensors.append(tensor)
        return f"c{len(self.slots) - 1}"

    def _body(self, graph: ir.Graph, scope: _Scope, holder: ir.Node | None = None) -> OutlineBody:
        # An op that is not the standard's may find its body's inputs and outputs by name.
        ends = (*graph.inputs, *graph.outputs) if holder is not None and holder.domain else ()
        kept = {value: value.name for value in ends if value.name and not _CANONICAL.fullmatch(value.name)}
        self.names.update((value, name) for value, name in kept.items() if constant_of(value) is None)
        inputs = tuple((self._define(value), _declared(value)) for value in graph.inputs)
        nodes = [node for node in canonical_order(graph) if not (scope.lifts and is_constant(node))]
        steps = [] if scope.lifts else self._own_initializers(graph, nodes, scope)
        steps += [self.step(node, scope) for node in nodes]
        produced = {name for step in steps for name in step.results}
        outputs = []
        for value in graph.outputs:
            name = self._operand(value, scope)
            if name not in produced:  # A body may return only what its own nodes make, each once.
                scope.use_opset("")
                copy = kept[value] if kept.get(value, name) != name else next(self._fresh)
                steps.append(OutlineNode("Identity", (name,), (name := copy,)))
            produced.discard(name)
            outputs.append((name, _declared(value)))
        return OutlineBody(inputs, tuple(steps), tuple(outputs))

    def _own_initializers(self, graph: ir.Graph, nodes: list[ir.Node], scope: _Scope) -> list[OutlineNode]:
        """The initializers of a body within a function, as Constant steps."""
        readers = [each for node in nodes for each in (node, *nested_nodes(node))]
        steps = []
        for value in [*(v for node in readers for v in node.inputs), *graph.outputs]:
            if value is None or value in self.names or value.graph is not graph:
                continue
            if value.is_initializer() and value.const_value is not None:
                scope.use_opset("")
                held = attribute_bytes("value", ir.AttrTensor("value", value.const_value))
                steps.append(OutlineNode("Constant", (), (self._define(value),), (held,)))
        return steps

    def _callee(self, identifier: ir.OperatorIdentifier) -> tuple[int, dict[str, str]]:
        """A function's index, and the canonical names of the attributes that it reads."""
        if identifier not in self._callees:
            self._callees[identifier] = None
            function = self._model.functions[identifier]
            scope = _Scope({**self._model.opset_imports, **function.opset_imports}, lifts=False)
            body = self._body(function.graph, scope)
            declared = [(new, function.attributes.get(old)) for old, new in scope.attributes.items()]
            defaults = tuple(
                b"" if given is None or given.value is None else attribute_bytes(name, given)
                for name, given in declared
            )
            untyped = OutlineBody(
                tuple((name, b"") for name, _ in body.inputs),
                body.steps,
                tuple((name, b"") for name, _ in body.outputs),
            )
            self.functions.append(OutlineFunction(untyped, defaults, tuple(sorted(scope.opsets.items()))))
            self._callees[identifier] = (len(self.functions) - 1, scope.attributes)
        if (callee := self._callees[identifier]) is None:
            raise GraphError(f"function {identifier[1]} calls itself; ONNX allows no recursion")
        return callee


def _is_plain(attribute: ir.Attr) -> bool:
    return not attribute.is_ref() and attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def _declared(value: ir.Value) -> bytes:
    return serialised(anonymous_type(value.type, value.shape))


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)
