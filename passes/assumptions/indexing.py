"""The indices that a graph reads or writes tensors with. Compiled code does not check them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.assumptions.fused_ops import picked_rows
from passes.graph.edges import bodies, constant_of, is_constant, operands, post_order
from passes.shapes import Expr, ShapeAnalysis, Unknown

_SAME_ELEMENTS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_CHEAP_ON_FLOATS = _SAME_ELEMENTS | {
    *("Abs", "Add", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "CumSum", "Div", "Equal", "Expand"),
    *("Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg"),
    *("Range", "Round", "Slice", "Split", "Sub", "Tile", "Where"),
}

Condition = tuple[ir.Value, bool]
"""A value, and whether it must be above zero."""


def index_limits(node: ir.Node, shapes: ShapeAnalysis) -> tuple[Expr, ...]:
    """The sizes that a node's second operand indexes: one for each place in its last dim, or one for all.

    Empty for other ops, and where the sizes are not known.
    """
    along_axis = node.op_type in ("Gather", "GatherElements", "ScatterElements")
    if node.domain or not (along_axis or node.op_type in ("GatherND", "ScatterND")):
        return ()
    data, indices = (shapes.shape(value) for value in node.inputs[:2] if value is not None)
    if isinstance(data, Unknown) or isinstance(indices, Unknown):
        return ()
    if along_axis:
        return (data[node.attributes.get_int("axis", 0)],)
    first = node.attributes.get_int("batch_dims", 0)
    return data[first : first + (indices[-1].constant or 0)]


@dataclass(frozen=True)
class Index:
    node: ir.Node
    value: ir.Value
    limits: tuple[Expr, ...]
    when: tuple[Condition, ...]
    """What decides whether the body that holds the node runs, within `home`."""
    home: ir.Graph
    """The main graph, or the innermost body around the node that is cut."""

    @property
    def reads(self) -> list[ir.Value]:
        return [self.value, *(value for value, _ in self.when)]


class CheapValues:
    """The values that can be worked out from a graph's inputs before it runs, at next to no cost."""

    def __init__(self, graph: ir.Graph, shapes: ShapeAnalysis, entered: Container[ir.Node] = ()) -> None:
        """It also looks into the bodies of the controls that are `entered`."""
        self._graph, self._shapes, self._entered = graph, shapes, entered
        self._inputs = frozenset(graph.inputs)
        self._nodes: set[ir.Node] = set()
        self._reads_contents = dict.fromkeys(graph.initializers.values(), False)
        self._reads_contents |= dict.fromkeys(graph.inputs, True)
        self._survey(graph)

    def _survey(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in bodies(node) if node in self._entered else ():
                self._survey(body)
            outputs = [value for value in node.outputs if value.name]
            if is_constant(node) or all(self.from_dims(value) is not None for value in outputs):
                self._reads_contents |= dict.fromkeys(outputs, False)
            elif all(value in self._reads_contents for value in operands(node)) and self._is_cheap(node):
                self._nodes.add(node)
                self._reads_contents |= dict.fromkeys(outputs, self.read_contents(operands(node)))

    def indices(self) -> list[Index]:
        """Those that are not proved to be in range. They are the ones that a caller can get wrong."""
        return list(self._indices_in(self._graph, (), self._graph))

    def counted(self, loop: ir.Node) -> Iterator[tuple[ir.Node, Expr]]:
        """The nodes that index a table with the number of each turn, and the tables' lengths."""
        for body in bodies(loop) if loop.op_type == "Loop" else ():
            for node in body:
                for index, limits in self._indices_of(node):
                    while (maker := index.producer()) is not None and self._keeps_elements(maker):
                        index = operands(maker)[0]
                    if index is body.inputs[0] and len(limits) == 1:
                        yield node, limits[0]

    def read_contents(self, values: Sequence[ir.Value]) -> bool:
        """False if they depend only on the inputs' shapes."""
        return any(self._reads_contents.get(value) for value in values)

    def makers(self, values: Sequence[ir.Value]) -> list[ir.Node]:
        """The nodes that make them from inputs, constants and the values that `from_dims` knows."""
        return post_order(list(values), self._nodes)

    def from_dims(self, value: ir.Value) -> tuple[Expr, ...] | None:
        """A small tensor's elements, if the inputs' dims decide them."""
        known = self._shapes.value(value)
        return None if isinstance(known, Unknown) or not self.are_over_input_dims(known) else known

    def are_over_input_dims(self, expressions: Sequence[Expr]) -> bool:
        symbols = (symbol for expression in expressions for symbol in expression.symbols())
        return all(symbol.kind == "shape" and symbol.source in self._inputs for symbol in symbols)

    def _indices_in(self, graph: ir.Graph, when: tuple[Condition, ...], home: ir.Graph) -> Iterator[Index]:
        for node in graph:
            for operand, limits in self._indices_of(node):
                value = self._nearest(operand, keep_layout=len(limits) > 1)
                if (
                    value is not None
                    and self.are_over_input_dims(limits)
                    and not self._is_safe(value, limits)
                ):
                    yield Index(node, value, limits, when, home)
            for body in bodies(node) if node in self._entered else ():
                yield from self._indices_in(body, (), body)
            for body, conditions in () if node in self._entered else _conditional_bodies(node):
                if all(value in self._reads_contents for value, _ in conditions):
                    yield from self._indices_in(body, (*when, *conditions), home)

    def _indices_of(self, node: ir.Node) -> Iterator[tuple[ir.Value, tuple[Expr, ...]]]:
        found: dict[int, tuple[Expr, ...]] = {
            place: (rows,) for place, rows in picked_rows(node, self._shapes).items()
        }
        for place, limits in (found or {1: index_limits(node, self._shapes)}).items():
            if limits and (operand := node.inputs[place]) is not None:
                yield operand, limits

    def _nearest(self, value: ir.Value, *, keep_layout: bool) -> ir.Value | None:
        """A cheap value with the same elements: if there is one, one that needs no computing."""
        same = [value]
        while not keep_layout and (node := same[-1].producer()) is not None and self._keeps_elements(node):
            same.append(operands(node)[0])
        cheap = [each for each in same if each in self._reads_contents or constant_of(each) is not None]
        given = (each for each in cheap if each.producer() not in self._nodes)
        return next(given, cheap[0] if cheap else None)

    def _keeps_elements(self, node: ir.Node) -> bool:
        if node.domain or node.op_type != "Cast":
            return not node.domain and node.op_type in _SAME_ELEMENTS
        source, result = (self._shapes.dtype(value) for value in (operands(node)[0], node.outputs[0]))
        return result == ir.DataType.INT64 and source in (ir.DataType.INT32, ir.DataType.INT64)

    def _is_cheap(self, node: ir.Node) -> bool:
        if node.domain or bodies(node):
            return False
        ends = (*operands(node), *(value for value in node.outputs if value.name))
        return node.op_type in _CHEAP_ON_FLOATS or all(map(self._is_integer, ends))

    def _is_integer(self, value: ir.Value) -> bool:
        dtype = self._shapes.dtype(value)
        return not isinstance(dtype, Unknown) and (dtype.is_integer() or dtype == ir.DataType.BOOL)

    def _is_safe(self, value: ir.Value, limits: tuple[Expr, ...]) -> bool:
        known = self.from_dims(value)
        return known is not None and all(
            (limit - 1 - index).is_known_nonnegative() and (limit + index).is_known_nonnegative()
            for index in known
            for limit in limits
        )


def _conditional_bodies(node: ir.Node) -> list[tuple[ir.Graph, list[Condition]]]:
    if node.domain or node.op_type not in ("If", "Loop"):
        return []
    if node.op_type == "Loop":
        starts = [(value, True) for value in node.inputs[:2] if value is not None]
        return [(body, starts) for body in bodies(node)]
    branches = {"then_branch": True, "else_branch": False}
    return [(node.attributes[name].value, [(operands(node)[0], taken)]) for name, taken in branches.items()]
