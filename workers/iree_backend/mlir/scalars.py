"""Arithmetic on single elements, written in Python and recorded as MLIR."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import DataType

_FLOATS = {DataType.BFLOAT16: "bf16", DataType.FLOAT16: "f16", DataType.FLOAT: "f32", DataType.DOUBLE: "f64"}


def element_type(dtype: DataType) -> str:
    """MLIR's integers have no sign: each op says how it reads them."""
    return _FLOATS.get(dtype) or ("i1" if dtype == DataType.BOOL else f"i{dtype.bitwidth}")


@dataclass
class Block:
    """Its values' names begin with `prefix`, and its lines end with `location`."""

    prefix: str
    location: str
    lines: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """Of its Scalars, by name."""
    named: int = 0

    def name(self) -> str:
        self.named += 1
        return f"%{self.prefix}_{self.named}"

    def add(self, operation: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {operation} {self.location}")
        return name

    def constant(self, number: float, dtype: DataType) -> Scalar:
        if dtype == DataType.BOOL:
            return Scalar(self, self.add(f"arith.constant {'true' if number else 'false'}"), dtype)
        if dtype in _FLOATS:
            bits = int(np.array(number, dtype.numpy()).view(f"u{dtype.bitwidth // 8}"))
        else:
            bits = int(number) % 2**dtype.bitwidth
        return Scalar(self, self.add(f"arith.constant {bits:#x} : {element_type(dtype)}"), dtype)


@dataclass(frozen=True)
class Scalar:
    """A plain number beside it takes its type. Integers wrap, and their division truncates."""

    block: Block
    name: str
    dtype: DataType
    lanes: int = 1
    """With more than one it is a vector, and a lone element to its right stands for each lane."""

    def __post_init__(self) -> None:
        self.block.types[self.name] = self.type

    @property
    def type(self) -> str:
        return self._type_of(self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def is_signed(self) -> bool:
        return self.dtype != DataType.BOOL and self.dtype.is_signed()

    def like(self, other: Scalar | float) -> Scalar:
        scalar = other if isinstance(other, Scalar) else self.block.constant(other, self.dtype)
        return scalar.spread(self.lanes)

    def spread(self, lanes: int) -> Scalar:
        if self.lanes >= lanes:
            return self
        name = self.block.add(f"vector.broadcast {self.name} : {self.type} to vector<{lanes}x{self.type}>")
        return Scalar(self.block, name, self.dtype, lanes)

    def clamped(self, low: Scalar | float, high: Scalar | float) -> Scalar:
        """`low` wins if they cross."""
        return self.minimum(high).maximum(low)

    def apply(self, operation: str, *others: Scalar | float) -> Scalar:
        """An op of MLIR whose operands and result have one type."""
        names = ", ".join(self.like(each).name for each in (self, *others))
        return self._made(f"{operation} {names} : {self.type}", self.dtype)

    def to(self, dtype: DataType) -> Scalar:
        """As a cast in C does it."""
        if dtype == self.dtype:
            return self
        if dtype == DataType.BOOL:
            return ~self.equals(0)
        is_wider = self.dtype == DataType.BOOL or dtype.bitwidth > self.dtype.bitwidth
        if self.is_float and dtype in _FLOATS:
            return self._converted("extf" if is_wider else "truncf", dtype)
        if self.is_float:
            return self._converted("fptosi" if dtype.is_signed() else "fptoui", dtype)
        if dtype in _FLOATS:
            return self._converted("sitofp" if self.is_signed else "uitofp", dtype)
        if is_wider:
            return self._converted("extsi" if self.is_signed else "extui", dtype)
        same_width = dtype.bitwidth == self.dtype.bitwidth
        return replace(self, dtype=dtype) if same_width else self._converted("trunci", dtype)

    def bits_as(self, dtype: DataType) -> Scalar:
        return self._converted("bitcast", dtype)

    def choose(self, yes: Scalar | float, no: Scalar | float) -> Scalar:
        """One of the two must be a Scalar."""
        typed = yes if isinstance(yes, Scalar) else no
        assert isinstance(typed, Scalar)
        names = f"{self.name}, {typed.like(yes).name}, {typed.like(no).name}"
        types = typed.type if self.lanes == 1 else f"{self.type}, {typed.type}"
        return typed._made(f"arith.select {names} : {types}", typed.dtype)

    def maximum(self, other: Scalar | float) -> Scalar:
        return self.apply(self._pick("arith.maximumf", "arith.maxsi", "arith.maxui"), other)

    def minimum(self, other: Scalar | float) -> Scalar:
        return self.apply(self._pick("arith.minimumf", "arith.minsi", "arith.minui"), other)

    def with_sign_of(self, other: Scalar) -> Scalar:
        return self.apply("math.copysign", other)

    def is_nan(self) -> Scalar:
        return self._compared("uno", self)

    def equals(self, other: Scalar | float) -> Scalar:
        return self._compared("oeq" if self.is_float else "eq", other)

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self._compared(self._pick("olt", "slt", "ult"), other)

    def __le__(self, other: Scalar | float) -> Scalar:
        return self._compared(self._pick("ole", "sle", "ule"), other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self.like(other) < self

    def __ge__(self, other: Scalar | float) -> Scalar:
        return self.like(other) <= self

    def __add__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.apply(self._pick("arith.divf", "arith.divsi", "arith.divui"), other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __mod__(self, other: Scalar | float) -> Scalar:
        """With the dividend's sign."""
        return self.apply(self._pick("arith.remf", "arith.remsi", "arith.remui"), other)

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        if self.is_float:
            return self.apply("math.absf")
        return self.maximum(-self) if self.is_signed else self

    def __and__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.andi", other)

    def __or__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.xori", other)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __lshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shrsi" if self.is_signed else "arith.shrui", other)

    def _pick(self, floating: str, signed: str, unsigned: str) -> str:
        return floating if self.is_float else signed if self.is_signed else unsigned

    def _compared(self, predicate: str, other: Scalar | float) -> Scalar:
        operands = f"{self.name}, {self.like(other).name} : {self.type}"
        return self._made(f"arith.cmp{'f' if self.is_float else 'i'} {predicate}, {operands}", DataType.BOOL)

    def _converted(self, operation: str, dtype: DataType) -> Scalar:
        types = f"{self.type} to {self._type_of(dtype)}"
        return self._made(f"arith.{operation} {self.name} : {types}", dtype)

    def _made(self, operation: str, dtype: DataType) -> Scalar:
        return Scalar(self.block, self.block.add(operation), dtype, self.lanes)

    def _type_of(self, dtype: DataType) -> str:
        return element_type(dtype) if self.lanes == 1 else f"vector<{self.lanes}x{element_type(dtype)}>"
