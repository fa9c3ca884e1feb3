"""Where a quantised op takes its stored integers, their scales and their zero points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

_Operand = TypeVar("_Operand")


class Places(NamedTuple):
    """Among the op's operands. A result has no place for its data."""

    data: int | None
    scale: int | None
    zero_point: int


@dataclass(frozen=True)
class Signature:
    operands: tuple[Places, ...] = ()
    result: Places | None = None
    bias: int | None = None
    """An int32 operand that is added to the sums."""
    is_product: bool = False
    """It sums products, and its last operand is their weight."""
    rounds_once: bool = False
    """All before the rounding of its result is exact, if the scales are powers of two."""
    shares_zero_points: bool = False
    """onnxruntime wants each equal for all channels."""
    triples_from: int | None = None
    """From this place on, it takes any number of operands, each with its scale and its zero point."""

    def for_count(self, count: int) -> "Signature":
        """Of a node with so many inputs."""
        if self.triples_from is None:
            return self
        triples = (Places(at, at + 1, at + 2) for at in range(self.triples_from, count, 3))
        return replace(self, operands=tuple(triples))


UNQUANTISED = Signature()


def operand_at(operands: Sequence[_Operand], place: int | None) -> _Operand | None:
    return None if place is None or place >= len(operands) else operands[place]
