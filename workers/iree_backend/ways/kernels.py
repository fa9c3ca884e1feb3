"""The ways that describe a node to the farm's own kernels for a CPU.

A `Term` is an elementwise formula over views of memory, which each kernel that reads it computes afresh. A `View` is
of a kernel's result, which replaces the node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.kernels.writing.evaluation import READABLE
from workers.iree_backend.kernels.writing.terms import Term, apply, load, number, walk
from workers.iree_backend.kernels.writing.views import Buffer, Shape, UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.ways.entry import Entry, Way
from workers.iree_backend.ways.site import Site

_MOST_RECOMPUTED_TERMS = 12
_OF_NUMBERS: dict[str, np.ufunc] = {"div": np.divide, "math.sqrt": np.sqrt}
"""Worked out beforehand, since attention's scale is written with them."""


@dataclass
class Knowledge:
    """What each value of the graph is, as far as the nodes have been gone through."""

    shapes: ShapeAnalysis
    planner: KernelPlanner
    entry_of: Callable[[ir.Node], Entry]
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
        if isinstance(dtype, Unknown) or dtype not in READABLE:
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


class KernelSite(Site):
    """Gives the node's operands as terms. Each method raises UnfitError for what no kernel can hold."""

    def __init__(self, node: ir.Node, knowledge: Knowledge) -> None:
        assert node.graph is not None
        super().__init__(node, knowledge.shapes, node.graph.opset_imports[""])
        self.knowledge, self.planner, self.entry = knowledge, knowledge.planner, knowledge.entry_of(node)

    @property
    def result_shape(self) -> Shape:
        return self.knowledge.shape(self.result)

    @property
    def result_type(self) -> ir.DataType:
        return self.knowledge.dtype(self.result)

    def shape_of(self, position: int) -> Shape:
        return self.knowledge.shape(self[position])

    def term(self, position: int) -> Term:
        return self.knowledge.term(self[position])

    def real(self, position: int) -> Term:
        """A float operand, as float32 and in the result's shape."""
        return as_float(self.term(position)).broadcast(self.result_shape)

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
        values = self.knowledge.shapes.value(self[position])
        if isinstance(values, Unknown):
            raise UnfitError("the data decide it")
        return list(map(self.knowledge.measurable, values))

    def numbers(self, position: int) -> list[int]:
        values = [each.constant for each in self.integers(position)]
        if None in values:
            raise UnfitError("the sizes decide it")
        return [each or 0 for each in values]

    def as_term(self) -> Term:
        """An elementwise node's result, for a pattern that takes the node into its own kernel."""
        if (way := self.entry.way(AsTerm)) is None:
            raise UnfitError("it is no term")
        return way.term(self)

    def require_weights(self, position: int) -> None:
        if not self.term(position).is_constant or self.term(0).is_constant:
            raise UnfitError("it is not a product of activations and weights")

    def require_one_result(self) -> None:
        if self.wants(*range(1, len(self.node.outputs))):
            raise UnfitError("only the first result has a kernel")

    def require_kernel_before(self, *terms: Term) -> None:
        """IREE's own code is as good for elementwise work. A kernel is for keeping a layout, or for fusing."""
        if not any(map(follows_kernel, terms)):
            raise UnfitError("no kernel makes its operands")

    def computed(self, term: Term) -> View:
        """The first result, from its value as a float32 or in its own type."""
        return self.planner.compute(term.narrowed(self.result_type), self.result_shape)


Described = View | Term | Sequence[View | Term]
"""A node's results."""


class KernelWay(Way[KernelSite, Described]):
    """The kind that the selection of kernels asks for."""


@dataclass(frozen=True)
class ByKernel(KernelWay):
    """Its rule adds kernels to the site's planner, or gives terms."""

    rule: Callable[[KernelSite], Described]

    def apply(self, site: KernelSite) -> Described:
        return self.rule(site)


@dataclass(frozen=True)
class AsView(KernelWay):
    """For an op that only rearranges elements. No data move: kernels read its operand through other strides."""

    rule: Callable[[KernelSite], Term]

    def apply(self, site: KernelSite) -> Term:
        return self.rule(site)


@dataclass(frozen=True)
class AsTerm(KernelWay):
    """For an elementwise op. It joins the kernel before it, so that the sums of that are finished in registers."""

    term: Callable[[KernelSite], Term]
    is_cheap: Callable[[KernelSite, Term], bool] | None = None
    """Whether each reader had better compute the term again than load it."""
    in_masks: bool = False
    """Whether attention's kernel computes it for each score, where it is a part of a mask."""
    on_positions: str = ""
    """The term that it is on integers, in a mask that compares the positions of queries and keys."""

    def apply(self, site: KernelSite) -> View | Term:
        term, dtype = self.term(site), site.result_type
        if term.op in _OF_NUMBERS and dtype == FLOAT and all(each.op == "number" for each in term.operands):
            with np.errstate(all="ignore"):
                return number(
                    float(_OF_NUMBERS[term.op](*(np.float32(each.number) for each in term.operands)))
                )
        is_stored_anyway = site.result.is_graph_output() and follows_kernel(term)
        is_short = sum(1 for _ in walk([term])) <= _MOST_RECOMPUTED_TERMS
        if self.is_cheap and is_short and self.is_cheap(site, term) and not is_stored_anyway:
            return term.narrowed(dtype)
        if not (term.is_constant and any(view.buffer.source is None for view in term.views())):
            site.require_kernel_before(term)
        return site.computed(term)


def always(_site: KernelSite, _term: Term) -> bool:
    return True


def of_scales(_site: KernelSite, term: Term) -> bool:
    return all(view.buffer.is_constant or view.buffer.length == ONE for view in term.views())


def unary(op: str) -> Callable[[KernelSite], Term]:
    return lambda site: apply(op, site.real(0))


def reshaped(site: KernelSite) -> Term:
    return site.term(0).reshaped(site.result_shape)


def follows_kernel(term: Term) -> bool:
    return any(map(is_laid_out, term.views()))


def is_laid_out(view: View) -> bool:
    """Whether a kernel made it, or it came with its channels last, as it does from a kernel in another cluster."""
    order = view.order() if view.buffer.source else None
    has_channels_last = order is not None and len(order) > 2 and order[-1] == 1
    return not view.buffer.is_constant and (view.buffer.source is None or has_channels_last)


def as_float(term: Term) -> Term:
    if term.dtype not in (FLOAT, ir.DataType.FLOAT16):
        raise UnfitError("kernels compute in float32")
    return term.cast(FLOAT)
