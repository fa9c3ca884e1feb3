"""A node as a rule sees it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.shapes.symbols import SymbolTable
from passes.symbolic.expr import Expr, extremum
from passes.symbolic.info import MAX_ELEMENTS, Element, Info, Result


class UndecidedError(Exception):
    """The rule cannot tell even a rank. ONNX's own inference gets the next try."""


class MisfitError(Exception):
    """No run can get past this node."""


class Call:
    """A node's attributes, and what is known of its operands."""

    def __init__(
        self,
        node: ir.Node,
        opset: int,
        attributes: Mapping[str, ir.Attr],
        inputs: Sequence[Info | None],
        symbols: SymbolTable,
    ) -> None:
        self.node = node
        self.op = node.op_type
        self.opset = opset
        self.attributes = attributes
        self.inputs = inputs
        self.symbols = symbols
        self.reusable = True  # whether the results hold for any node with these attributes and operands

    def attr(self, name: str, default: Any = None) -> Any:
        attribute = self.attributes.get(name)
        return default if attribute is None else attribute.value

    def required(self, name: str) -> Any:
        if name not in self.attributes:
            raise MisfitError(f"the attribute {name!r} is missing")
        return self.attributes[name].value

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Info:
        info = self.inputs[index] if index < len(self.inputs) else None
        if info is None:
            raise MisfitError(f"operand {index} is missing")
        return info

    def dtype(self, index: int = 0) -> ir.DataType | None:
        return self.input(index).dtype

    def shape(self, index: int = 0, min_rank: int = 0) -> tuple[Expr, ...]:
        info = self.input(index)
        if info.shape is None:
            raise UndecidedError(info.reason)
        if len(info.shape) < min_rank:
            raise MisfitError(f"operand {index} needs at least {min_rank} dims")
        return info.shape

    def elements(self, index: int) -> Sequence[Element]:
        """An operand that decides a shape, with None for each unknown element. Its size must be known."""
        info = self.input(index)
        if info.elements is not None:
            return info.elements
        count = 1
        for dim in self.shape(index):
            if dim.constant is None:
                raise UndecidedError(f"operand {index} of {describe(self.node)} has no fixed length")
            count *= dim.constant
        value = self.node.inputs[index]
        if value is not None and count > MAX_ELEMENTS:
            self.reusable = False
            if (tensor := constant_of(value)) is not None:
                return [Expr.of(n) if isinstance(n, int) else n for n in tensor.numpy().ravel().tolist()]
        return [None] * count

    def exprs(self, index: int, attribute: str = "") -> list[Expr | None]:
        """A list of integers, from the attribute that older opsets use or else from the operand."""
        if attribute in self.attributes:
            return [Expr.of(number) for number in self.attr(attribute)]
        if attribute and not self.has(index):
            return []
        return [element if isinstance(element, Expr) else None for element in self.elements(index)]

    def numbers(self, index: int, attribute: str = "") -> list[int] | None:
        """As `exprs`, or None unless all are constants."""
        exprs = self.exprs(index, attribute)
        known = [e.constant for e in exprs if e is not None and e.constant is not None]
        return known if len(known) == len(exprs) else None

    def sizes(self, index: int) -> list[Expr]:
        """An operand whose elements the op needs to be >= 0. An unknown one becomes a symbol."""
        sizes = []
        for position, size in enumerate(self.exprs(index)):
            if size is None:
                self.reusable = False
                size = self.symbols.fresh(self.node.inputs[index], "value", position)
            sizes.append(size)
        return sizes

    def fresh(self, axis: int, output: int = 0) -> Expr:
        """A symbol for a dim that other dims repeat or are computed from."""
        self.reusable = False
        return self.symbols.fresh(self.node.outputs[output], "shape", axis)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise MisfitError(f"axis {axis} is out of range for {rank} dims")
        return axis % rank

    def nonnegative(self, expr: Expr) -> bool:
        """Whether `expr` >= 0 whenever this node runs: the operands exist, so their dims are >= 0."""
        if expr.constant is not None:
            return expr.constant >= 0
        if expr.is_known_nonnegative():
            return True
        if any((expr - size).is_known_nonnegative() for size in self._doubtful_sizes):
            return True
        return bool(self._shifts) and expr.substitute(self._shifts).is_known_nonnegative()

    def extremum(self, op: Literal["min", "max"], items: Iterable[Expr | int]) -> Expr:
        return extremum(op, items, self.nonnegative)

    def is_positive(self, expr: Expr) -> Expr:
        """1 if `expr` > 0, else 0."""
        if self.nonnegative(expr - 1):
            return Expr.of(1)
        return self.extremum("min", [self.extremum("max", [expr, 0]), 1])

    @cached_property
    def _doubtful_sizes(self) -> set[Expr]:
        infos = [info for info in self.inputs if info is not None]
        dims = {dim for info in infos for dim in (*(info.shape or ()), *info.sizes)}
        return {dim for dim in dims if not dim.is_known_nonnegative()}

    @cached_property
    def _shifts(self) -> dict[str, Expr]:
        """A dim such as 2*n - 1 shows that n >= 1. Putting n + 1 for n lets the prover use that."""
        least = dict(self.symbols.least)
        for size in self._doubtful_sizes:
            if len(symbols := size.symbols()) == 1:
                symbol, bound = Expr.of(symbols[0]), 0
                while bound < 64 and is_negative_at(size, symbols[0].name, bound):
                    bound += 1
                least[symbol] = max(bound, least.get(symbol, 0))
        return {str(symbol): symbol + bound for symbol, bound in least.items() if bound}


def is_negative_at(expr: Expr, name: str, size: int) -> bool:
    try:
        return expr.evaluate({name: size}) < 0
    except ZeroDivisionError:
        return False


Rule = Callable[[Call], Result | list[Result]]


def describe(node: ir.Node) -> str:
    if node.name:
        return f'{node.op_type} node "{node.name}"'
    return f'the {node.op_type} node that makes "{node.outputs[0].name if node.outputs else ""}"'
