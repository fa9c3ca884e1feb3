"""A number or a vector that the code computes. Each of Python's operators writes one operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_ir import DataType

from workers.iree_backend.mlir.elements import (
    BOOL,
    FLOATS,
    INDEX,
    INT64,
    Element,
    as_number,
    literal,
    type_of,
)
from workers.iree_backend.mlir.listing import Listing


def _arithmetic(
    floating: str, signed: str, unsigned: str = "", *, neutral: int | None = None
) -> Callable[[Value, Value | float], Value]:
    """An operator, from its operation for each kind of type. An integer and `neutral` need none."""

    def operator(self: Value, other: Value | float) -> Value:
        if not (self.is_float or isinstance(other, Value)) and other == neutral:
            return self
        return self.apply(f"arith.{self.pick(floating, signed, unsigned or signed)}", other)

    return operator


def _comparison(floating: str, signed: str, unsigned: str) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.compared(self.pick(floating, signed, unsigned), other)


def _reflected(operator: Callable[[Value, Value], Value]) -> Callable[[Value, float], Value]:
    return lambda self, other: operator(self.like(other), self)


@dataclass(frozen=True)
class Value:
    """Operators mean what they do in C: integers wrap, `/` truncates, and `%` has the dividend's sign.

    `//` is a faster `/`, for integers that are not negative. A plain number beside a value takes its type,
    and a scalar beside a vector stands for each lane.
    """

    block: Listing
    name: str
    element: Element
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        """As an operand."""
        return self.block.use(self.name, self.type)

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def dtype(self) -> DataType:
        return as_number(self.element)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def is_signed(self) -> bool:
        return self.element != BOOL and self.dtype.is_signed()

    def pick(self, floating: str, signed: str, unsigned: str) -> str:
        return floating if self.is_float else signed if self.is_signed else unsigned

    # Arithmetic.

    __add__ = __radd__ = _arithmetic("addf", "addi", neutral=0)
    __sub__ = _arithmetic("subf", "subi", neutral=0)
    __mul__ = __rmul__ = _arithmetic("mulf", "muli", neutral=1)
    __truediv__ = _arithmetic("divf", "divsi", "divui", neutral=1)
    __floordiv__ = _arithmetic("", "divui", neutral=1)
    __mod__ = _arithmetic("remf", "remsi", "remui")
    __rsub__, __rtruediv__, __rfloordiv__ = (
        _reflected(__sub__),
        _reflected(__truediv__),
        _reflected(__floordiv__),
    )
    __and__, __or__, __xor__ = _arithmetic("", "andi"), _arithmetic("", "ori"), _arithmetic("", "xori")
    __lshift__, __rshift__ = _arithmetic("", "shli"), _arithmetic("", "shrsi", "shrui", neutral=0)
    maximum, minimum = _arithmetic("maximumf", "maxsi", "maxui"), _arithmetic("minimumf", "minsi", "minui")

    def __neg__(self) -> Value:
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.is_float:
            return self.apply("math.absf")
        return self.maximum(-self) if self.is_signed else self

    def __invert__(self) -> Value:
        return self ^ -1

    def clamped(self, low: Value | float, high: Value | float) -> Value:
        """`low` wins if they cross."""
        return self.minimum(high).maximum(low)

    def with_sign_of(self, other: Value) -> Value:
        return self.apply("math.copysign", other)

    def apply(self, operation: str, *others: Value | float) -> Value:
        """Any operation whose operands and result have one type."""
        operands = _alike(self, *others)
        return operands[0].made(f"{operation} {', '.join(map(str, operands))} : {operands[0].type}")

    # Conditions.

    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals = _comparison("oeq", "eq", "eq")

    def is_nan(self) -> Value:
        return self.compared("uno", self)

    def is_within(self, count: Value | int) -> Value:
        """From 0 up to `count`, in one comparison."""
        return self.compared("ult", count)

    def compared(self, predicate: str, other: Value | float) -> Value:
        left, right = _alike(self, other)
        return left.made(
            f"arith.cmp{'f' if self.is_float else 'i'} {predicate}, {left}, {right} : {left.type}", BOOL
        )

    def choose(self, yes: Value | float, no: Value | float) -> Value:
        """Two plain numbers give an int64."""
        if not (isinstance(yes, Value) or isinstance(no, Value)):
            yes = constant(self.block, yes, INT64)
        one, other = (each.spread(self.lanes) for each in _alike(yes, no))
        types = f"{self.type}, {one.type}" if self.lanes else one.type
        return one.made(f"arith.select {self}, {one}, {other} : {types}")

    # Changes of type.

    def to(self, element: Element) -> Value:
        """As a cast in C does it."""
        if element == self.element:
            return self
        if INDEX in (element, self.element):
            return self.converted("index_cast", element)
        target = as_number(element)
        if target == BOOL:
            return ~self.equals(0)
        is_wider = self.element == BOOL or target.bitwidth > self.dtype.bitwidth
        if target in FLOATS:
            return self.converted(self.pick("extf" if is_wider else "truncf", "sitofp", "uitofp"), target)
        if self.is_float:
            return self.converted("fptosi" if target.is_signed() else "fptoui", target)
        return self.converted(("extsi" if self.is_signed else "extui") if is_wider else "trunci", target)

    def bits_as(self, dtype: DataType) -> Value:
        return self.converted("bitcast", dtype)

    def converted(self, operation: str, element: Element) -> Value:
        kind = type_of(element, self.lanes)
        if kind == self.type:
            return replace(self, element=element)
        return self.made(f"arith.{operation} {self} : {self.type} to {kind}", element)

    def like(self, other: Value | float) -> Value:
        """A number as a constant of this type, or a scalar in as many lanes."""
        if isinstance(other, Value):
            return other.spread(self.lanes)
        return constant(self.block, other, self.element, self.lanes)

    def spread(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        text = f"vector.broadcast {self} : {self.type} to {type_of(self.element, lanes)}"
        return self.made(text, lanes=lanes)

    def made(self, operation: str, element: Element | None = None, lanes: int | None = None) -> Value:
        """The result of a pure operation, whose type is this one's unless it is given."""
        lanes = self.lanes if lanes is None else lanes
        return Value(self.block, self.block.pure(operation), element or self.element, lanes)


def constant(block: Listing, number: float, element: Element, lanes: int = 0) -> Value:
    text = f"dense<{literal(number, element)}>" if lanes else literal(number, element)
    return Value(block, block.hoisted(f"arith.constant {text} : {type_of(element, lanes)}"), element, lanes)


def typed(*values: Value) -> list[tuple[str, str]]:
    return [(str(value), value.type) for value in values]


def _alike(*items: Value | float) -> list[Value]:
    """All in the type of the one with the most lanes."""
    widest = max((item for item in items if isinstance(item, Value)), key=lambda value: value.lanes)
    return [widest.like(item) for item in items]
