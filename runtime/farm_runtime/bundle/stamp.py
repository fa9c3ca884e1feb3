"""The sizes that an exported module takes. They are written into it last, because several variants share it."""

import struct

from farm_runtime.bundle.program import Program

ANY_SIZE = -1
FRESH_SEED = -(2**63)
"""Given this seed, a module takes one that it has not taken before."""
_MARK = b"\xffsizes of inputs"
MARK_WORDS = len(_MARK) // 8


def blank_stamp(dims: int) -> bytes:
    """One word for each dim of each of `main`'s inputs."""
    return _stamp([ANY_SIZE] * dims)


def is_stampable(module: bytes) -> bool:
    """Modules of formats 1 and 2 are not, and test nothing by themselves."""
    return _MARK in module


def stamped(module: bytes, program: Program) -> bytes:
    dims = [dim for port in program.main_inputs() for dim in port.shape or ()]
    sizes = [dim if isinstance(dim, int) else ANY_SIZE for dim in dims]
    return module.replace(blank_stamp(len(dims)), _stamp(sizes))


def _stamp(sizes: list[int]) -> bytes:
    return _MARK + struct.pack(f"<{len(sizes)}q", *sizes)
