"""The routines that every linked module holds once, and that its pieces call."""

from farm_runtime.bundle.calls import IN_PLACE, PACKED_ALIGNMENT
from workers.iree_backend.link.conventions import (
    ANYWHERE,
    AWAIT,
    BUFFER,
    FENCE,
    FRESH,
    FUNCTION_ATTRIBUTES,
    I32,
    I64,
    LIST,
    TURN,
    VIEW,
    Global,
)
from workers.iree_backend.link.imports import QUEUE
from workers.iree_backend.link.writer import Register, VmWriter, routine
from workers.iree_backend.mlir.dispatch import DEVICE_LOCAL, TRANSFER_AND_STORAGE

ARENA = Global("farm.arena", LIST)
"""Buffers by slot. One call at a time uses an arena, and the variants of a session share it."""
CELLS = Global("farm.cells", LIST)
"""For each packed weight, a list that is empty or holds its buffer."""
ROOM, _ROOM_TAKEN = Global("farm.room", BUFFER), Global("farm.room_taken", I64)
"""Where new packed weights go, and how much of it they have taken."""
_IS_IN_PLACE = Global("farm.is_in_place", I32)

_AWAITING = f"""
vm.func private @{AWAIT}(%fence: {FENCE}) {FUNCTION_ATTRIBUTES} {{
  %forever = vm.const.i32 -1
  %flags = vm.const.i64 0
  vm.call.variadic.yieldable @hal.fence.await(%forever, %flags, %fence)
    <segment_sizes = dense<[-1, -1, 1]> : vector<3xi16>, segment_types = [i32, i64, {FENCE}]>
    : (i32, i64, {FENCE}) -> ^awaited (i32)
^awaited(%status: i32):
  vm.cond_br %status, ^failed, ^signalled
^failed:
  vm.fail %status, "a cluster failed on the device"
^signalled:
  vm.return
}}"""


def allocated(w: VmWriter, types: int, usage: int, size: Register) -> Register:
    allocator = w.call("hal.device.allocator", w.device())
    return w.call("hal.allocator.allocate", allocator, ANYWHERE, types, usage, size)


@routine(I64, gives=[BUFFER])
def allocate(w: VmWriter, size: Register) -> None:
    w.give(allocated(w, DEVICE_LOCAL, TRANSFER_AND_STORAGE, size))


@routine(FENCE, gives=[FENCE])
def in_turn(w: VmWriter, wait: Register) -> None:
    w.give(w.call("hal.fence.join", 0, [wait, w.load(TURN)]))


@routine(*QUEUE.values())
def pass_on(w: VmWriter, *queue: Register) -> None:
    w.run("hal.device.queue.barrier", *queue, 0)


@routine(I32, FENCE, I64, gives=[BUFFER, FENCE])
def take(w: VmWriter, slot: Register, wait: Register, size: Register) -> None:
    """A buffer of at least that size, and the fence after which it may be written."""
    ready, arena = w.call(in_turn, wait), w.load(ARENA)

    def replace(length: Register) -> None:
        arena[slot] = new = w.call(allocate, length)
        w.give(new, ready)

    with w.when(slot.equals(FRESH)):
        w.give(w.call(allocate, size), ready)
    with w.when(arena.size() < slot + 1):
        arena.resize(slot + 1)
    with w.when((held := arena.get(slot, BUFFER)).is_set()):
        with w.when(w.call("hal.buffer.length", held).is_within(size)):
            # With room to spare, or a sequence that grows by one token would outgrow it on every call.
            replace(size + (size >> 2))
        w.give(held, ready)
    replace(size)


@routine(VIEW, I64, gives=[BUFFER])
def successor(w: VmWriter, past: Register, size: Register) -> None:
    """The memory for a present cache."""
    with w.when(w.load(_IS_IN_PLACE)):
        buffer = w.call("hal.buffer_view.buffer", past)
        fits = w.call("hal.buffer.length", buffer).equals(size)
        w.require(fits, "the memory that is bound as the cache has no room for more tokens")
        w.give(buffer)
    w.give(w.call(allocate, size))


@routine(I32, *QUEUE.values(), I64, gives=[BUFFER, I32])
def packed(w: VmWriter, number: Register, *others: Register) -> None:
    """The cell's buffer, and 1 if it is new and so must be filled."""
    *queue, size = others
    w.run(pass_on, *queue)
    cell = w.load(CELLS).get(number, LIST)
    with w.when(cell.size()):
        w.give(cell.get(0, BUFFER), w.typed(0, I32))
    start = w.load(_ROOM_TAKEN)
    new = w.call("hal.buffer.subspan", w.load(ROOM), start, size)
    w.store(_ROOM_TAKEN, (start + size + (PACKED_ALIGNMENT - 1)) & -PACKED_ALIGNMENT)
    cell.resize(1)
    cell[0] = new
    w.give(new, w.typed(1, I32))


def support() -> list[str]:
    w = VmWriter()
    w.store(_IS_IN_PLACE, 1)
    return [
        *(each.declaration for each in (ARENA, TURN, CELLS, ROOM, _ROOM_TAKEN, _IS_IN_PLACE)),
        *(each.text() for each in (allocate, in_turn, pass_on, take, successor, packed)),
        _AWAITING,
        w.function(IN_PLACE, is_exported=True),
    ]
