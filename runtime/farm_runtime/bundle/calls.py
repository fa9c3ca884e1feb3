"""What a linked module exports. The linker writes it and the session calls it, so it is part of the format."""

from collections.abc import Iterable
from dataclasses import dataclass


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


def number_uses(calls: Iterable[Call]) -> dict[str, dict[tuple[int, ...], int]]:
    """Each piece's uses, by their parameters. Calls with the same weights share one loaded copy of them."""
    uses: dict[str, dict[tuple[int, ...], int]] = {}
    for call in calls:
        known = uses.setdefault(call.piece, {})
        known.setdefault(call.parameters, len(known))
    return uses
