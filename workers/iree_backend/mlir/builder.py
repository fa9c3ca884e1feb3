"""Writes one function's MLIR. Python's operators make operations, and its `for` and `with` make loops and branches."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType

from passes.shapes import Expr
from passes.symbolic.atoms import Atom, Symbol

POINTER = "!llvm.ptr"
AS_WRITTEN = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
"""IREE only lowers a function with this attribute to LLVM, with no code generation of its own."""
BYTES = {"i8": 1, "i16": 2, "f16": 2, "bf16": 2, "i32": 4, "f32": 4, "i64": 8, "f64": 8, POINTER: 8}

_ON_INTEGERS = {
    **{"add": "addi", "sub": "subi", "mul": "muli", "div": "divui", "rem": "remui", "floor": "floordivsi"},
    **{"min": "minsi", "max": "maxsi", "and": "andi", "or": "ori", "xor": "xori"},
    **{"up": "shli", "down": "shrui"},
}
_ON_FLOATS = {
    "add": "addf",
    "sub": "subf",
    "mul": "mulf",
    "div": "divf",
    "min": "minimumf",
    "max": "maximumf",
}
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "rem": operator.mod},
    **{"div": operator.floordiv, "floor": operator.floordiv, "min": min, "max": max},
}
_LEAVES_AS_IS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "down": 0}


def _binary(name: str, *, swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        return self.code.binary(name, other, self) if swapped else self.code.binary(name, self, other)

    return apply


@dataclass(frozen=True)
class Value:
    """A scalar, or with `lanes` a vector. `//` and `%` are for integers that are not negative."""

    code: Code
    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__ = __floordiv__ = _binary("div")
    __rtruediv__ = __rfloordiv__ = _binary("div", swapped=True)
    __mod__, __rmod__ = _binary("rem"), _binary("rem", swapped=True)
    __and__, __or__, __lshift__, __rshift__ = _binary("and"), _binary("or"), _binary("up"), _binary("down")

    def __invert__(self) -> Value:
        return self.code.binary("xor", self, 1)


Index = Value | int
"""What is known beforehand stays a Python number, so static sizes leave no code."""


@dataclass(frozen=True)
class Span:
    """The elements of a row that one vector holds. Lanes that `mask` switches off touch no memory."""

    start: Index
    lanes: int
    mask: Value | None = None

    def filled(self, vector: Value, lanes: int, filler: float) -> Value:
        """The span's elements, then `filler` up to a whole vector."""
        code = vector.code
        if self.mask is not None:
            return code.select(self.mask, vector, filler)
        if self.lanes == lanes:
            return vector
        return code.shuffle(
            vector, code.value(filler, vector.element, 1), [min(n, self.lanes) for n in range(lanes)]
        )


