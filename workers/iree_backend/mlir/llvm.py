"""What only a kernel for a CPU has: pointers, the CPU's own instructions, and ways to restrain LLVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.iree_backend.mlir.elements import ADDRESS, BOOL, INT32, INT64, Element, bytes_of, type_of
from workers.iree_backend.mlir.listing import names_of, types_of
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value, constant, typed


@dataclass(frozen=True)
class Pointer:
    address: Value
    element: Element
    is_constant: bool = False
    """Nothing writes there while the kernel runs, so LLVM may move a load out of a loop."""

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        steps = offset if isinstance(offset, Value) else constant(self.address.block, offset, INT64)
        lanes = steps.lanes or self.address.lanes
        types = f"({self.address.type}, {steps.type}) -> {type_of(ADDRESS, lanes)}, {type_of(self.element)}"
        moved = steps.made(f"llvm.getelementptr {self.address}[{steps}] : {types}", ADDRESS, lanes)
        return Pointer(moved, self.element, self.is_constant)

    def of(self, element: Element) -> Pointer:
        return replace(self, element=element)

    def is_at(self, other: Pointer) -> Value:
        return self.address.made(f'llvm.icmp "eq" {self.address}, {other.address} : {ADDRESS}', BOOL)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Through a vector of addresses, it gathers."""
        address, element, settings = self.address, self.element, self._alignment
        if address.lanes:
            mask = mask or constant(address.block, 1, BOOL, lanes)
            return _result("llvm.intr.masked.gather", [address, mask], element, lanes, settings)
        if mask is not None:
            operands = [address, mask, constant(address.block, 0, element, lanes)]
            return _result("llvm.intr.masked.load", operands, element, lanes, settings)
        if self.is_constant:
            text = _generic("llvm.load", [address], f"{settings}, invariant", type_of(element, lanes))
            return address.made(text, element, lanes)
        return _result("llvm.load", [address], element, lanes, settings)

    def word(self) -> Value:
        """The 32 bits that start here."""
        return _result("llvm.load", [self.address], INT32, 0, "alignment = 1 : i64")

    def store(self, value: Value, mask: Value | None = None) -> None:
        operands = [value, self.address, *([mask] if mask else [])]
        value.block.line(
            _generic("llvm.intr.masked.store" if mask else "llvm.store", operands, self._alignment)
        )

    def prefetch(self) -> None:
        """Into the second level of cache. The address need not be valid."""
        settings = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"
        self.address.block.line(_generic("llvm.intr.prefetch", [self.address], settings))

    @property
    def _alignment(self) -> str:
        return f"alignment = {bytes_of(self.element)} : i64"


def intrinsic(name: str, operands: Sequence[Value], element: Element, lanes: int) -> Value:
    given = typed(*operands)
    text = (
        f'llvm.call_intrinsic "{name}"({names_of(given)}) : ({types_of(given)}) -> {type_of(element, lanes)}'
    )
    return operands[0].made(text, element, lanes)


def round_to_even(x: Value) -> Value:
    return _result("llvm.intr.roundeven", [x], x.element, x.lanes)


def frozen(x: Value) -> Value:
    """The same value, or any one value where it was undefined."""
    return _result("llvm.freeze", [x], x.element, x.lanes)


def fenced(x: Value) -> Value:
    """The same float, which LLVM may not merge with a later sum into one instruction."""
    return intrinsic("llvm.arithmetic.fence", [x], x.element, x.lanes)


def hidden(x: Value, registers: str) -> Value:
    """The same value, of which LLVM may assume nothing. `registers` is its letter for their class."""
    return x.made(f'llvm.inline_asm "", "={registers},0" {x} : ({x.type}) -> {x.type}')


def _result(op: str, operands: Sequence[Value], element: Element, lanes: int, settings: str = "") -> Value:
    block = operands[0].block
    return Value(block, block.add(_generic(op, operands, settings, type_of(element, lanes))), element, lanes)


def _generic(op: str, operands: Sequence[Value], settings: str, result: str = "") -> str:
    """In the syntax that every operation has, which outlives the changes to their own."""
    given, properties = typed(*operands), settings and f"<{{{settings}}}>"
    return f'"{op}"({names_of(given)}) {properties} : ({types_of(given)}) -> ({result})'
