"""Writes the `main` of a module, which tests a call's sizes and pins before any compiled code runs.

A session has made the same tests by then, so that it can name the sizes or turn to onnxruntime. It goes straight on.
"""

import itertools
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from farm_runtime.bundle.program import Program, SizeGuard
from farm_runtime.bundle.stamp import ANY_SIZE, FRESH_SEED, MARK_WORDS, blank_stamp
from passes.shapes import Expr
from workers.iree_backend.link.conventions import BYTES, I64, TURN, VIEW, Global, body_guard
from workers.iree_backend.link.program import tensors
from workers.iree_backend.link.writer import Register, VmWriter, element_of
from workers.iree_backend.mlir.expressions import computed

UNGUARDED = "farm.run"
"""What `main` calls once the inputs have passed."""
_OPERATIONS = {"+": Register.__add__, "*": Register.__mul__, "min": Register.minimum, "max": Register.maximum}
_SEEDS = Global("farm.seeds", I64)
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
        sizes = {name: Global(f"farm.size{number}", I64) for number, (name, _) in enumerate(self.symbols)}
        declarations = [each.declaration for each in (_SEEDS, *sizes.values())]
        bodies = [_GateWriter(self, sizes).of_body(body) for body in sorted(self.bodies)]
        return "\n".join([*declarations, _GateWriter(self, sizes).main(), *bodies])


class _GateWriter(VmWriter):
    def __init__(self, gate: CallGate, sizes: Mapping[str, Global]) -> None:
        super().__init__()
        self._gate, self._globals = gate, sizes

    def main(self) -> str:
        gate, results = self._gate, [VIEW] * self._gate.outputs
        self.arguments = self.views(each.value for each in gate.inputs)
        with self.when(self.has_session()):
            self.give(*self.invoke(UNGUARDED, self.arguments, results))
        # A call that was refused half way may have left work behind, which uses the same memory as this one's.
        self.wait_for(self.load(TURN))
        self._shapes()
        for name, (value, axis) in gate.symbols:
            self.store(self._globals[name], self.dim(self.view_of(value), axis))
        self._sizes(None)
        self.give(*self.invoke(UNGUARDED, list(map(self._contents, gate.inputs)), results))
        return self.function("main", is_exported=True)

    def of_body(self, body: int) -> str:
        with self.when(self.has_session().equals(0)):
            self._sizes(body)
        return self.function(body_guard(body))

    def _shapes(self) -> None:
        blank = blank_stamp(sum(len(each.dim_names or ()) for each in self._gate.inputs))
        escaped = "".join(f"\\{byte:02X}" for byte in blank)
        stamp, words = self.data("farm.stamp", f'<alignment = 8> "{escaped}"'), itertools.count(MARK_WORDS)
        named: dict[str, tuple[Register, str]] = {}
        for each in (each for each in self._gate.inputs if each.dim_names is not None):
            view, names, head = self.view_of(each.value), each.dim_names or (), f'input "{each.name}"'
            # A piece tests the kind of each input whose elements it reads. For any other, the width is enough.
            bits = self.call("hal.buffer_view.element_type", view) & _BIT_COUNT
            self.require(
                bits.equals(8 * element_of(each.dtype)[1]), f"{head} must be of the type {each.dtype}"
            )
            rank = self.call("hal.buffer_view.rank", view)
            self.require(rank.equals(len(names)), f"{head} must have {len(names)} dims")
            for axis, name in enumerate(names):
                size, word = self.dim(view, axis), self.typed(next(words), I64)
                built = self.result(f"vm.buffer.load.i64 {stamp}[{word}] : {BYTES} -> i64", I64)
                fits = built.equals(size) | built.equals(ANY_SIZE)
                self.require(fits, f"dim {axis} of {head} is not the size that the module was built for")
                if name and (first := named.setdefault(name, (size, each.name)))[0] is not size:
                    self.require(first[0].equals(size), f'{name} differs in "{first[1]}" and "{each.name}"')

    def _contents(self, given: _Input) -> Register:
        """Tests a pin. Returns the tensor that the model gets."""
        view = self.view_of(given.value)
        if given.pin is not None:
            buffer = self.call(tensors.scalar, view, len(given.pin))
            for place, byte in enumerate(given.pin):
                fits = self.call("hal.buffer.load", buffer, place, 1).equals(byte)
                self.require(fits, f'input "{given.name}" is not the value that the module pins it to')
        if not given.is_seed:
            return view
        seed, drawn = tensors.read_count(self, view), self.load(_SEEDS)
        self.store(_SEEDS, drawn + 1)
        chosen = seed.equals(FRESH_SEED).choose(drawn, seed)
        return self.view(self.call(tensors.write_count, chosen), 8, "int64", [])

    def _sizes(self, body: int | None) -> None:
        sizes = {name: self.load(variable) for name, variable in self._globals.items()}
        for guard in (guard for guard in self._gate.sizes if guard.body == body):
            head = f'node "{guard.node}" cannot take these sizes'
            left, right = (self._size(side, sizes, head) for side in (guard.left, guard.right))
            rule = guard.rule or f"expected {guard.left} to equal {guard.right}"
            aside = ", since compiled code does not broadcast a dynamic dim" if guard.may_broadcast else ""
            self.require(left.equals(right), f"{head}: {rule}{'' if guard.rule else aside}")

    def _size(self, text: str, sizes: Mapping[str, Register], head: str) -> Register:
        def combined(op: str, *operands: Register | int) -> Register:
            left, right = (self.typed(each, I64) for each in operands)
            if op != "//":
                return _OPERATIONS[op](left, right)
            self.require(right.is_set(), f"{head}: it would divide by 0")
            # The remainder takes the divisor's sign, so that the quotient is exact.
            return (left - (left % right + right) % right) / right

        return self.typed(computed(Expr.parse(text), sizes.__getitem__, combined), I64)


def _bytes(pinned: float, dtype: str) -> bytes:
    kind = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}.get(dtype)
    if kind:
        return struct.pack(f"<{kind}", pinned)
    return int(pinned).to_bytes(int(dtype.partition("int")[2]) // 8, "little", signed=dtype.startswith("int"))
