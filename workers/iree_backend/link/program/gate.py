"""Writes the `main` of a module, which tests a call's sizes and pins before any compiled code runs.

A session has made the same tests by then, so that it can name the sizes or turn to onnxruntime. It goes straight on.
"""

import struct
from dataclasses import dataclass
from typing import Self

from farm_runtime.bundle.program import Program, SizeGuard
from farm_runtime.bundle.stamp import ANY_SIZE, FRESH_SEED, MARK_WORDS, blank_stamp
from passes.shapes import Expr
from workers.iree_backend.link.conventions import BUFFER, FENCE, SESSION_PRESENT, VIEW, awaiting, body_guard
from workers.iree_backend.link.program.writer import VmWriter, element_of, views
from workers.iree_backend.mlir.expressions import computed

UNGUARDED = "farm.run"
"""What `main` calls once the inputs have passed."""
_INSTRUCTIONS = {"+": "add.i64", "*": "mul.i64", "min": "min.i64.s", "max": "max.i64.s"}
_BIT_COUNT = 0xFF
"""The part of IREE's element type that holds it."""


@dataclass(frozen=True)
class _Input:
    value: int
    name: str
    dtype: str
    dim_names: tuple[str | None, ...] | None
    pin: bytes | None
    is_seed: bool


@dataclass(frozen=True)
class CallGate:
    """It holds no fixed size, since the variants of several sizes share one module. Those are in its stamp."""

    inputs: tuple[_Input, ...]
    outputs: int
    symbols: tuple[tuple[str, tuple[int, int]], ...]
    sizes: tuple[SizeGuard, ...]
    never_empty: tuple[int, ...]
    """The steps whose code was not seen to handle an empty tensor."""

    @classmethod
    def of(cls, program: Program) -> Self:
        inputs = tuple(
            _Input(
                value=port.value,
                name=port.name,
                dtype=program.values[port.value].dtype,
                dim_names=None
                if port.shape is None
                else tuple(
                    dim if isinstance(dim, str) and not port.is_conditional else None for dim in port.shape
                ),
                pin=None if port.pinned is None else _bytes(port.pinned, program.values[port.value].dtype),
                is_seed=port.is_seed,
            )
            for port in program.main_inputs()
        )
        guards = program.guards
        never_empty = tuple(number for number, step in enumerate(program.steps) if not step.handles_empty)
        return cls(inputs, len(program.outputs), tuple(guards.symbols.items()), guards.sizes, never_empty)

    @property
    def bodies(self) -> set[int]:
        """Those that have a guard of their own."""
        return {guard.body for guard in self.sizes if guard.body is not None}

    def text(self) -> str:
        stamp = blank_stamp(sum(len(each.dim_names or ()) for each in self.inputs))
        escaped = "".join(f"\\{byte:02X}" for byte in stamp)
        return "\n".join(
            [
                f'vm.rodata private @farm.stamp <alignment = 8> "{escaped}"',
                "vm.global.i64 private mutable @farm.seeds : i64",
                *(f"vm.global.i64 private mutable @farm.size{n} : i64" for n in range(len(self.symbols))),
                _GateWriter(self).main(),
                "vm.export @main",
                *(_GateWriter(self).of_body(body) for body in sorted(self.bodies)),
            ]
        )


