"""Tells a graph's settings from its weights, by position alone.

A setting is a constant that the passes must see: a shape, an axis, an index, a condition, or a number from which
one of those is computed. To err is safe either way. A plan rests on the value of every setting, and is not cached
if a pass reads a weight.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from passes.graph.edges import bodies, constant_of
from passes.ops import Trait, op_name, ops_with, record_of
from passes.shards.positions import is_quantised, may_decide
from passes.symbolic.info import INTEGERS, MAX_ELEMENTS

_ARITHMETIC = ops_with(Trait.SHAPE_ARITHMETIC | Trait.FILLS)
_NEVER_LEARNT = (ir.DataType.INT64, ir.DataType.BOOL)

_Test = Callable[[ir.TensorProtocol], bool]


def settings_of(graph: ir.Graph, nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """`nodes` are all of the graph's, at every depth."""
    flow = _Flow(graph, nodes)
    deciding = [value for node in nodes for value in _at(node, record_of(node).deciding)]
    steering = [value for node in nodes for value in _at(node, record_of(node).steering)]
    # No record says which operands of another domain's op are sizes.
    foreign = [value for node in nodes if node.domain for value in _inputs(node)]
    scales = [value for node in nodes if is_quantised(op_name(node)) for value in _inputs(node)]
    literals = (
        flow.behind(flow.beside_sizes, lambda tensor: _is_index(tensor) or tensor.size == 1)
        | flow.behind(foreign, lambda tensor: _is_index(tensor) and tensor.dtype in _NEVER_LEARNT)
        | {value for value, tensor in flow.constants.items() if flow.is_literal(value, tensor)}
    )
    return (
        flow.behind(deciding, lambda tensor: may_decide(tensor.dtype, tensor.shape.numpy()), _is_index)
        | flow.behind(steering, _is_index)
        | (literals - flow.behind(scales, lambda _: True))
    )


class _Flow:
    """Follows the values that no input's contents reach."""

    def __init__(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
        graphs = [graph, *(body for node in nodes for body in bodies(node))]
        held = [(value, value.const_value) for each in graphs for value in each.initializers.values()]
        made = [value for node in nodes if node.op_type == "Constant" for value in node.outputs]
        held += [(value, constant_of(value)) for value in made]
        self.constants = {value: tensor for value, tensor in held if tensor is not None}
        self._copies: dict[ir.Value, list[ir.Value]] = {}
        for node in nodes:
            for source, target in _copies(node):
                self._copies.setdefault(target, []).append(source)

        sizes = {value for node in nodes if record_of(node).has(Trait.MEASURES) for value in node.outputs}
        self._data_free = {*self.constants, *sizes}
        self.beside_sizes: list[ir.Value] = []
        """The operands that are combined with a tensor's sizes."""
        missing: dict[ir.Node, set[ir.Value]] = {}
        ready = list(self._data_free)
        while ready:
            value = ready.pop()
            for node in {use.node for use in value.uses() if op_name(use.node) in _ARITHMETIC}:
                if node not in missing:
                    missing[node] = set(_inputs(node))
                if value in missing[node]:
                    missing[node].remove(value)
                    if not missing[node]:
                        self._data_free.update(node.outputs)
                        ready += node.outputs
                        if not sizes.isdisjoint(
                            set(_inputs(node)).difference(_at(node, record_of(node).deciding))
                        ):
                            self.beside_sizes += _inputs(node)
                        if not sizes.isdisjoint(_inputs(node)):
                            sizes.update(node.outputs)

    def behind(
        self, values: Iterable[ir.Value], test: _Test, beside_data: _Test | None = None
    ) -> set[ir.Value]:
        """The constants that `values` are, or are computed from, and that pass the test.

        Where data flows in too, as into a predicted length, the constants beside it must pass `beside_data`.
        """
        pending = list(set(values))
        seen, found, beside = set(pending), set(pending), set[ir.Value]()
        while pending:
            value = pending.pop()
            producer, sources = value.producer(), self._copies.get(value, [])
            found.update(sources)
            is_data_free = value in self._data_free
            if producer is not None and op_name(producer) in _ARITHMETIC and (is_data_free or beside_data):
                sources = _inputs(producer)
                (found if is_data_free else beside).update(sources)
            for source in sources:
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        chosen = {value for value in found & self.constants.keys() if test(self.constants[value])}
        others = beside & self.constants.keys()
        return chosen | {value for value in others if beside_data and beside_data(self.constants[value])}

    def is_literal(self, value: ir.Value, tensor: ir.TensorProtocol) -> bool:
        """A scalar that the model's author wrote: a count, a flag, or one that an exporter goes on to convert."""
        if tensor.shape.rank():
            return False
        is_initializer = value.producer() is None
        return any(
            tensor.dtype in _NEVER_LEARNT
            or (
                self._data_free.issuperset(use.node.outputs)
                and (not is_initializer or use.node.op_type in ("Cast", "CastLike"))
            )
            for use in value.uses()
        )


def _is_index(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in INTEGERS and math.prod(tensor.shape.numpy()) <= MAX_ELEMENTS


def _inputs(node: ir.Node) -> list[ir.Value]:
    """Those whose elements it reads."""
    inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    return [value for value in inputs if value is not None]


def _at(node: ir.Node, places: tuple[int, ...]) -> list[ir.Value]:
    inputs = node.inputs
    chosen = (inputs[place] for place in places if place < len(inputs))
    return [value for value in chosen if value is not None]


def _copies(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The values that pass into or out of its bodies, each with the value that it becomes."""
    for body in bodies(node):
        first = int(node.op_type == "Loop")  # Its operand 0 is the trip count, and its body's the iteration.
        pairs: list[tuple[ir.Value | None, ir.Value]] = [
            *zip(node.inputs[first:], body.inputs[first:], strict=False),
            *zip(body.outputs, body.inputs[first:], strict=False),
            *zip(body.outputs[first:], node.outputs, strict=False),
        ]
        yield from ((source, target) for source, target in pairs if source is not None)
