"""The routines with which a module's branches, loops and guards read, make, slice and stack tensors.

They run between calls of its other functions, while the device has nothing queued. The host can read and write a CPU's
buffers, and reaches a GPU's through a copy.
"""

from farm_runtime.bundle.calls import PACKED_ALIGNMENT
from workers.iree_backend.link.conventions import ANYWHERE, BUFFER, COMMANDS, I32, I64, LIST, VIEW
from workers.iree_backend.link.program.routines import allocate, allocated
from workers.iree_backend.link.writer import Register, VmWriter, routine

_STAGING_TYPES, _STAGING_USAGE = 86, 150998019
"""Host memory that the device can copy to and from: what IREE's own code takes to read a value."""
_ONE_SHOT, _TRANSFER = 1, 1
_SPARE = 8
"""Bytes past the end of a buffer. A GPU reads whole words."""


@routine(VIEW, I32, gives=[I64])
def elements(w: VmWriter, view: Register, first: Register) -> None:
    """The product of the dims from this axis on."""
    rank = w.call("hal.buffer_view.rank", view).widened()
    go_round, (axis, count) = w.loop([first.widened(), w.typed(1, I64)])
    with w.when(axis < rank):
        go_round(axis + 1, count * w.dim(view, axis.narrowed()))
    w.give(count)


@routine(LIST, VIEW)
def append(w: VmWriter, rows: Register, row: Register) -> None:
    """Adds a row to those of the earlier turns, whose shape it must have."""
    rows.resize((count := rows.size()) + 1)
    rows[count] = row
    first = rows.get(0, VIEW)
    with w.counting(w.call("hal.buffer_view.rank", row)) as axis:
        is_same = w.dim(row, axis).equals(w.dim(first, axis))
        w.require(is_same, "the turns of a loop give one of its scan outputs rows of different shapes")


def record(w: VmWriter, kinds: int = _TRANSFER) -> Register:
    return w.call("hal.command_buffer.create", w.device(), _ONE_SHOT, kinds, ANYWHERE, 0)


@routine(COMMANDS)
def submit(w: VmWriter, commands: Register) -> None:
    done = w.call("hal.fence.create", device := w.device(), 0)
    w.run("hal.command_buffer.finalize", commands)
    w.run("hal.device.queue.execute", device, ANYWHERE, None, done, commands, 0)
    w.wait_for(done)


def _copied(
    w: VmWriter, source: Register, start: Register | int, target: Register, length: Register
) -> Register:
    w.run("hal.command_buffer.copy_buffer", commands := record(w), 0, 0, source, start, target, 0, length, 0)
    w.run(submit, commands)
    return target


def space(w: VmWriter, length: Register) -> Register:
    """A buffer for that many bytes, which may be none."""
    return w.call(allocate, length + _SPARE)


def _staging(w: VmWriter, length: Register) -> Register:
    return allocated(w, _STAGING_TYPES, _STAGING_USAGE, length + _SPARE)


@routine(VIEW, I64, gives=[BUFFER])
def readable(w: VmWriter, view: Register, length: Register) -> None:
    """A buffer in which the host can read the first bytes of the tensor."""
    buffer = w.call("hal.buffer_view.buffer", view)
    w.give(buffer if w.is_cpu else _copied(w, buffer, 0, _staging(w, length), length))


@routine(VIEW, I64, gives=[BUFFER])
def scalar(w: VmWriter, view: Register, length: Register) -> None:
    """The same for a tensor that must have one element."""
    is_one = w.call(elements, view, 0).equals(1)
    w.require(is_one, "a condition, a count, a pin or a seed must have one element")
    w.give(w.call(readable, view, length))


def read_bool(w: VmWriter, view: Register) -> Register:
    return w.call("hal.buffer.load", w.call(scalar, view, 1), 0, 1).is_set()


def read_count(w: VmWriter, view: Register) -> Register:
    return w.call(word, w.call(scalar, view, 8), 0)


@routine(BUFFER, I64, gives=[I64])
def word(w: VmWriter, buffer: Register, start: Register) -> None:
    low, high = (w.call("hal.buffer.load", buffer, at, 4).widened() for at in (start, start + 4))
    w.give(high << 32 | low)


@routine(I64, gives=[BUFFER])
def write_count(w: VmWriter, count: Register) -> None:
    buffer = w.call(allocate, length := w.typed(8, I64))
    mapped = buffer if w.is_cpu else _staging(w, length)
    for start, half in ((0, count), (4, count >> 32)):
        w.run("hal.buffer.store", half.narrowed(), mapped, start, 4)
    w.give(buffer if w.is_cpu else _copied(w, mapped, 0, buffer, length))


@routine(VIEW, I64, I64, gives=[BUFFER])
def row(w: VmWriter, whole: Register, number: Register, length: Register) -> None:
    """Compiled code takes each buffer to be aligned, so a row that is not is copied."""
    buffer, start = w.call("hal.buffer_view.buffer", whole), number * length
    with w.when(length.equals(0)):
        w.give(buffer)
    if w.is_cpu:
        with w.when((start & PACKED_ALIGNMENT - 1).equals(0)):
            w.give(w.call("hal.buffer.subspan", buffer, start, length))
    w.give(_copied(w, buffer, start, space(w, length), length))


@routine(LIST, I64, I32, gives=[BUFFER])
def stack(w: VmWriter, rows: Register, length: Register, is_reversed: Register) -> None:
    """The rows, each of that length, one after another."""
    count = rows.size()
    whole = space(w, total := count.widened() * length)
    with w.when(total.is_set()):
        commands = record(w)
        with w.counting(count) as number:
            turn, place = is_reversed.choose(count - 1 - number, number), number.widened() * length
            source = w.call("hal.buffer_view.buffer", rows.get(turn, VIEW))
            w.run("hal.command_buffer.copy_buffer", commands, 0, 0, source, 0, whole, place, length, 0)
        w.run(submit, commands)
    w.give(whole)


ROUTINES = (elements, append, submit, readable, scalar, word, write_count, row, stack)
