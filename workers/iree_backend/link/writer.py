"""Writes one function in IREE's VM dialect, which has its own arithmetic, and labels in the place of regions.

with w.when(w.call("hal.buffer.length", held) < size):
    w.give(w.call(allocate, size))
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from workers.iree_backend.link.conventions import (
    AWAIT,
    BYTES,
    FUNCTION_ATTRIBUTES,
    I32,
    I64,
    INVALID_ARGUMENT,
    LIST,
    SESSION_PRESENT,
    VIEW,
    Global,
    suffix,
)
from workers.iree_backend.link.imports import IMPORTS, MANY
from workers.iree_backend.mlir.listing import Listing, assigned

_ROW_MAJOR = 1
_NUMBER_KINDS = {"b": 0x13, "i": 0x10, "u": 0x10, "f": 0x21, "V": 0x22}
"""IREE's, by NumPy's. Of the types that compiled code takes, only bfloat16 has the kind V."""


def _operator(op: str, *, gives: str = "", takes: str = "") -> Callable[[Register, Register | int], Register]:
    """The left operand's type fills the braces in `op`. It is that of the others too, unless they are given."""

    def apply(self: Register, other: Register | int) -> Register:
        operands = f"{self}, {self.w.typed(other, takes or self.type)}"
        return self.made(f"vm.{op.format(self.type)} {operands} : {self.type}", gives)

    return apply


@dataclass(frozen=True)
class Register:
    """An integer or a reference. Each of Python's operators writes one operation, and a condition is an i32."""

    w: VmWriter
    name: str
    type: str

    def __str__(self) -> str:
        return self.name

    __add__, __sub__, __mul__ = _operator("add.{}"), _operator("sub.{}"), _operator("mul.{}")
    __truediv__, __mod__ = _operator("div.{}.s"), _operator("rem.{}.s")
    __and__, __or__ = _operator("and.{}"), _operator("or.{}")
    __lshift__, __rshift__ = _operator("shl.{}", takes=I32), _operator("shr.{}.u", takes=I32)
    minimum, maximum = _operator("min.{}.s"), _operator("max.{}.s")
    __lt__, is_within = _operator("cmp.lt.{}.s", gives=I32), _operator("cmp.lt.{}.u", gives=I32)
    equals, differs = _operator("cmp.eq.{}", gives=I32), _operator("cmp.ne.{}", gives=I32)

    def is_set(self) -> Register:
        """Neither 0 nor null."""
        return self.made(f"vm.cmp.nz.{suffix(self.type)} {self} : {self.type}", I32)

    def choose(self, yes: Register, no: Register) -> Register:
        return yes.made(f"vm.select.{yes.type} {self}, {yes}, {no} : {yes.type}")

    def widened(self) -> Register:
        return self.made(f"vm.ext.i32.i64.u {self} : i32 -> i64", I64)

    def narrowed(self) -> Register:
        return self.made(f"vm.trunc.i64.i32 {self} : i64 -> i32", I32)

    def made(self, operation: str, kind: str = "") -> Register:
        """The result of a pure operation, whose type is this one's unless it is given."""
        return Register(self.w, self.w.pure(operation), kind or self.type)

    # Of a list.

    def size(self) -> Register:
        return self.w.result(f"vm.list.size {self} : ({LIST}) -> i32", I32)

    def resize(self, size: Register | int) -> None:
        self.w.line(f"vm.list.resize {self}, {self.w.typed(size, I32)} : ({LIST}, i32)")

    def get(self, place: Register | int, kind: str) -> Register:
        operands = f"{self}, {self.w.typed(place, I32)}"
        return self.w.result(f"vm.list.get.{suffix(kind)} {operands} : ({LIST}, i32) -> {kind}", kind)

    def __setitem__(self, place: Register | int, item: Register) -> None:
        operands = f"{self}, {self.w.typed(place, I32)}, {item}"
        self.w.line(f"vm.list.set.{suffix(item.type)} {operands} : ({LIST}, i32, {item.type})")


