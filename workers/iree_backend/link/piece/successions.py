"""Lets a decoder's present cache take the memory of its past one, in a context whose caller has given that up.

The kernel that appends to a cache gives the result an allocation of its own, and marks it by its location.
"""

import re

from iree.compiler import ir as mlir

from farm_runtime.bundle.calls import successions_of
from workers.iree_backend.link.conventions import SUCCESSOR, succession_mark
from workers.iree_backend.link.piece import operations as ops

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
    return [_telling(successions_of(prefix), pairs)] if pairs else []


def _telling(name: str, numbers: list[str]) -> str:
    constants = "".join(f"\n  %n{place} = vm.const.i32 {number}" for place, number in enumerate(numbers))
    types = ", ".join(["i32"] * len(numbers))
    return f"""
vm.func private @{name}() -> ({types}) {{{constants}
  vm.return {", ".join(f"%n{place}" for place in range(len(numbers)))} : {types}
}}
vm.export @{name}"""
