"""What a link is given."""

from farm_runtime.bundle.program import Program
from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from workers.messages.results import Piece


class LinkRequest(Record):
    program: Program
    pieces: dict[str, Piece]
    target: Target