@dataclass(frozen=True)
class Routine:
    """A function that every module holds once. Its `body` gets a writer and its arguments."""

    name: str
    takes: Sequence[str]
    gives: Sequence[str]
    body: Callable[..., None]

    def text(self, *, is_cpu: bool = True) -> str:
        w = VmWriter(is_cpu=is_cpu)
        self.body(w, *w.takes(*self.takes))
        return w.function(self.name)


def routine(*takes: str, gives: Sequence[str] = ()) -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(f"farm.{body.__name__}", takes, gives, body)


class VmWriter(Listing):
    def __init__(self, *, is_cpu: bool = True) -> None:
        super().__init__()
        self.is_cpu = is_cpu
        self.arguments: list[Register] = []
        self._gives: Sequence[Register] = ()
        self._data: dict[str, str] = {}
        self._has_left = False
        """Whether the last line ended its block."""

    def takes(self, *kinds: str) -> list[Register]:
        self.arguments = self._new(kinds)
        return self.arguments

    def function(self, name: str, *, is_exported: bool = False) -> str:
        """All that was written, after the constant data that it reads."""
        if not self._has_left:
            self.give()
        head = f"vm.func private @{name}({_declared(self.arguments)}) -> ({_types(self._gives)})"
        body = f"{head} {FUNCTION_ATTRIBUTES} {{\n{self.text}\n}}"
        return "\n".join([*self._data.values(), body, *[f"vm.export @{name}"] * is_exported])

    # Values.

    def result(self, operation: str, kind: str) -> Register:
        return Register(self, self.add(operation), kind)

    def typed(self, value: Register | int | None, kind: str) -> Register:
        """A number as a constant of this type. None is a null reference."""
        if isinstance(value, Register):
            return value
        text = f"vm.const.ref.zero : {kind}" if value is None else f"vm.const.{kind} {value}"
        return Register(self, self.hoisted(text), kind)

    def data(self, name: str, literal: str = "") -> Register:
        """Constant bytes. With no `literal`, they are declared elsewhere."""
        if literal:
            self._data[name] = f'vm.rodata private @"{name}" {literal}'
        return self.result(f'vm.const.ref.rodata @"{name}" : {BYTES}', BYTES)

    def load(self, variable: Global) -> Register:
        name, kind = variable
        return self.result(f"vm.global.load.{suffix(kind)} @{name} : {kind}", kind)

    def store(self, variable: Global, value: Register | int) -> None:
        name, kind = variable
        self.line(f"vm.global.store.{suffix(kind)} {self.typed(value, kind)}, @{name} : {kind}")

    def new_list(self, size: Register | int) -> Register:
        made = self.result(f"vm.list.alloc {self.typed(size, I32)} : (i32) -> {LIST}", LIST)
        made.resize(size)
        return made

    def has_session(self) -> Register:
        return self.result(f"vm.import.resolved @{SESSION_PRESENT} : i32", I32)

    def device(self) -> Register:
        return self.call("hal.devices.get", 0)

    def view_of(self, value: int) -> Register:
        """One of a program's values."""
        return Register(self, f"%v{value}", VIEW)

    def views(self, values: Iterable[int]) -> list[Register]:
        return list(map(self.view_of, values))

    def dim(self, view: Register, axis: Register | int) -> Register:
        return self.call("hal.buffer_view.dim", view, axis)

    def view(
        self,
        buffer: Register,
        length: Register | int,
        dtype: str,
        dims: Sequence[Register | int],
        into: Register | None = None,
    ) -> Register:
        kind, size = element_of(dtype)
        operands = (buffer, 0, length, kind << 24 | 8 * size, _ROW_MAJOR, dims)
        return self.run("hal.buffer_view.create", *operands, into=[into] if into else [])[0]

    # Calls.

    def call(self, callee: Routine | str, *operands: Any) -> Register:
        (result,) = self.run(callee, *operands)
        return result

    def run(self, callee: Routine | str, *operands: Any, into: Sequence[Register] = ()) -> Sequence[Register]:
        """Of a routine or an import. Numbers get the types that it takes, and where it takes many it gets a list."""
        if isinstance(callee, str):
            name, takes, gives = callee, list(IMPORTS[callee].takes.values()), IMPORTS[callee].gives
        else:
            name, takes, gives = callee.name, list(callee.takes), tuple(callee.gives)
        texts = [self._operand(*pair) for pair in zip(operands, takes, strict=True)]
        return self._call(name, texts, takes, into or self._new(gives))

    def invoke(
        self, name: str, operands: Sequence[Register], gives: Sequence[Register | str] = ()
    ) -> Sequence[Register]:
        """Any other function of the module. `gives` has its results, or just their types."""
        return self._call(name, operands, [each.type for each in operands], self._new(gives))

    def wait_for(self, fence: Register) -> None:
        self.invoke(AWAIT, [fence])

    def _operand(self, value: Any, kind: str) -> str:
        """A tuple comes as text."""
        if kind.endswith(MANY):
            return f"[{', '.join(self._operand(each, kind.removesuffix(MANY)) for each in value)}]"
        return value if isinstance(value, str) else self.typed(value, kind).name

    def _call(
        self, name: str, operands: Sequence[object], takes: Sequence[str], results: Sequence[Register]
    ) -> Sequence[Register]:
        op = "vm.call.variadic" if any(kind.endswith(MANY) for kind in takes) else "vm.call"
        call = f"{op} @{name}({_listed(operands)}) : ({_listed(takes)}) -> ({_types(results)})"
        self.line(assigned([each.name for each in results], call))
        return results

    def _new(self, kinds: Sequence[Register | str]) -> list[Register]:
        return [Register(self, self.name(), each) if isinstance(each, str) else each for each in kinds]

    # Control.

    def give(self, *results: Register) -> None:
        self._gives = results
        self._leave(f"vm.return {_passed(results)}")

    def require(self, holds: Register, message: str, status: int = INVALID_ARGUMENT) -> None:
        """Names in the message are the model's, so all but plain characters are escaped."""
        text = message.encode("unicode_escape").decode().replace("\\", "\\5C").replace('"', "\\22")
        with self.when(holds.equals(0)):
            self._leave(f'vm.fail {self.typed(status, I32)}, "{text}"')

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.verbatim(f"vm.cond_br {condition}, {inside}, {after}", f"{inside}:")
        self._body.known.append({})
        yield
        self._body.known.pop()
        if not self._has_left:
            self.line(f"vm.br {after}")
        self.verbatim(f"{after}:")
        self._has_left = False

    def loop(
        self, first: Sequence[Register], carried: Sequence[Register | str] = ()
    ) -> tuple[Callable[..., None], list[Register]]:
        """Begins one. Returns what goes back to here with the next values, and the registers that hold them."""
        # At a branch, IREE may overwrite an i64 with an i32 before it has moved the former.
        assert not {I32, I64} <= {each.type for each in first}, "a loop carries integers of one width"
        head, held = self._label(), self._new(carried or [each.type for each in first])
        self.verbatim(f"vm.br {head}({_passed(first)})", f"{head}({_declared(held)}):")
        return lambda *following: self._leave(f"vm.br {head}({_passed(following)})"), held

    @contextmanager
    def counting(self, stop: Register | int) -> Iterator[Register]:
        go_round, (number,) = self.loop([self.typed(0, I32)])
        with self.when(number < stop):
            yield number
            go_round(number + 1)

    def _leave(self, operation: str) -> None:
        self.line(operation)
        self._has_left = True

    def _label(self) -> str:
        return self.name().replace("%", "^")


def element_of(dtype: str) -> tuple[int, int]:
    """IREE's number for its kind, and its bytes."""
    from farm_runtime.bundle.protos import as_dtype  # NumPy takes 50 ms, and a cached build needs none.

    return _NUMBER_KINDS[as_dtype(dtype).kind], as_dtype(dtype).itemsize


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _types(registers: Iterable[Register]) -> str:
    return _listed(each.type for each in registers)


def _declared(registers: Iterable[Register]) -> str:
    return _listed(f"{each}: {each.type}" for each in registers)


def _passed(registers: Sequence[Register]) -> str:
    return f"{_listed(registers)} : {_types(registers)}" if registers else ""