@dataclass(frozen=True)
class Pointer:
    address: Value
    element: str
    is_constant: bool = False
    """Nothing writes there while the kernel runs, so LLVM may move a load out of a loop."""

    def __add__(self, offset: Index) -> Pointer:
        code = self.address.code
        if offset == 0:
            return self
        steps = code.value(offset, "i64")
        text = f"llvm.getelementptr {self.address.name}[{steps.name}] : ({POINTER}, {steps.type}) -> "
        moved = code.emit(f"{text}{type_of(POINTER, steps.lanes)}, {self.element}", POINTER, steps.lanes)
        return Pointer(moved, self.element, self.is_constant)

    def of(self, element: str) -> Pointer:
        return Pointer(self.address, element, self.is_constant)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Through a vector of addresses, it gathers."""
        code, settings = self.address.code, self._alignment
        if self.address.lanes:
            mask = mask or code.value(1, "i1", lanes)
            return code.generic(
                "llvm.intr.masked.gather", [self.address, mask], settings, self.element, lanes
            )
        if mask is not None:
            operands = [self.address, mask, code.value(0, self.element, lanes)]
            return code.generic("llvm.intr.masked.load", operands, settings, self.element, lanes)
        settings += ", invariant" * self.is_constant
        return code.generic("llvm.load", [self.address], settings, self.element, lanes)

    def is_at(self, other: Pointer) -> Value:
        return self.address.code.emit(
            f'llvm.icmp "eq" {self.address.name}, {other.address.name} : {POINTER}', "i1"
        )

    def word(self) -> Value:
        """The 32 bits that start here."""
        return self.address.code.generic("llvm.load", [self.address], "alignment = 1 : i64", "i32")

    def store(self, value: Value, mask: Value | None = None) -> None:
        operands = [value, self.address, *([mask] if mask else [])]
        value.code.generic("llvm.intr.masked.store" if mask else "llvm.store", operands, self._alignment)

    def prefetch(self) -> None:
        """Into the second level of cache. The address need not be valid."""
        settings = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"
        self.address.code.generic("llvm.intr.prefetch", [self.address], settings)

    @property
    def _alignment(self) -> str:
        return f"alignment = {BYTES[self.element]} : i64"


class Code:
    """`sizes` gives the dynamic dims' values by name, and `index` is the type that they and loops have."""

    def __init__(self, index: str = "i64", prefix: str = "v") -> None:
        self.index, self._prefix = index, prefix
        self.sizes: dict[str, Value] = {}
        self._lines: list[str] = []
        self._entry: list[str] = []
        self._known: list[dict[str, Value]] = [{}]
        self._count = 0
        self.stack_bytes = 0
        self.functions: dict[str, str] = {}
        """Those that it calls, by name."""

    @property
    def text(self) -> str:
        return "\n".join([*self._entry, *self._lines])

    def name(self) -> str:
        self._count += 1
        return f"%{self._prefix}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, element: str, lanes: int = 0, *, is_pure: bool = True) -> Value:
        """Writes nothing that an enclosing block has computed already: IREE takes long over each operation."""
        if is_pure and (known := next((scope[text] for scope in self._known if text in scope), None)):
            return known
        result, is_constant = Value(self, self.name(), element, lanes), text.startswith("arith.constant")
        (self._entry if is_constant else self._lines).append(f"{result.name} = {text}")
        self._known[0 if is_constant else -1][text] = result
        return result

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._known.append({})
        yield
        self._known.pop()
        self.line("}")

    def generic(
        self, op: str, operands: Sequence[Value], settings: str, element: str = "", lanes: int = 0
    ) -> Value:
        """In the syntax that every operation has, which outlives the changes to their own."""
        names, types = (", ".join(getattr(each, part) for each in operands) for part in ("name", "type"))
        settings = settings and f"<{{{settings}}}>"
        text = f'"{op}"({names}) {settings} : ({types}) -> ({type_of(element, lanes)})'
        if element:
            return self.emit(text, element, lanes, is_pure="invariant" in settings)
        self.line(text)
        return operands[0]

    def intrinsic(self, name: str, operands: Sequence[Value], element: str, lanes: int) -> Value:
        names, types = (", ".join(getattr(each, part) for each in operands) for part in ("name", "type"))
        text = f'llvm.call_intrinsic "{name}"({names}) : ({types}) -> {type_of(element, lanes)}'
        return self.emit(text, element, lanes)

    def opaque(self, value: Value, registers: str) -> Value:
        """The same value, of which LLVM may assume nothing. `registers` is its letter for their class."""
        text = f'llvm.inline_asm "", "={registers},0" {value.name} : ({value.type}) -> {value.type}'
        return self.emit(text, value.element, value.lanes)

    def value(self, item: Value | float, element: str, lanes: int = 0) -> Value:
        """A number becomes a constant of that type. Either is spread over the lanes."""
        if not isinstance(item, Value):
            literal = _literal(item, element)
            literal = f"dense<{literal}>" if lanes else literal
            return self.emit(f"arith.constant {literal} : {type_of(element, lanes)}", element, lanes)
        if item.lanes or not lanes:
            return item
        wide = type_of(item.element, lanes)
        return self.emit(f"vector.broadcast {item.name} : {item.type} to {wide}", item.element, lanes)

    def alike(self, *items: Value | float) -> list[Value]:
        values = [item for item in items if isinstance(item, Value)]
        element = values[0].element if values else self.index
        return [
            self.value(item, element, max((value.lanes for value in values), default=0)) for item in items
        ]

    def apply(self, op: str, *items: Value | float) -> Value:
        """An operation whose operands and result have one type."""
        values = self.alike(*items)
        first = values[0]
        return self.emit(
            f"{op} {', '.join(v.name for v in values)} : {first.type}", first.element, first.lanes
        )

    def binary(self, name: str, left: Value | float, right: Value | float) -> Value:
        known = left if isinstance(left, Value) else right
        assert isinstance(known, Value)
        if _is_float(known.element):
            return self.apply(f"arith.{_ON_FLOATS[name]}", left, right)
        if known is left and not isinstance(right, Value) and right == _LEAVES_AS_IS.get(name):
            return known
        return self.apply(f"arith.{_ON_INTEGERS[name]}", left, right)

    def fold(self, name: str, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return _ON_NUMBERS[name](left, right)
        return self.binary(name, left, right)

    def least(self, left: Index, right: Index) -> Index:
        return self.fold("min", left, right)

    def most(self, left: Index, right: Index) -> Index:
        return self.fold("max", left, right)

    def compare(self, left: Value | float, how: str, right: Value | float) -> Value:
        """`how` is MLIR's name for the predicate. "ult" of an index also tells that it is not negative."""
        one, other = self.alike(left, right)
        op = "arith.cmpf" if _is_float(one.element) else "arith.cmpi"
        return self.emit(f"{op} {how}, {one.name}, {other.name} : {one.type}", "i1", one.lanes)

    def select(self, condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
        one, other = (self.value(each, "", condition.lanes) for each in self.alike(chosen, otherwise))
        types = f"{condition.type}, {one.type}" if condition.lanes else one.type
        return self.emit(
            f"arith.select {condition.name}, {one.name}, {other.name} : {types}", one.element, one.lanes
        )

    def above(self, value: Value, bound: Value | float) -> Value:
        """The greater, in one instruction. A NaN in `value` stays."""
        return self.select(self.compare(value, "olt", bound), bound, value)

    def below(self, value: Value, bound: Value | float) -> Value:
        return self.select(self.compare(value, "ogt", bound), bound, value)

    def keeping_nan(self, result: Value, operand: Value) -> Value:
        """`result`, or NaN where `operand` is. It takes two instructions, and one of them serves many results."""
        ones = self.convert("extsi", self.compare(operand, "uno", operand), "i32")
        return self.convert("bitcast", self.convert("bitcast", result, "i32") | ones, "f32")

    def rounded(self, value: Value) -> Value:
        """The same float, which LLVM may not merge with a later sum into one instruction."""
        return self.intrinsic("llvm.arithmetic.fence", [value], value.element, value.lanes)

    def convert(self, op: str, value: Value, element: str) -> Value:
        text = f"arith.{op} {value.name} : {value.type} to {type_of(element, value.lanes)}"
        return value if value.element == element else self.emit(text, element, value.lanes)

    def reinterpret(self, vector: Value, element: str) -> Value:
        """Not `vector.bitcast`, which IREE merges with a later sign extension, and then loses the sign."""
        lanes = vector.lanes * BYTES[vector.element] // BYTES[element]
        return self.emit(
            f"llvm.bitcast {vector.name} : {vector.type} to {type_of(element, lanes)}", element, lanes
        )

    def shuffle(self, one: Value, other: Value, lanes: Sequence[int]) -> Value:
        text = f"vector.shuffle {one.name}, {other.name} {list(lanes)} : {one.type}, {other.type}"
        return self.emit(text, one.element, len(lanes))

    def across(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Folds a vector in halves, down to a scalar. Its length is a power of two."""
        while half := vector.lanes // 2:
            vector = combine(*(self.shuffle(vector, vector, range(at, at + half)) for at in (0, half)))
        return self.emit(
            f"vector.extract {vector.name}[0] : {vector.element} from {vector.type}", vector.element
        )

    def counting(self, lanes: int, element: str = "i64") -> Value:
        return self.emit(
            f"arith.constant dense<{list(range(lanes))}> : {type_of(element, lanes)}", element, lanes
        )

    def looked_up(self, table: Sequence[float], index: Index) -> Value:
        kind, place = type_of("f32", len(table)), self.value(index, self.index)
        numbers = self.emit(
            f"arith.constant dense<[{', '.join(_literal(n, 'f32') for n in table)}]> : {kind}",
            "f32",
            len(table),
        )
        return self.emit(f"llvm.extractelement {numbers.name}[{place.name} : {place.type}] : {kind}", "f32")

    def size(self, expression: Expr) -> Index:
        total: Index = 0
        for monomial, factor in expression.terms:
            term: Index = factor
            for atom in monomial:
                term = self._atom(atom) * term
            total = term + total
        return total

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Symbol):
            return self.sizes[atom.name]
        operands = [self.size(operand) for operand in atom.args]
        if atom.op == "broadcast":
            least: Index = functools.reduce(self.least, operands)
            return functools.reduce(self.most, operands) * self.least(least, 1)
        return functools.reduce(
            functools.partial(self.fold, "floor" if atom.op == "//" else atom.op), operands
        )

    def call(self, write: Callable[..., None], *arguments: Pointer | Index) -> None:
        """Calls `write` to write a function of these arguments, and then calls that.

        `write` is a method of a frozen record that holds all that the function depends on. All kernels of a shard
        that call equal functions share one copy, which is written and compiled once.
        """
        given = [
            each.address if isinstance(each, Pointer) else self.value(each, self.index) for each in arguments
        ]
        kinds = tuple(
            (value.element, each.element if isinstance(each, Pointer) else None)
            for each, value in zip(arguments, given, strict=True)
        )
        assert isinstance(write, MethodType)
        name, text = _shared_function(write.__func__, write.__self__, self.index, kinds)
        self.functions[name] = text
        names, types = (", ".join(getattr(each, part) for each in given) for part in ("name", "type"))
        self.line(f"func.call @{name}({names}) : ({types}) -> ()")

    def scratch(self, element: str, count: int) -> Pointer:
        """Memory on the stack, which holds anything at first."""
        length, name = self.name(), self.name()
        self.stack_bytes += count * BYTES[element]
        self._entry += [
            f"{length} = arith.constant {count} : i64",
            f'{name} = "llvm.alloca"({length}) <{{alignment = 64 : i64, elem_type = {element}}}> : (i64) -> {POINTER}',
        ]
        return Pointer(Value(self, name, POINTER), element)

    def range(
        self, start: Index, stop: Index, step: int = 1, carried: list[Value] | None = None
    ) -> Iterator[Index]:
        """A loop. The body replaces the items of `carried`, which hold the last turn's values afterwards."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        carried = [] if carried is None else carried
        first, last, stride = (self.value(each, self.index).name for each in (start, stop, step))
        turn, results = Value(self, self.name(), self.index), self.name()
        inside = [Value(self, self.name(), each.element, each.lanes) for each in carried]
        types = ", ".join(each.type for each in carried)
        pairs = ", ".join(f"{own.name} = {given.name}" for own, given in zip(inside, carried, strict=True))
        head = f"scf.for {turn.name} = {first} to {last} step {stride}"
        head = f"{results}:{len(carried)} = {head} iter_args({pairs}) -> ({types})" if carried else head
        with self._block(f"{head} : {self.index}"):
            carried[:] = inside
            yield turn
            if carried:
                self.line(f"scf.yield {', '.join(each.name for each in carried)} : {types}")
        carried[:] = [
            Value(self, f"{results}#{n}", each.element, each.lanes) for n, each in enumerate(inside)
        ]

    def spans(
        self,
        start: Index,
        count: Index,
        lanes: int,
        carried: list[Value] | None = None,
        ragged: int | None = None,
    ) -> Iterator[Span]:
        """Covers `count` elements with vectors. The body is written twice if the last one may be short.

        `ragged` is `count % lanes` wherever that is not 0, if the caller knows it. That vector needs no mask.
        """
        ragged = count % lanes if isinstance(count, int) else ragged
        whole = count if ragged == 0 else count - count % lanes
        for at in self.range(0, whole, lanes, carried):
            yield Span(start + at, lanes)
        for at in self.range(whole, count, lanes, carried) if ragged != 0 else ():
            if ragged is None:
                left = self.convert("trunci", self.value(count - at, self.index), "i32")
                yield Span(start + at, lanes, self.compare(self.counting(lanes, "i32"), "slt", left))
            else:
                yield Span(start + at, ragged)

    @contextlib.contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        """With no condition, always."""
        with contextlib.nullcontext() if condition is None else self._block(f"scf.if {condition.name}"):
            yield


def type_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def ceiling(top: Index, bottom: Index) -> Index:
    return (top + (bottom - 1)) // bottom


def _is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


def _literal(number: float, element: str) -> str:
    """Floats are written as their bits, which spells infinities and NaN too."""
    if element in ("f32", "f64", "f16"):
        return "0x" + struct.pack({"f16": ">e", "f32": ">f", "f64": ">d"}[element], number).hex()
    if element == "bf16":
        return "0x" + struct.pack(">f", number)[:2].hex()
    return str(int(number))


@functools.lru_cache
def _shared_function(
    write: Callable[..., None], record: object, index: str, kinds: tuple[tuple[str, str | None], ...]
) -> tuple[str, str]:
    """Its name and its text. `kinds` has each argument's element type and, for a pointer, what it points to."""
    code = Code(index)
    own = [(Value(code, code.name(), element), pointee) for element, pointee in kinds]
    write(record, *(Pointer(value, pointee) if pointee else value for value, pointee in own))
    signature = ", ".join(f"{value.name}: {value.type}" for value, _ in own)
    text = f"({signature}) attributes {{no_inline, {AS_WRITTEN}}} {{\n{code.text}\nreturn\n}}"
    name = f"shared_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return name, f"func.func private @{name}{text}"