class _GateWriter(VmWriter):
    def __init__(self, gate: CallGate) -> None:
        super().__init__()
        self._gate = gate
        self._globals = {name: f"@farm.size{number}" for number, (name, _) in enumerate(gate.symbols)}

    def main(self) -> str:
        gate, arguments = self._gate, views([each.value for each in self._gate.inputs])
        self._begin()
        self._go_on(arguments)
        self.verbatim("^alone:")
        # A call that was refused half way may have left work behind, which uses the same memory as this one's.
        self.verbatim(awaiting(self.add(f"vm.global.load.ref @farm.turn : {FENCE}")))
        self._shapes()
        for name, (value, axis) in gate.symbols:
            self.verbatim(f"vm.global.store.i64 {self.dim(f'%v{value}', axis)}, {self._globals[name]} : i64")
        self._sizes(None)
        self._go_on([(self._contents(each), VIEW) for each in gate.inputs])
        return self.function("main", arguments, [VIEW] * gate.outputs)

    def of_body(self, body: int) -> str:
        self._begin()
        self.verbatim("vm.return", "^alone:")
        self._sizes(body)
        self.give([])
        return self.function(body_guard(body), [], [])

    def _begin(self) -> None:
        has_session = self.add(f"vm.import.resolved @{SESSION_PRESENT} : i32")
        self.verbatim(f"vm.cond_br {has_session}, ^session, ^alone", "^session:")

    def _go_on(self, arguments: list[tuple[str, str]]) -> None:
        results = [(self.name(), VIEW) for _ in range(self._gate.outputs)]
        self.run(UNGUARDED, arguments, results)
        self.give(results)

    def _shapes(self) -> None:
        stamp, word = self.add("vm.const.ref.rodata @farm.stamp : !vm.buffer"), MARK_WORDS
        named: dict[str, tuple[str, str]] = {}
        for each in (each for each in self._gate.inputs if each.dim_names is not None):
            view, names = f"%v{each.value}", each.dim_names or ()
            self._element_type(each)
            rank = self.call("hal.buffer_view.rank", [(view, VIEW)], "i32")
            fits = self.add(f"vm.cmp.eq.i32 {rank}, {self.i32(len(names))} : i32")
            self.require(fits, f'input "{each.name}" must have {len(names)} dims')
            for axis, name in enumerate(names):
                size = self.dim(view, axis)
                built = self.add(f"vm.buffer.load.i64 {stamp}[{self.i64(word + axis)}] : !vm.buffer -> i64")
                fits = self._either(self._equal(built, size), self._equal(built, self.i64(ANY_SIZE)))
                self.require(
                    fits, f'dim {axis} of input "{each.name}" is not the size that the module was built for'
                )
                if name and (first := named.setdefault(name, (size, each.name)))[0] != size:
                    self.require(
                        self._equal(first[0], size), f'{name} differs in "{first[1]}" and "{each.name}"'
                    )
            word += len(names)

    def _element_type(self, given: _Input) -> None:
        """A piece tests the kind of each input whose elements it reads. For any other, the width is enough."""
        stated = self.call("hal.buffer_view.element_type", [(f"%v{given.value}", VIEW)], "i32")
        bits = self.add(f"vm.and.i32 {stated}, {self.i32(_BIT_COUNT)} : i32")
        fits = self.add(f"vm.cmp.eq.i32 {bits}, {self.i32(8 * element_of(given.dtype)[1])} : i32")
        self.require(fits, f'input "{given.name}" must be of the type {given.dtype}')

    def _contents(self, given: _Input) -> str:
        """Tests a pin. Returns the tensor that the model gets."""
        view = f"%v{given.value}"
        if given.pin is not None:
            buffer = self.call("farm.scalar", [(view, VIEW), (self.i64(len(given.pin)), "i64")], BUFFER)
            for place, byte in enumerate(given.pin):
                operands = [(buffer, BUFFER), (self.i64(place), "i64"), (self.i32(1), "i32")]
                fits = self.add(
                    f"vm.cmp.eq.i32 {self.call('hal.buffer.load', operands, 'i32')}, {self.i32(byte)} : i32"
                )
                self.require(fits, f'input "{given.name}" is not the value that the module pins it to')
        if not given.is_seed:
            return view
        seed, drawn = (
            self.call("farm.read_count", [(view, VIEW)], "i64"),
            self.add("vm.global.load.i64 @farm.seeds : i64"),
        )
        self.verbatim(f"vm.global.store.i64 {self._binary('add.i64', drawn, self.i64(1))}, @farm.seeds : i64")
        chosen = self.add(f"vm.select.i64 {self._equal(seed, self.i64(FRESH_SEED))}, {drawn}, {seed} : i64")
        return self.view(self.call("farm.write_count", [(chosen, "i64")], BUFFER), self.i64(8), "int64", [])

    def _sizes(self, body: int | None) -> None:
        for guard in (guard for guard in self._gate.sizes if guard.body == body):
            head = f'node "{guard.node}" cannot take these sizes'
            left, right = (self._size(side, head) for side in (guard.left, guard.right))
            rule = guard.rule or f"expected {guard.left} to equal {guard.right}"
            aside = ", since compiled code does not broadcast a dynamic dim" if guard.may_broadcast else ""
            self.require(self._equal(left, right), f"{head}: {rule}{'' if guard.rule else aside}")

    def _size(self, text: str, head: str) -> str:
        def combined(op: str, *operands: str | int) -> str:
            left, right = (self.i64(each) if isinstance(each, int) else each for each in operands)
            if op != "//":
                return self._binary(_INSTRUCTIONS[op], left, right)
            self.require(self.add(f"vm.cmp.nz.i64 {right} : i64"), f"{head}: it would divide by 0")
            # The remainder takes the divisor's sign, so that the quotient is exact.
            rest = self._binary("add.i64", self._binary("rem.i64.s", left, right), right)
            exact = self._binary("sub.i64", left, self._binary("rem.i64.s", rest, right))
            return self._binary("div.i64.s", exact, right)

        def symbol(name: str) -> str:
            return self.pure(f"vm.global.load.i64 {self._globals[name]} : i64")

        size = computed(Expr.parse(text), symbol, combined)
        return self.i64(size) if isinstance(size, int) else size

    def _binary(self, op: str, left: str, right: str) -> str:
        """All tests stand in one straight line, so each can use what an earlier one worked out."""
        return self.pure(f"vm.{op} {left}, {right} : i64")

    def _equal(self, left: str, right: str) -> str:
        return self._binary("cmp.eq.i64", left, right)

    def _either(self, one: str, other: str) -> str:
        return self.add(f"vm.or.i32 {one}, {other} : i32")


def _bytes(pinned: float, dtype: str) -> bytes:
    kind = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}.get(dtype)
    if kind:
        return struct.pack(f"<{kind}", pinned)
    return int(pinned).to_bytes(int(dtype.partition("int")[2]) // 8, "little", signed=dtype.startswith("int"))
