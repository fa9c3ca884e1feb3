"""Works out what a call of a piece allocates and dispatches, from its inputs' shapes and without running it.

Code for dynamic dims computes those numbers on the host, in a few integer operations of IREE's VM. This repeats them.
As for static code, all branches count, and a number that depends on a branch or on data is unknown.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from workers.iree_backend.link.piece import operations as ops
from workers.messages.results import Kernel, Piece

Shape = tuple[int | None, ...]
_Value = int | str | Shape | None
"""A number, a kernel's name, a tensor's shape, or unknown."""

_FUNCTION = re.compile(
    r"^vm\.func private @([\w$.]+)\(([^\n]*?)\)[^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL
)
_TEXT = re.compile(r'^vm\.rodata private @([\w$.]+_utf8_[\w$.]+)[^"\n]*"([^"\n]*)"', re.MULTILINE)
_OPERATION = re.compile(r"^ +(?:(%[^\s:,]+)[^=\n]*= )?vm\.([\w.]+) ?(?:@([\w$.]+))?([^\n]*)", re.MULTILINE)
_VALUE = re.compile(r"%[\w$.#-]+")
_SIZE_OPERANDS = {ops.ALLOCA: ops.SIZE, "farm.take": 2}


def _quotient(top: int, bottom: int) -> int:
    return abs(top) // abs(bottom) * (-1 if (top < 0) != (bottom < 0) else 1)


_ARITHMETIC: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, f"__{name}__") for name in ("abs", "add", "and", "mul", "or", "sub", "xor")},
    **{f"cmp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    "cmp.lte": operator.le,
    "cmp.gte": operator.ge,
    "cmp.nz": bool,
    "div": _quotient,
    "ext": int,
    "fma": lambda left, right, added: left * right + added,
    "max": max,
    "min": min,
    "not": operator.invert,
    "rem": lambda top, bottom: top - bottom * _quotient(top, bottom),
    "select": lambda condition, chosen, other: chosen if condition else other,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "trunc": int,
}


@dataclass
class CallFigures:
    allocations: list[int | None] = field(default_factory=list)
    dispatches: list[tuple[str, int | None]] = field(default_factory=list)
    """Each kernel's name and workgroups."""

    @property
    def allocated_bytes(self) -> int | None:
        return None if None in self.allocations else sum(filter(None, self.allocations))

    def counted(self, kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
        """A kernel that is dispatched with several counts of workgroups stands once for each."""
        by_name = {kernel.name: kernel for kernel in kernels}
        own = {(kernel.name, kernel.workgroups): kernel for kernel in kernels}
        found = [
            own.get((name, count))
            or own.get((name, None), by_name[name]).model_copy(update={"workgroups": count})
            for name, count in dict.fromkeys(self.dispatches)
            if name in by_name
        ]
        reached = {kernel.name for kernel in found}
        return (*found, *(kernel for kernel in kernels if kernel.name not in reached))


class PieceReader:
    def __init__(self, piece: Piece) -> None:
        self._main = f"{piece.prefix}_main$async"
        self._functions = {
            name: (_VALUE.findall(head), body) for name, head, body in _FUNCTION.findall(piece.body)
        }
        self._texts = {name: text.removeprefix("main$async_") for name, text in _TEXT.findall(piece.body)}

    def figures(self, inputs: Sequence[Shape]) -> CallFigures:
        figures = CallFigures()
        for callee, operands in self._imported_calls(self._main, inputs):
            if callee in _SIZE_OPERANDS:
                figures.allocations.append(_product([operands[_SIZE_OPERANDS[callee]]]))
            elif callee == ops.DISPATCH:
                figures.dispatches.append((str(operands[2]), _product(operands[3:6])))
        return figures

    def _imported_calls(self, function: str, given: Sequence[_Value]) -> Iterator[tuple[str, list[_Value]]]:
        names, body = self._functions[function]
        values: dict[str, _Value] = dict(zip(names, given, strict=False))
        for result, op, symbol, rest in _OPERATION.findall(body):
            operands = [values.get(name) for name in _VALUE.findall(rest)]
            if op.startswith("call") and symbol in self._functions:
                yield from self._imported_calls(symbol, operands)
            elif op.startswith("call"):
                yield symbol, operands
            values[result] = self._result(op, symbol, rest, operands)

    def _result(self, op: str, symbol: str, rest: str, operands: Sequence[_Value]) -> _Value:
        match symbol, operands:
            case "hal.buffer_view.dim", [tuple(shape), int(axis)]:
                return shape[axis]
            case "hal.executable.lookup.function", [_, name]:
                return name
        if op == "const.ref.rodata":
            return self._texts.get(symbol)
        if op.startswith("const.i"):
            return 0 if op.endswith(".zero") else int(rest.split()[0])
        return _computed(op, operands)


def _computed(op: str, operands: Sequence[_Value]) -> int | None:
    """`op` is as "div.i64.u" or "trunc.i64.i32". Numbers are held as signed."""
    name, *types = op.removesuffix(".u").removesuffix(".s").split(".i")
    numbers = [each for each in operands if isinstance(each, int)]
    if name not in _ARITHMETIC or not types or len(numbers) < len(operands):
        return None
    if op.endswith(".u"):
        numbers = [number % (1 << int(types[0])) for number in numbers]
    try:
        result = int(_ARITHMETIC[name](*numbers))
    except (ZeroDivisionError, ValueError):
        return None
    half = 1 << (int(types[-1]) - 1)
    return (result + half) % (2 * half) - half


def _product(values: Sequence[_Value]) -> int | None:
    numbers = [each for each in values if isinstance(each, int)]
    return math.prod(numbers) if len(numbers) == len(values) else None
