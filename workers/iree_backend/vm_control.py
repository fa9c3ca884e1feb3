"""Writes the functions of a module that branch and loop. Each function that they call has finished when it returns."""

import itertools
import re
from collections.abc import Iterable, Sequence

from farm_runtime.bundle.control import Branch, Loop, Rows
from farm_runtime.bundle.layout import Block, Compound
from workers.iree_backend.vm_tensors import INVALID_ARGUMENT
from workers.iree_backend.vm_text import BUFFER, FUNCTION_ATTRIBUTES, LIST, VIEW

_ENDLESS = 2**63 - 1
_ROW_MAJOR = 1
_NUMBER_KINDS = {"b": 0x13, "i": 0x10, "u": 0x10, "f": 0x21, "V": 0x22}
"""IREE's, by NumPy's. Of the types that compiled code takes, only bfloat16 has the kind V."""


def compound_function(compound: Compound) -> str:
    writer = _Writer()
    if isinstance(compound.control, Branch):
        writer.branch(compound.control, compound.blocks)
    elif isinstance(compound.control, Loop):
        writer.loop(compound.control, compound.blocks[0])
    else:
        writer.run(compound.blocks[0])
        writer.give(_named(compound.outputs))
    name, results = compound.function, ", ".join([VIEW] * len(compound.outputs))
    head = f"vm.func private @{name}({_declared(compound.inputs)}) -> ({results}) {FUNCTION_ATTRIBUTES} {{"
    return "\n".join([head, *writer.constants.values(), *writer.lines, "}", f"vm.export @{name}"])


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, str] = {}
        self._numbers = itertools.count()

    def run(self, block: Block) -> None:
        for part in block:
            made = ", ".join(_named(part.outputs))
            types = [", ".join([VIEW] * len(side)) for side in (part.inputs, part.outputs)]
            call = (
                f"vm.call @{part.function}({', '.join(_named(part.inputs))}) : ({types[0]}) -> ({types[1]})"
            )
            self.lines.append(f"{made} = {call}" if made else call)

    def give(self, views: Sequence[str]) -> None:
        self.lines.append(f"vm.return {_typed([(view, VIEW) for view in views])}")

    def branch(self, branch: Branch, blocks: Sequence[Block]) -> None:
        self.lines.append(f"vm.cond_br {self._condition(branch.condition)}, ^side0, ^side1")
        for side, block in enumerate(blocks):
            self.lines.append(f"^side{side}:")
            self.run(block)
            self.give(_named(branch.results[side]))

    def loop(self, loop: Loop, block: Block) -> None:
        def go_round(turn: str, condition: int | None, state: Iterable[int]) -> None:
            passed = [(turn, "i64"), (self._condition(condition), "i32"), *((v, VIEW) for v in _named(state))]
            self.lines.append(f"vm.br ^head({_typed(passed)})")

        limit, current = self._limit(loop), [each.current for each in loop.carried]
        stacks = [self._op(f"vm.list.alloc {self._i32(8)} : (i32) -> {LIST}") for _ in loop.stacked]
        go_round(self._i64(0), loop.starts, (each.first for each in loop.carried))
        self.lines.append(
            f"^head({', '.join(filter(None, ['%turn: i64, %going: i32', _declared(current)]))}):"
        )
        is_below = self._op(f"vm.cmp.lt.i64.s %turn, {limit} : i64")
        self.lines += [
            f"vm.cond_br {self._op(f'vm.and.i32 {is_below}, %going : i32')}, ^body, ^done",
            "^body:",
        ]
        self._begin_turn(loop, limit)
        self.run(block)
        for rows, stack in zip(loop.stacked, stacks, strict=True):
            self.lines.append(f"vm.call @farm.append({stack}, %v{rows.row}) : ({LIST}, {VIEW}) -> ()")
        following = self._op(f"vm.add.i64 %turn, {self._i64(1)} : i64")
        go_round(following, loop.goes_on, (each.following for each in loop.carried))
        self.lines.append("^done:")
        has_run = self._op("vm.cmp.nz.i64 %turn : i64")
        self.lines += [f"vm.cond_br {has_run}, ^ran, ^never", "^ran:"]
        self.give([*_named(current), *map(self._stacked, loop.stacked, stacks)])
        self.lines.append("^never:")
        self.give([*_named(current), *map(self._empty, loop.stacked)])

    def _limit(self, loop: Loop) -> str:
        if loop.count is not None:
            return self._call("farm.read_count", [(f"%v{loop.count}", VIEW)], "i64")
        if not loop.scanned:
            return self._i64(_ENDLESS if loop.most is None else loop.most)
        first, *others = (self._dim(f"%v{each.whole}", 0) for each in loop.scanned)
        for test in (f"vm.cmp.nz.i64 {first}", *(f"vm.cmp.eq.i64 {first}, {other}" for other in others)):
            self._require(f"{test} : i64", f"node {loop.node} scans inputs that lack one length above 0")
        return first

    def _begin_turn(self, loop: Loop, limit: str) -> None:
        for table in loop.tables:
            size = (
                self._i64(table.size or 0)
                if table.value is None
                else self._dim(f"%v{table.value}", table.axis)
            )
            self._require(
                f"vm.cmp.lt.i64.s %turn, {size} : i64",
                f"node {loop.node} gives node {table.node} an index that is out of range for its table",
            )
        if loop.counter is not None:
            buffer = self._call("farm.write_count", [("%turn", "i64")], BUFFER)
            self._view(buffer, self._i64(8), "int64", [self._i64(1)] * loop.counter_rank, loop.counter)
        for rows in loop.scanned:
            whole, number = f"%v{rows.whole}", "%turn"
            if rows.is_reversed:
                left = self._op(f"vm.sub.i64 {limit}, %turn : i64")
                number = self._op(f"vm.sub.i64 {left}, {self._i64(1)} : i64")
            length, dims = self._measure(whole, 1, rows)
            buffer = self._call("farm.row", [(whole, VIEW), (number, "i64"), (length, "i64")], BUFFER)
            self._view(buffer, length, rows.dtype, dims, rows.row)

    def _stacked(self, rows: Rows, stack: str) -> str:
        first = self._op(f"vm.list.get.ref {stack}, {self._i32(0)} : ({LIST}, i32) -> {VIEW}")
        length, dims = self._measure(first, 0, rows)
        operands = [(stack, LIST), (length, "i64"), (self._i32(int(rows.is_reversed)), "i32")]
        total = self._op(f"vm.mul.i64 %turn, {length} : i64")
        return self._view(self._call("farm.stack", operands, BUFFER), total, rows.dtype, ["%turn", *dims])

    def _empty(self, rows: Rows) -> str:
        buffer = self._call("farm.space", [(self._i64(0), "i64")], BUFFER)
        return self._view(buffer, self._i64(0), rows.dtype, [*map(self._i64, (0, *rows.row_shape))])

    def _measure(self, view: str, first_axis: int, rows: Rows) -> tuple[str, list[str]]:
        """A row's bytes and dims."""
        count = self._call("farm.elements", [(view, VIEW), (self._i32(first_axis), "i32")], "i64")
        length = self._op(f"vm.mul.i64 {count}, {self._i64(_element(rows.dtype)[1])} : i64")
        return length, [self._dim(view, first_axis + axis) for axis in range(len(rows.row_shape))]

    def _view(
        self, buffer: str, length: str, dtype: str, dims: Sequence[str], value: int | None = None
    ) -> str:
        kind, size = _element(dtype)
        element = self._i32(kind << 24 | 8 * size)
        operands = (
            f"{buffer}, {self._i64(0)}, {length}, {element}, {self._i32(_ROW_MAJOR)}, [{', '.join(dims)}]"
        )
        types = f"({BUFFER}, i64, i64, i32, i32, i64 ...) -> {VIEW}"
        return self._op(f"vm.call.variadic @hal.buffer_view.create({operands}) : {types}", value)

    def _condition(self, value: int | None) -> str:
        return self._i32(1) if value is None else self._call("farm.read_bool", [(f"%v{value}", VIEW)], "i32")

    def _require(self, test: str, message: str) -> None:
        """Names in the message are the model's, so only plain characters are kept."""
        holds, number, plain = self._op(test), next(self._numbers), re.sub(r"[^A-Za-z0-9 ./_-]", "_", message)
        self.lines += [
            f"vm.cond_br {holds}, ^holds{number}, ^fails{number}",
            f"^fails{number}:",
            f'vm.fail {self._i32(INVALID_ARGUMENT)}, "{plain}"',
            f"^holds{number}:",
        ]

    def _dim(self, view: str, axis: int) -> str:
        return self._call("hal.buffer_view.dim", [(view, VIEW), (self._i32(axis), "i32")], "i64")

    def _call(self, function: str, operands: Sequence[tuple[str, str]], result: str) -> str:
        names, types = map(", ".join, zip(*operands, strict=True))
        return self._op(f"vm.call @{function}({names}) : ({types}) -> {result}")

    def _op(self, text: str, value: int | None = None) -> str:
        name = f"%t{next(self._numbers)}" if value is None else f"%v{value}"
        self.lines.append(f"{name} = {text}")
        return name

    def _i32(self, number: int) -> str:
        return self._constant("i32", number)

    def _i64(self, number: int) -> str:
        return self._constant("i64", number)

    def _constant(self, kind: str, number: int) -> str:
        name = f"%{kind}_{number}"
        self.constants[name] = f"{name} = vm.const.{kind} {number}"
        return name


def _named(values: Iterable[int]) -> list[str]:
    return [f"%v{value}" for value in values]


def _declared(values: Iterable[int]) -> str:
    return ", ".join(f"{name}: {VIEW}" for name in _named(values))


def _typed(operands: Sequence[tuple[str, str]]) -> str:
    return " : ".join(map(", ".join, zip(*operands, strict=True)))


def _element(dtype: str) -> tuple[int, int]:
    """IREE's number for its kind, and its bytes."""
    from farm_runtime.bundle.protos import as_dtype  # It loads NumPy, which a cached build does without.

    return _NUMBER_KINDS[as_dtype(dtype).kind], as_dtype(dtype).itemsize
