"""Counts a model's nodes as they will be once its functions are inlined, in time linear in the file.

Twenty functions that each call the one before twice stand for a million nodes.
"""

import graphlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx

from farm_runtime.bundle.nodes import graphs_in
from workers.planning.protocol.given import MAX_NESTING, MAX_NODES

_Name = tuple[str, str, str]


class TooLargeError(Exception):
    pass


@dataclass
class _Size:
    nodes: int = 0
    depth: int = 0
    bodies: dict[str, tuple[int, int]] = field(default_factory=dict)
    """How often, and at most how deep, the enclosing function's attribute of this name is used."""

    def add(self, other: "_Size", times: int = 1, depth: int = 0) -> None:
        # Counts stop just past the limit, so that they stay small numbers.
        self.nodes = min(self.nodes + times * other.nodes, MAX_NODES + 1)
        self.depth = max(self.depth, depth + other.depth if other.nodes else 0)
        for name, (uses, deepest) in other.bodies.items():
            before = self.bodies.get(name, (0, 0))
            self.bodies[name] = min(before[0] + times * uses, MAX_NODES + 1), max(before[1], depth + deepest)


def require_inlinable(model: onnx.ModelProto) -> None:
    """Raises TooLargeError, or ValueError for a function that calls itself. A call counts as a node too."""
    functions = {(f.domain.removeprefix("ai.onnx"), f.name, f.overload): f for f in model.functions}
    calls = {
        name: {callee for callee in _callees(function.node, function.attribute_proto) if callee in functions}
        for name, function in functions.items()
    }
    counter = _Counter()
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            counter.define(name, functions[name])
    except graphlib.CycleError as error:
        raise ValueError(f'function "{error.args[1][0][1]}" calls itself') from None
    size = counter.size(model.graph.node)
    if size.nodes > MAX_NODES:
        raise TooLargeError(f"with its functions inlined, it has more than {MAX_NODES:,} nodes")
    if size.depth > MAX_NESTING:
        raise TooLargeError(f"with its functions inlined, its bodies are nested more than {MAX_NESTING} deep")


class _Counter:
    def __init__(self) -> None:
        self._functions: dict[_Name, _Size] = {}

    def define(self, name: _Name, function: onnx.FunctionProto) -> None:
        """A body that is an attribute's default counts even where a call replaces it."""
        size = self._functions[name] = self.size(function.node)
        for default in function.attribute_proto:
            if default.name in size.bodies:
                size.add(self._held(default), *size.bodies[default.name])

    def size(self, nodes: Iterable[onnx.NodeProto]) -> _Size:
        size = _Size()
        for node in nodes:
            size.nodes += 1
            callee = self._functions.get(_name(node))
            if callee is not None:
                size.add(_Size(callee.nodes, callee.depth))
            for attribute in node.attribute:
                uses = (1, 1) if callee is None else callee.bodies.get(attribute.name)
                if uses and (attribute.ref_attr_name or graphs_in(attribute)):
                    size.add(self._held(attribute), *uses)
        return size

    def _held(self, attribute: onnx.AttributeProto) -> _Size:
        size = _Size(bodies={attribute.ref_attr_name: (1, 0)} if attribute.ref_attr_name else {})
        for graph in graphs_in(attribute):
            size.add(self.size(graph.node))
        return size


def _callees(
    nodes: Iterable[onnx.NodeProto], attributes: Iterable[onnx.AttributeProto] = ()
) -> Iterator[_Name]:
    for node in nodes:
        yield _name(node)
        yield from _callees((), node.attribute)
    for attribute in attributes:
        for graph in graphs_in(attribute):
            yield from _callees(graph.node)


def _name(node: onnx.NodeProto) -> _Name:
    return node.domain.removeprefix("ai.onnx"), node.op_type, node.overload
