"""Lets a decoder's present cache take the memory of its past one, in a context whose caller has given that up.

The kernel that appends to a cache gives the result an allocation of its own, and marks it by its location.
"""

import re

from iree.compiler import ir as mlir

from farm_runtime.bundle.calls import successions_of
from workers.iree_backend.link.conventions import I32, SUCCESSOR, succession_mark
from workers.iree_backend.link.piece import operations as ops
from workers.iree_backend.link.writer import VmWriter

_MARK = re.compile(succession_mark(r"(\d+)", r"(\d+)"))


def allow_successions(main: mlir.Operation, prefix: str) -> list[str]:
    """Returns the function that tells a session of them, if there are any."""
    inputs, pairs = list(main.regions[0].blocks[0].arguments), list[str]()
    for name, call in list(ops.calls_in(main)):
        if name == "hal.allocator.allocate" and (found := _MARK.search(str(call.location))):
            with mlir.InsertionPoint(call):
                taken = ops.new_call(
                    SUCCESSOR, [inputs[int(found[1])], call.operands[-1]], [call.result.type]
                )
            call.result.replace_all_uses_with(taken.result)
            call.erase()
            pairs += found.groups()
    w = VmWriter()
    w.give(*(w.typed(int(number), I32) for number in pairs))
    return [w.function(successions_of(prefix), is_exported=True)] if pairs else []
