"""The functions of IREE's runtime that the linker's own code calls. Each piece brings those that it calls."""

from workers.iree_backend.link.conventions import (
    ALLOCATOR,
    BUFFER,
    BYTES,
    COMMANDS,
    DEVICE,
    EXECUTABLE,
    FENCE,
    I32,
    I64,
    VIEW,
)

MANY = " ..."
"""After a type: any number of operands."""


class Signature:
    """The types of a function's results, and then those of its operands, by name."""

    def __init__(self, *gives: str, attributes: str = "", **takes: str) -> None:
        self.gives, self.attributes, self.takes = gives, attributes, takes

    def __str__(self) -> str:
        takes = ", ".join(f"%{name} : {kind}" for name, kind in self.takes.items())
        return f"({takes}) -> ({', '.join(self.gives)}) attributes {{{self.attributes}}}"


def _pure(*gives: str, **takes: str) -> Signature:
    return Signature(*gives, attributes="nosideeffects", **takes)


QUEUE = {"device": DEVICE, "affinity": I64, "wait": FENCE, "signal": FENCE}
"""The first operands of each call to a device's queue."""
_COPY = {"source": BUFFER, "start": I64, "target": BUFFER, "place": I64, "length": I64}
_KERNEL = {"executable": EXECUTABLE, "kernel": I64, "x": I32, "y": I32, "z": I32}
_BINDING = f"tuple<i32, i32, {BUFFER}, i64, i64>"

IMPORTS = {
    "hal.allocator.allocate": Signature(BUFFER, of=ALLOCATOR, affinity=I64, types=I32, usage=I32, size=I64),
    "hal.buffer.length": _pure(I64, buffer=BUFFER),
    "hal.buffer.load": Signature(I32, buffer=BUFFER, offset=I64, length=I32),
    "hal.buffer.store": Signature(value=I32, buffer=BUFFER, offset=I64, length=I32),
    "hal.buffer.subspan": _pure(BUFFER, buffer=BUFFER, offset=I64, length=I64),
    "hal.buffer_view.buffer": _pure(BUFFER, view=VIEW),
    "hal.buffer_view.create": _pure(
        VIEW, buffer=BUFFER, offset=I64, length=I64, type=I32, encoding=I32, shape=I64 + MANY
    ),
    "hal.buffer_view.dim": _pure(I64, view=VIEW, axis=I32),
    "hal.buffer_view.element_type": _pure(I32, view=VIEW),
    "hal.buffer_view.rank": _pure(I32, view=VIEW),
    "hal.command_buffer.copy_buffer": Signature(
        commands=COMMANDS, source_slot=I32, target_slot=I32, **_COPY, flags=I64
    ),
    "hal.command_buffer.create": Signature(
        COMMANDS,
        device=DEVICE,
        modes=I32,
        kinds=I32,
        affinity=I64,
        slots=I32,
        attributes="minimum_version = 6 : i32",
    ),
    "hal.command_buffer.dispatch": Signature(
        commands=COMMANDS, **_KERNEL, flags=I64, constants=I32 + MANY, bindings=_BINDING + MANY
    ),
    "hal.command_buffer.finalize": Signature(commands=COMMANDS),
    "hal.device.allocator": _pure(ALLOCATOR, device=DEVICE),
    "hal.device.query.i64": _pure(I32, I64, device=DEVICE, category=BYTES, key=BYTES),
    "hal.device.queue.barrier": Signature(**QUEUE, flags=I64),
    "hal.device.queue.execute": Signature(**QUEUE, commands=COMMANDS, flags=I64),
    "hal.devices.get": _pure(DEVICE, index=I32),
    "hal.executable.create": _pure(
        EXECUTABLE, device=DEVICE, affinity=I64, format=BYTES, data=BYTES, constants=BYTES
    ),
    "hal.executable.lookup.function": _pure(I64, executable=EXECUTABLE, name=BYTES),
    "hal.fence.await": Signature(I32, millis=I32, flags=I64, fences=FENCE + MANY, attributes="vm.yield"),
    "hal.fence.create": Signature(FENCE, device=DEVICE, flags=I64),
    "hal.fence.join": _pure(FENCE, flags=I64, fences=FENCE + MANY),
}
