"""A node that a rule is looking at: its operands as terms, and its attributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.selection.planner import Planner
from workers.iree_backend.kernels.writing.evaluation import ELEMENTS
from workers.iree_backend.kernels.writing.terms import FLOAT, Term, load, number
from workers.iree_backend.kernels.writing.views import Buffer, Shape, UnfitError, View


@dataclass
class Knowledge:
    """What each value of the graph is, as far as the nodes have been gone through."""

    shapes: ShapeAnalysis
    planner: Planner
    terms: dict[ir.Value, Term] = field(default_factory=dict)
    """The values that a rule has described."""
    buffers: dict[ir.Value, Buffer] = field(default_factory=dict)
    """The values that are given, or that IREE computes."""

    def leave(self, node: ir.Node) -> None:
        """Notes that IREE computes this node."""
        read = [buffer for value in operands(node) for buffer in self._behind(value)]
        for value in node.outputs:
            self.give(
                value, max((each.level for each in read), default=-1), all(each.is_constant for each in read)
            )

    def give(self, value: ir.Value, level: int, is_constant: bool) -> None:
        dtype, shape = self.shapes.dtype(value), self.shapes.shape(value)
        dtype = ir.DataType.UNDEFINED if isinstance(dtype, Unknown) else dtype
        length = ZERO if isinstance(shape, Unknown) else product(shape)
        self.buffers[value] = Buffer(dtype, length, level, is_constant, value)

    def _behind(self, value: ir.Value) -> list[Buffer]:
        return (
            [view.buffer for view in self.terms[value].views()]
            if value in self.terms
            else [self.buffers[value]]
        )

    def dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.shapes.dtype(value)
        if isinstance(dtype, Unknown) or dtype not in ELEMENTS:
            raise UnfitError("no kernel has this type")
        return dtype

    def shape(self, value: ir.Value) -> Shape:
        shape = self.shapes.shape(value)
        if isinstance(shape, Unknown) or ZERO in shape:
            raise UnfitError("it is empty, or of unknown rank")
        return tuple(map(self.measurable, shape))

    def measurable(self, size: Expr) -> Expr:
        if not all(symbol.kind == "shape" and symbol.source in self.buffers for symbol in size.symbols()):
            raise UnfitError("no tensor has this size as a dim")
        return size

    def term(self, value: ir.Value) -> Term:
        if value in self.terms:
            return self.terms[value]
        dtype, shape, constant = self.dtype(value), self.shape(value), constant_of(value)
        if constant is not None and constant.size == 1:
            return number(constant.numpy().item(), dtype)
        return load(View.whole(self.buffers[value], shape))


@dataclass(frozen=True)
class Reading:
    node: ir.Node
    known: Knowledge
    other_inputs: Mapping[int, ir.Value] = field(default_factory=dict)
    other_attributes: Mapping[str, Any] = field(default_factory=dict)
    """Both stand in for the node's own."""

    @property
    def planner(self) -> Planner:
        return self.known.planner

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.known.shape(self.node.outputs[0])

    @property
    def dtype(self) -> ir.DataType:
        return self.known.dtype(self.node.outputs[0])

    @property
    def opset(self) -> int:
        assert self.node.graph is not None
        return self.node.graph.opset_imports[""]

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def value(self, position: int) -> ir.Value:
        value = self.other_inputs.get(position, self.node.inputs[position])
        assert value is not None
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        own = self.node.attributes[name].value if name in self.node.attributes else default
        return self.other_attributes.get(name, own)

    def shape_of(self, position: int) -> Shape:
        return self.known.shape(self.value(position))

    def term(self, position: int) -> Term:
        return self.known.term(self.value(position))

    def __getitem__(self, position: int) -> Term:
        """A float operand, as float32 and in the result's shape."""
        return as_float(self.term(position)).broadcast(self.shape)

    def along(self, position: int, axis: int, shape: Sequence[Expr]) -> Term:
        """A scalar, or a vector for one axis of `shape`, spread over that shape. An absent one is 0."""
        if not self.has(position):
            return number(0)
        if len(self.shape_of(position)) > 1 and product(self.shape_of(position)) != ONE:
            raise UnfitError("it differs along several axes")
        later = [ONE] * (len(shape) - 1 - axis % len(shape)) if shape else []
        own = [product(self.shape_of(position)), *later] if shape else []
        return self.term(position).reshaped(own).broadcast(shape)

    def integers(self, position: int) -> list[Expr]:
        values = self.known.shapes.value(self.value(position))
        if isinstance(values, Unknown):
            raise UnfitError("the data decide it")
        return list(map(self.known.measurable, values))

    def numbers(self, position: int) -> list[int]:
        values = [each.constant for each in self.integers(position)]
        if None in values:
            raise UnfitError("the sizes decide it")
        return [each or 0 for each in values]

    def require_one_result(self) -> None:
        if any(value.uses() or value.is_graph_output() for value in self.node.outputs[1:]):
            raise UnfitError("only the first result has a kernel")

    def require_kernel_before(self, *terms: Term) -> None:
        """IREE's own code is as good for elementwise work. A kernel is for keeping a layout, or for fusing."""
        if not any(map(follows_kernel, terms)):
            raise UnfitError("no kernel makes its operands")

    def computed(self, term: Term) -> View:
        """The first result, from its value as a float32 or in its own type."""
        return self.planner.compute(term.narrowed(self.dtype), self.shape)


def follows_kernel(term: Term) -> bool:
    return any(view.buffer.source is None and not view.buffer.is_constant for view in term.views())


def as_float(term: Term) -> Term:
    if term.dtype not in (FLOAT, ir.DataType.FLOAT16):
        raise UnfitError("kernels compute in float32")
    return term.cast(FLOAT)


Result = View | Term
"""A view is of a kernel's result, which replaces the node. A term is computed afresh by each kernel that reads it."""
Rule = Callable[[Reading], Result | Sequence[Result]]
"""Raises UnfitError to leave the node to IREE."""
