"""Writes one function in IREE's VM dialect."""

from collections.abc import Sequence

from workers.iree_backend.link.conventions import BUFFER, FUNCTION_ATTRIBUTES, INVALID_ARGUMENT, VIEW
from workers.iree_backend.mlir.listing import Listing, Typed, assigned, names_of, signature, types_of

_ROW_MAJOR = 1
_NUMBER_KINDS = {"b": 0x13, "i": 0x10, "u": 0x10, "f": 0x21, "V": 0x22}
"""IREE's, by NumPy's. Of the types that compiled code takes, only bfloat16 has the kind V."""


class VmWriter(Listing):
    """The dialect has its own arithmetic, and labels in the place of regions. Its values are their names."""

    def function(self, name: str, arguments: Typed, results: Sequence[str]) -> str:
        head = (
            f"vm.func private @{name}({signature(arguments)}) -> ({', '.join(results)}) {FUNCTION_ATTRIBUTES}"
        )
        return f"{head} {{\n{self.text}\n}}"

    def call(self, function: str, operands: Typed, result: str) -> str:
        return self.add(_called(function, operands, result))

    def run(self, function: str, operands: Typed, results: Typed = ()) -> None:
        self.line(assigned([name for name, _ in results], _called(function, operands, types_of(results))))

    def give(self, results: Typed) -> None:
        self.line(f"vm.return {passed(results)}")

    def require(self, holds: str, message: str, status: int = INVALID_ARGUMENT) -> None:
        """Names in the message are the model's, so all but plain characters are escaped."""
        printable = message.encode("unicode_escape").decode()
        text = printable.replace("\\", "\\5C").replace('"', "\\22")
        fails, goes_on = self.label(), self.label()
        self.verbatim(
            f"vm.cond_br {holds}, {goes_on}, {fails}",
            f"{fails}:",
            f'vm.fail {self.i32(status)}, "{text}"',
            f"{goes_on}:",
        )

    def label(self) -> str:
        return self.name().replace("%", "^")

    def dim(self, view: str, axis: int) -> str:
        return self.call("hal.buffer_view.dim", [(view, VIEW), (self.i32(axis), "i32")], "i64")

    def view(self, buffer: str, length: str, dtype: str, dims: Sequence[str], name: str = "") -> str:
        kind, size = element_of(dtype)
        element = self.i32(kind << 24 | 8 * size)
        operands = (
            f"{buffer}, {self.i64(0)}, {length}, {element}, {self.i32(_ROW_MAJOR)}, [{', '.join(dims)}]"
        )
        types = f"({BUFFER}, i64, i64, i32, i32, i64 ...) -> {VIEW}"
        name = name or self.name()
        self.line(f"{name} = vm.call.variadic @hal.buffer_view.create({operands}) : {types}")
        return name

    def i32(self, number: int) -> str:
        return self.hoisted(f"vm.const.i32 {number}")

    def i64(self, number: int) -> str:
        return self.hoisted(f"vm.const.i64 {number}")


def views(values: Sequence[int]) -> list[tuple[str, str]]:
    """Of a program's values."""
    return [(f"%v{value}", VIEW) for value in values]


def passed(operands: Typed) -> str:
    return f"{names_of(operands)} : {types_of(operands)}" if operands else ""


def element_of(dtype: str) -> tuple[int, int]:
    """IREE's number for its kind, and its bytes."""
    from farm_runtime.bundle.protos import as_dtype  # NumPy takes 50 ms, and a cached build needs none.

    return _NUMBER_KINDS[as_dtype(dtype).kind], as_dtype(dtype).itemsize


def _called(function: str, operands: Typed, results: str) -> str:
    return f"vm.call @{function}({names_of(operands)}) : ({types_of(operands)}) -> ({results})"
