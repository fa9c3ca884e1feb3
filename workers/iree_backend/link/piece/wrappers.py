"""The functions that relocation adds around IREE's own, all under the piece's prefix."""

from collections.abc import Sequence

from iree.compiler import ir as mlir

from workers.iree_backend.link.conventions import (
    BUFFER,
    BYTES,
    EXECUTABLE,
    I32,
    I64,
    LIST,
    TURN,
    VIEW,
    Global,
    allocation_count,
    states_of,
)
from workers.iree_backend.link.imports import QUEUE
from workers.iree_backend.link.writer import VmWriter
from workers.messages.results import Piece


def _use(prefix: str) -> Global:
    """The number of the use that is being loaded."""
    return Global(f"{prefix}.use", I32)


def packed_finder(prefix: str, count: int) -> str:
    """`PREFIX.packed`. The linker supplies `PREFIX.cells`: for each use, the numbers of its `count` cells."""
    w = VmWriter()
    number, *others = w.takes(I32, *QUEUE.values(), I64)
    place = (w.load(_use(prefix)) * count + number).widened()
    cell = w.result(f"vm.buffer.load.i32 {w.data(f'{prefix}.cells')}[{place}] : {BYTES} -> i32", I32)
    w.give(*w.invoke("farm.packed", [cell, *others], [BUFFER, I32]))
    return w.function(f"{prefix}.packed")


def key_reader(prefix: str, stride: int) -> str:
    w = VmWriter()
    start, length = w.takes(I64, I64)
    keys, offset = w.data(f"{prefix}.keys"), w.load(_use(prefix)).widened() * stride + start
    w.give(
        w.result(f"vm.buffer.clone {keys}, {offset}, {length}, {w.typed(8, I32)} : {BYTES} -> {BYTES}", BYTES)
    )
    return w.function(f"{prefix}.read_keys")


def executable_loader(name: str, types: list[str]) -> str:
    w, loaded = VmWriter(), Global(f"{name}.loaded", EXECUTABLE)
    with w.when(w.load(loaded).is_set().equals(0)):
        w.store(loaded, w.call("hal.executable.create", *w.takes(*types)))
    w.give(w.load(loaded))
    return f"{loaded.declaration}\n{w.function(name)}"


def init_function(prefix: str, variables: Sequence[Global], *, has_init: bool) -> str:
    w = VmWriter()
    (uses,) = w.takes(I32)
    states = w.new_list(uses)
    with w.counting(uses) as use:
        w.store(_use(prefix), use)
        if has_init:
            w.invoke(f"{prefix}___init", [])
        states[use] = state = w.new_list(len(variables))
        for place, variable in enumerate(variables):
            state[place] = w.load(variable)
    w.give(states)
    return "\n".join([_use(prefix).declaration, states_of(prefix).declaration, w.function(f"{prefix}.init")])


def call_function(
    piece: Piece, variables: Sequence[Global], main: mlir.FunctionType, *, waits_first: bool, waits_last: bool
) -> str:
    w, prefix = VmWriter(), piece.prefix
    slots = [Global(f"{prefix}.slot{number}", I32) for number in range(allocation_count(piece))]
    use, *given = w.takes(I32, *[I32] * len(slots), *map(str, main.inputs))
    *_, wait, signal = given
    if waits_first:
        w.wait_for(wait)
    w.store(TURN, wait)
    for slot, number in zip(slots, given, strict=False):
        w.store(slot, number)
    state = w.load(states_of(prefix)).get(use, LIST)
    for place, variable in enumerate(variables):
        w.store(variable, state.get(place, variable.type))
    results = w.invoke(f"{prefix}_main$async", given[len(slots) :], [VIEW] * len(main.results))
    if waits_last:
        w.wait_for(signal)
    w.give(*results)
    return "\n".join([*(slot.declaration for slot in slots), w.function(f"{prefix}.call")])
