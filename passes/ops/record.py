"""The record of one op, and the view of a node that its rules get."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from passes.ops.needs import Need
from passes.shapes import Expr, Symbol, Unknown

if TYPE_CHECKING:
    from passes.shapes import ShapeAnalysis

Shape = tuple[Expr, ...]
CONTRIB = "com.microsoft"
ANY = None
"""In place of the values that an attribute may have."""


@dataclass(frozen=True)
class Operands:
    node: ir.Node
    shapes: "ShapeAnalysis"

    def __getitem__(self, place: int) -> Shape:
        """Empty if the operand is left out, or its rank is not known."""
        return self._shape(self.node.inputs[place] if self.has(place) else None)

    def __iter__(self) -> Iterator[Shape]:
        return (self[place] for place in range(len(self.node.inputs)))

    def has(self, place: int) -> bool:
        return place < len(self.node.inputs) and self.node.inputs[place] is not None

    def result(self, place: int = 0) -> Shape:
        return self._shape(self.node.outputs[place])

    def dtype(self, place: int) -> ir.DataType:
        dtype = self.shapes.info(self._value(place)).dtype
        return ir.DataType.UNDEFINED if dtype is None else dtype

    def attribute(self, name: str, default: Any = 0) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def integers(self, place: int) -> Shape | None:
        """A small operand's elements. None if the data decide them."""
        return self.shapes.info(self._value(place)).integers() if self.has(place) else ()

    def numbers(self, place: int) -> list[int] | None:
        """As `integers`, if all are constants."""
        known = self.integers(place)
        numbers = [each.constant for each in known or () if each.constant is not None]
        return numbers if known is not None and len(numbers) == len(known) else None

    def element(self, place: int) -> Expr:
        """An operand's first. If the data decide it, it is a symbol with no source, whose index is `place`."""
        known = self.integers(place)
        return known[0] if known else Expr.of(Symbol(None, "value", place, f"operand{place}"))

    def _value(self, place: int) -> ir.Value:
        if (value := self.node.inputs[place]) is None:
            raise IndexError(f"operand {place} is missing")
        return value

    def _shape(self, value: ir.Value | None) -> Shape:
        shape = () if value is None else self.shapes.shape(value)
        return () if isinstance(shape, Unknown) else shape


def nothing(_given: Operands) -> Iterable[Need]:
    """For an op that takes operands of any size and any value."""
    return ()


@dataclass(frozen=True)
class Op:
    needs: Callable[[Operands], Iterable[Need]]
    attributes: Mapping[str, Container[object] | None] | None = None
    """Of one of onnxruntime's own ops, which gain attributes with no new version: those that the farm implements."""


def contrib(needs: Callable[[Operands], Iterable[Need]], *free: str, **limited: Container[object]) -> Op:
    """An op of onnxruntime's own, with the attributes that may have any value, and the values of the others."""
    return Op(needs, {**dict.fromkeys(free, ANY), **limited})


def alike(names: str, record: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), record)
