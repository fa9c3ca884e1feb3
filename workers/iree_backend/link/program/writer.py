"""Writes one function in IREE's VM dialect."""

import itertools
from collections.abc import Sequence

from workers.iree_backend.link.conventions import BUFFER, FUNCTION_ATTRIBUTES, INVALID_ARGUMENT, VIEW

_ROW_MAJOR = 1
_NUMBER_KINDS = {"b": 0x13, "i": 0x10, "u": 0x10, "f": 0x21, "V": 0x22}
"""IREE's, by NumPy's. Of the types that compiled code takes, only bfloat16 has the kind V."""

Typed = Sequence[tuple[str, str]]
"""Names, each with its type."""


class VmWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._numbers = itertools.count()

    def function(self, name: str, arguments: Typed, results: Sequence[str]) -> str:
        declared = ", ".join(map(": ".join, arguments))
        head = f"vm.func private @{name}({declared}) -> ({', '.join(results)}) {FUNCTION_ATTRIBUTES} {{"
        return "\n".join([head, *self._constants.values(), *self.lines, "}"])

    def op(self, text: str, name: str = "") -> str:
        name = name or f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def call(self, function: str, operands: Typed, result: str) -> str:
        return self.op(_called(function, operands, [result]))

    def run(self, function: str, operands: Typed, results: Typed = ()) -> None:
        made = ", ".join(name for name, _ in results)
        self.lines.append(
            f"{made and f'{made} = '}{_called(function, operands, [kind for _, kind in results])}"
        )

    def give(self, results: Typed) -> None:
        self.lines.append(f"vm.return {typed(results)}")

    def require(self, holds: str, message: str, status: int = INVALID_ARGUMENT) -> None:
        """Names in the message are the model's, so all but plain characters are escaped."""
        printable = message.encode("unicode_escape").decode()
        text = printable.replace("\\", "\\5C").replace('"', "\\22")
        fails, goes_on = self.label(), self.label()
        self.lines += [
            f"vm.cond_br {holds}, {goes_on}, {fails}",
            f"{fails}:",
            f'vm.fail {self.i32(status)}, "{text}"',
            f"{goes_on}:",
        ]

    def label(self) -> str:
        return f"^b{next(self._numbers)}"

    def dim(self, view: str, axis: int) -> str:
        return self.call("hal.buffer_view.dim", [(view, VIEW), (self.i32(axis), "i32")], "i64")

    def view(self, buffer: str, length: str, dtype: str, dims: Sequence[str], name: str = "") -> str:
        kind, size = element_of(dtype)
        element = self.i32(kind << 24 | 8 * size)
        operands = (
            f"{buffer}, {self.i64(0)}, {length}, {element}, {self.i32(_ROW_MAJOR)}, [{', '.join(dims)}]"
        )
        types = f"({BUFFER}, i64, i64, i32, i32, i64 ...) -> {VIEW}"
        return self.op(f"vm.call.variadic @hal.buffer_view.create({operands}) : {types}", name)

    def i32(self, number: int) -> str:
        return self._constant("i32", number)

    def i64(self, number: int) -> str:
        return self._constant("i64", number)

    def _constant(self, kind: str, number: int) -> str:
        name = f"%{kind}_{number}"
        self._constants[name] = f"{name} = vm.const.{kind} {number}"
        return name


def views(values: Sequence[int]) -> list[tuple[str, str]]:
    """Of a program's values."""
    return [(f"%v{value}", VIEW) for value in values]


def typed(operands: Typed) -> str:
    return " : ".join(map(", ".join, zip(*operands, strict=True)))


def element_of(dtype: str) -> tuple[int, int]:
    """IREE's number for its kind, and its bytes."""
    from farm_runtime.bundle.protos import as_dtype  # It loads NumPy, which a cached build does without.

    return _NUMBER_KINDS[as_dtype(dtype).kind], as_dtype(dtype).itemsize


def _called(function: str, operands: Typed, results: Sequence[str]) -> str:
    names, types = (", ".join(each[part] for each in operands) for part in (0, 1))
    return f"vm.call @{function}({names}) : ({types}) -> ({', '.join(results)})"
