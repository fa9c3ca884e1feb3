"""A node as the rules of its op see it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.symbolic.expr import Expr, Symbol, extremum
from passes.symbolic.info import MAX_ELEMENTS, Element, Info, Output
from passes.symbolic.symbols import SymbolTable

Shape = tuple[Expr, ...]


class UndecidedError(Exception):
    """The rule cannot tell even a rank. ONNX's own inference gets the next try."""


class MisfitError(Exception):
    """No run can get past this node."""


class Inferrer(Protocol):
    """What a rule may ask of the shape inference that runs it."""

    symbols: SymbolTable

    def info(self, value: ir.Value) -> Info: ...

    def infer_body(self, body: ir.Graph, inputs: Sequence[Output]) -> list[Info]:
        """Of the body's outputs. Earlier answers within the body are forgotten."""

    def ask_onnx(self, view: "NodeView") -> list[Output]:
        """What would be known of the node if its op had no rule."""

    def is_held_exactly(self, view: "NodeView", expr: Expr, dtype: ir.DataType | None) -> bool:
        """Whether a number that the node computes is the very one that a tensor of this type holds."""


@dataclass(eq=False)
class NodeView:
    """A node's attributes, and what is known of its operands. A place is the number of an operand.

    A shape rule asks with the methods that insist, and so gives up on a node of which too little is known. Other
    rules run once the shapes are settled, and ask with those that have an answer for an operand that is left out.
    """

    node: ir.Node
    opset: int
    attributes: Mapping[str, ir.Attr]
    inputs: Sequence[Info | None]
    inferrer: Inferrer
    reusable: bool = True
    """Whether the shape rule's answer holds for any node with these attributes and operands."""

    @property
    def op(self) -> str:
        return self.node.op_type

    # Questions that always have an answer.

    def attribute(self, name: str, default: Any = 0) -> Any:
        attribute = self.attributes.get(name)
        return default if attribute is None else attribute.value

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def __getitem__(self, place: int) -> Shape:
        """An operand's shape. Empty if the operand is left out, or its rank is not known."""
        return (self.input(place).shape or ()) if self.has(place) else ()

    def __iter__(self) -> Iterator[Shape]:
        return (self[place] for place in range(len(self.inputs)))

    def result(self, place: int = 0) -> Shape:
        """A result's shape, which a shape rule must not ask for."""
        return self.inferrer.info(self.node.outputs[place]).shape or ()

    def is_integer(self, place: int) -> bool:
        return self.has(place) and (dtype := self.dtype(place)) is not None and dtype.is_integer()

    def is_float(self, place: int) -> bool:
        return self.has(place) and (dtype := self.dtype(place)) is not None and dtype.is_floating_point()

    def integers(self, place: int) -> Shape | None:
        """A small operand's elements. None if the data decide them."""
        return self.input(place).integers() if self.has(place) else ()

    def numbers(self, place: int) -> list[int] | None:
        """As `integers`, if all are constants."""
        known = self.integers(place)
        return None if known is None else _constants(known)

    def element(self, place: int) -> Expr:
        """An operand's first. If the data decide it, it is a symbol with no source, whose index is `place`."""
        known = self.integers(place)
        return known[0] if known else Expr.of(Symbol(None, "value", place, f"operand{place}"))

    # Questions that insist: they raise MisfitError or UndecidedError.

    def required(self, name: str) -> Any:
        if name not in self.attributes:
            raise MisfitError(f"the attribute {name!r} is missing")
        return self.attributes[name].value

    def input(self, place: int) -> Info:
        info = self.inputs[place] if place < len(self.inputs) else None
        if info is None:
            raise MisfitError(f"operand {place} is missing")
        return info

    def dtype(self, place: int = 0) -> ir.DataType | None:
        return self.input(place).dtype

    def shape(self, place: int = 0, min_rank: int = 0) -> tuple[Expr, ...]:
        info = self.input(place)
        if info.shape is None:
            raise UndecidedError(info.reason)
        if len(info.shape) < min_rank:
            raise MisfitError(f"operand {place} needs at least {min_rank} dims")
        return info.shape

    def elements(self, place: int) -> Sequence[Element]:
        """An operand that decides a shape, with None for each unknown element. Its size must be known."""
        info = self.input(place)
        if info.elements is not None:
            return info.elements
        count = 1
        for dim in self.shape(place):
            if dim.constant is None:
                raise UndecidedError(f"operand {place} of {describe(self.node)} has no fixed length")
            count *= dim.constant
        value = self.node.inputs[place]
        if value is not None and count > MAX_ELEMENTS:
            self.reusable = False
            if (tensor := constant_of(value)) is not None:
                return [Expr.of(n) if isinstance(n, int) else n for n in tensor.numpy().ravel().tolist()]
        return [None] * count

    def exprs(self, place: int, attribute: str = "") -> list[Expr | None]:
        """A list of integers, from the attribute that older opsets use or else from the operand."""
        if attribute in self.attributes:
            return [Expr.of(number) for number in self.attribute(attribute)]
        if attribute and not self.has(place):
            return []
        return [element if isinstance(element, Expr) else None for element in self.elements(place)]

    def constants(self, place: int, attribute: str = "") -> list[int] | None:
        """As `exprs`, or None unless all are constants."""
        return _constants(self.exprs(place, attribute))

    def sizes(self, place: int) -> list[Expr]:
        """An operand whose elements the op needs to be >= 0. An unknown one becomes a symbol."""
        sizes = []
        for position, size in enumerate(self.exprs(place)):
            if size is None:
                self.reusable = False
                size = self.inferrer.symbols.fresh(self.node.inputs[place], "value", position)
            sizes.append(size)
        return sizes

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise MisfitError(f"axis {axis} is out of range for {rank} dims")
        return axis % rank

    # What a shape rule builds its answer from.

    def fresh(self, axis: int, output: int = 0) -> Expr:
        """A symbol for a dim that other dims repeat or are computed from."""
        self.reusable = False
        return self.inferrer.symbols.fresh(self.node.outputs[output], "shape", axis)

    def declared(self, reason: str, trust_rank: bool = False) -> list[Output]:
        """The last resort: the dtypes that the model declares, and for an op that nobody knows, the ranks."""
        self.reusable = False
        outputs = []
        for value in self.node.outputs:
            is_tensor = isinstance(value.type, ir.TensorType)
            shape = (
                [None] * len(value.shape) if trust_rank and is_tensor and value.shape is not None else None
            )
            outputs.append(Output(value.dtype if is_tensor else None, shape, reason=reason))
        return outputs

    def holds_exactly(self, expr: Expr, dtype: ir.DataType | None) -> bool:
        """Expressions are exact integers, while int32 wraps and float32 rounds."""
        return self.inferrer.is_held_exactly(self, expr, dtype)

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
        least = dict(self.inferrer.symbols.least)
        for size in self._doubtful_sizes:
            if len(symbols := size.symbols()) == 1:
                symbol, bound = Expr.of(symbols[0]), 0
                while bound < 64 and is_negative_at(size, symbols[0].name, bound):
                    bound += 1
                least[symbol] = max(bound, least.get(symbol, 0))
        return {str(symbol): symbol + bound for symbol, bound in least.items() if bound}


def _constants(exprs: Sequence[Expr | None]) -> list[int] | None:
    known = [each.constant for each in exprs if each is not None and each.constant is not None]
    return known if len(known) == len(exprs) else None


def is_negative_at(expr: Expr, name: str, size: int) -> bool:
    try:
        return expr.evaluate({name: size}) < 0
    except ZeroDivisionError:
        return False


def describe(node: ir.Node) -> str:
    if node.name:
        return f'{node.op_type} node "{node.name}"'
    return f'the {node.op_type} node that makes "{node.outputs[0].name if node.outputs else ""}"'


def no_rule(node: ir.Node) -> str:
    return f"no rule gives the rank of {describe(node)}"
