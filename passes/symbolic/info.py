"""All that the analysis holds about one value, and how it reads that from a constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from passes.graph.withheld import Withheld
from passes.symbolic.expr import Expr

MAX_ELEMENTS = 64  # contents are followed only in tensors this small
MAX_FLOAT_CONSTANT = 8  # enough for the scales of an image's dims

DT = ir.DataType
INTEGERS = frozenset({DT.INT64, DT.INT32, DT.BOOL})  # narrower ones hold quantised weights, never sizes
FLOATS = frozenset({DT.FLOAT, DT.DOUBLE, DT.FLOAT16})


@dataclass(frozen=True)
class Ratio:
    """A float computed from sizes: top / bottom, or a rounding of it with the same floor and ceiling."""

    top: Expr
    bottom: int = 1

    @property
    def is_exact(self) -> bool:
        return self.bottom.bit_count() == 1


Element = Expr | float | Ratio | None  # an Expr in integer tensors, the next two in float ones


class Output(NamedTuple):
    """What a rule says of one output. A dim of None becomes a fresh symbol; a shape of None has no rank."""

    dtype: ir.DataType | None
    shape: Sequence[Expr | int | None] | None
    elements: Sequence[Element] | None = None
    reason: str = ""
    container: bytes | None = None


@dataclass(eq=False, slots=True)
class Info:
    """Interned, so that equal operands are the same object and a repeated layer's rules are looked up."""

    dtype: ir.DataType | None
    shape: tuple[Expr, ...] | None
    elements: tuple[Element, ...] | None = None
    reason: str = ""  # why the dtype or the rank is missing
    container: bytes | None = None  # the TypeProto of a sequence, map or optional
    sizes: frozenset[Expr] = frozenset()  # dims that the elements came from: >= 0, whatever their form
    from_weight: bool = False

    def integers(self) -> tuple[Expr, ...] | None:
        """The elements, if all of them are known integers."""
        if self.elements is None or self.dtype not in INTEGERS:
            return None
        known = tuple(element for element in self.elements if isinstance(element, Expr))
        return known if len(known) == len(self.elements) else None

    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None:
            return None
        dims = tuple(dim.constant for dim in self.shape if dim.constant is not None)
        return dims if len(dims) == len(self.shape) else None

    def array(self) -> NDArray[Any] | None:
        """The contents, if every element is a number."""
        shape = self.static_shape()
        if self.elements is None or self.dtype is None or shape is None:
            return None
        numbers = [e.constant if isinstance(e, Expr) else e for e in self.elements]
        if not all(isinstance(number, int | float) for number in numbers):
            return None
        return np.array(numbers, self.dtype.numpy()).reshape(shape)

    def as_output(self) -> Output:
        return Output(self.dtype, self.shape, self.elements, self.reason, self.container)


def is_positive_unless_empty(dim: Expr) -> bool:
    """Whether `dim` >= 1 whenever each of its symbols is."""
    if dim.constant is not None or dim.singleton():
        return dim.constant is None or dim.constant > 0
    return (dim.substitute({s.name: Expr.of(s) + 1 for s in dim.symbols()}) - 1).is_known_nonnegative()


def is_followed(dtype: ir.DataType, size: int) -> bool:
    """Whether the contents of such a constant are read."""
    return (dtype in INTEGERS and size <= MAX_ELEMENTS) or (dtype in FLOATS and size <= MAX_FLOAT_CONSTANT)


def describe_tensor(tensor: ir.TensorProtocol) -> Output:
    dtype, size, dims = tensor.dtype, tensor.size, tensor.shape.numpy()
    if isinstance(tensor, Withheld) or not is_followed(dtype, size):
        return Output(dtype, dims)
    numbers = tensor.numpy().ravel().tolist() if size else []
    return Output(dtype, dims, numbers if dtype in FLOATS else [Expr.of(int(number)) for number in numbers])


def known_condition(info: Info) -> bool | None:
    integers = info.integers()
    if integers is None or len(integers) != 1 or integers[0].constant is None:
        return None
    return bool(integers[0].constant)


def seen_from_outside(info: Info | None, bodies: Sequence[ir.Graph]) -> Output:
    """Drops what rests on symbols made within `bodies`, which differ from one run of a body to the next."""
    if info is None:
        return Output(None, None, reason="it is an omitted operand")
    inside = {*bodies, *(graph for body in bodies for graph in body.subgraphs())}

    def escapes(item: object) -> bool:
        item = item.top if isinstance(item, Ratio) else item
        symbols = item.symbols() if isinstance(item, Expr) else ()
        return any(symbol.source is not None and symbol.source.graph in inside for symbol in symbols)

    shape = None if info.shape is None else [None if escapes(dim) else dim for dim in info.shape]
    elements = None if info.elements is None else [None if escapes(e) else e for e in info.elements]
    return Output(info.dtype, shape, elements, info.reason, without_shapes(info.container))


def without_shapes(container: bytes | None) -> bytes | None:
    """The type of a sequence or optional, saying nothing of its tensors' shapes."""
    if container is None:
        return None
    proto = inner = onnx.TypeProto.FromString(container)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bytes(proto.SerializeToString())
