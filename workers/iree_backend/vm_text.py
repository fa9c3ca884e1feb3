"""Spellings in IREE's VM dialect that the relocator and the linker share."""

VIEW = "!vm.ref<!hal.buffer_view>"
BUFFER = "!vm.ref<!hal.buffer>"
FENCE = "!vm.ref<!hal.fence>"
DEVICE = "!vm.ref<!hal.device>"
LIST = "!vm.list<?>"
FUNCTION_ATTRIBUTES = "attributes {vm.unwind, vm.yield, inlining_policy = #util.inline.never}"

FRESH = -1
"""In place of a slot of the arena: new memory, for a result that leaves the module."""


def awaiting(fence: str) -> str:
    return f"vm.call @farm.await({fence}) : ({FENCE}) -> ()"


def scratch_slot(number: int) -> int:
    """Scratch memory and values between clusters take alternate slots, so neither need know the other's count."""
    return 2 * number


def value_slot(number: int) -> int:
    return 2 * number + 1
