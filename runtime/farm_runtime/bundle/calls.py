"""What a linked module exports. The linker writes it and the session calls it, so it is part of the format."""

from collections.abc import Iterable
from dataclasses import dataclass

SESSION_MODULE, SESSION_MARK = "farm_session", "present"
"""An optional import. Where it is missing, as in the stock runtime, a module loads itself when it is initialised.

Where it is there, the host uses the three functions below. Modules of format 1 have none of this.
"""
PACKED_KEYS = "farm_packed_keys"
"""() -> the keys of the weights that the module packs, as text with spaces between them.

A key starts with its weight's size in bytes and a colon.
"""
LOAD = "farm_load"
"""(cells, room) -> state. A cell for each key is a list: with the packed weight, or empty and then filled.

The new weights are laid one after another in the buffer `room`, each at a multiple of PACKED_ALIGNMENT.
"""
PACKED_ALIGNMENT = 64
ADOPT = "farm_adopt"
"""(state, arena). Makes a context ready. Contexts with arenas of their own can run one state at the same time."""
IN_PLACE = "farm_in_place"
"""(). From now on, the context writes each cache that `successions_of` tells of into the memory of its input."""
FAULT = "farm_fault"
"""() -> what the context's last refusal was about: the step; and for an element that was out of range, the place
of the step's input that it came from or -1, the element, the least that is valid, and the first that is too large.

A refusal by a piece names its node as in `n12 Gather: ...`, by its place in the shard. Formats 1 and 2 have neither.
"""


def successions_of(piece: str) -> str:
    """() -> the place of an input and that of the output which succeeds it, for each cache. Most pieces have none."""
    return f"{piece}_successions"


@dataclass(frozen=True)
class Call:
    """One use of a piece. Values are numbers that the caller chooses; parameters are indices in the archive."""

    piece: str
    parameters: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Function:
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: tuple[Call, ...]
    first: int = 0
    """The number of the step that its first call is."""


def number_uses(calls: Iterable[Call]) -> dict[str, dict[tuple[int, ...], int]]:
    """Each piece's uses, by their parameters. Calls with the same weights share one loaded copy of them."""
    uses: dict[str, dict[tuple[int, ...], int]] = {}
    for call in calls:
        known = uses.setdefault(call.piece, {})
        known.setdefault(call.parameters, len(known))
    return uses


def room_for(packed_keys: Iterable[str]) -> int:
    sizes = (int(key.partition(":")[0]) for key in packed_keys)
    return sum(size + -size % PACKED_ALIGNMENT for size in sizes)
