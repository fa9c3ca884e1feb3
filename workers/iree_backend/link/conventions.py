"""What the pieces and the program agree on: spellings in IREE's VM dialect, and the arena's slots."""

from typing import NamedTuple

from farm_runtime.bundle.calls import SESSION_MARK, SESSION_MODULE
from workers.messages.results import Piece

I32, I64, BYTES = "i32", "i64", "!vm.buffer"
VIEW = "!vm.ref<!hal.buffer_view>"
BUFFER = "!vm.ref<!hal.buffer>"
FENCE = "!vm.ref<!hal.fence>"
DEVICE = "!vm.ref<!hal.device>"
ALLOCATOR = "!vm.ref<!hal.allocator>"
COMMANDS = "!vm.ref<!hal.command_buffer>"
EXECUTABLE = "!vm.ref<!hal.executable>"
LIST = "!vm.list<?>"
ANYWHERE = -1
"""The affinity of all of a device's queues."""
SESSION_PRESENT = f"{SESSION_MODULE}.{SESSION_MARK}"
"""An optional import, which only a session supplies."""
FUNCTION_ATTRIBUTES = "attributes {vm.unwind, vm.yield, inlining_policy = #util.inline.never}"

INVALID_ARGUMENT, OUT_OF_RANGE = 3, 11
"""IREE's statuses, which a session reports as faults of the inputs."""
REPORT_LENGTH = 4
"""A piece's report holds the number of a test that failed, or 0; then the element, and the ends of its range."""

AWAIT, SUCCESSOR = "farm.await", "farm.successor"
FRESH = -1
"""In place of a slot of the arena: new memory, for a result that leaves the module."""
WITNESS_MARK = "witness"
"""The location of the allocation of a result that only the check reads."""


class Global(NamedTuple):
    name: str
    type: str

    @property
    def declaration(self) -> str:
        return f"vm.global.{suffix(self.type)} private mutable @{self.name} : {self.type}"


TURN = Global("farm.turn", FENCE)
"""Signalled once all clusters before the current one have finished."""


def suffix(kind: str) -> str:
    """That of the operations which move values of this type."""
    return "ref" if kind.startswith("!") else kind


def states_of(prefix: str) -> Global:
    """For each use of a piece, a list of its globals."""
    return Global(f"{prefix}.states", LIST)


def body_guard(body: int) -> str:
    """The function that tests the sizes which matter only to a call that enters this body."""
    return f"farm.guard_body{body}"


def succession_mark(past: int | str, present: int | str) -> str:
    """The location of the allocation of a shard's output `present`, which may take the memory of its input `past`."""
    return f"succession_{past}_{present}"


def scratch_slot(number: int) -> int:
    """Scratch memory and values between clusters take alternate slots, so neither need know the other's count."""
    return 2 * number


def value_slot(number: int) -> int:
    return 2 * number + 1


def allocation_count(piece: Piece) -> int:
    """Of those that hold its results."""
    return 1 + max((home for home in piece.homes or () if home is not None and home >= 0), default=-1)
