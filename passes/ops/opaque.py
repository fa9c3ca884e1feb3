"""A back end's own ops. An opaque one states the types and shapes of its results in its attributes."""

from collections.abc import Sequence
from typing import NamedTuple

DOMAIN, OP = "farm.backend", "Opaque"
RECURRENCE = "Recurrence"
"""The time steps of an RNN, GRU or LSTM, whose inputs are already projected."""
REQUIRE, KEEP, REPORT = "Require", "Keep", "Report"
"""Guards: a refusal of some sizes, indices that are moved into their range, and a list of what was out of range."""
FIRST_ELEMENT = -1
"""In place of the axis whose dim gives a guard one of its sizes."""


class Test(NamedTuple):
    """What a guard asks of the elements of one tensor, as in `Indices`. With no range, they must not be 0."""

    ranges: Sequence[Sequence[str]]
    exempt: int | None
    only_first: bool
    is_used: str
    """0 if the op that reads them gets none, and else 1."""
