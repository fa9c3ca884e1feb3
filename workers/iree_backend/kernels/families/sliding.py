"""How a window slides along one axis of an image or a signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from workers.iree_backend.mlir.builder import Index, Value


@dataclass(frozen=True)
class Slide:
    """At each of `places`, tap `t` reads the input at `place * step + t * dilation + origin`.

    A transposed convolution has `phases` results for each place, the first at `place * phases + shift`.
    """

    length: Expr
    places: Expr
    taps: int
    step: int = 1
    dilation: int = 1
    origin: int = 0
    overhangs: bool = False
    """Some taps fall outside the input."""
    results: Expr | None = None
    phases: int = 1
    shift: int = 0

    @property
    def result_length(self) -> Expr:
        return self.places if self.results is None else self.results

    def source(self, place: Index, tap: Index) -> Index:
        return place * self.step + tap * self.dilation + self.origin


def taps_of(slides: Sequence[Slide]) -> int:
    return math.prod(slide.taps for slide in slides)


def unravel(index: Index, sizes: Sequence[Index]) -> list[Index]:
    """The index along each axis. The first is that of a further, outer axis."""
    parts: list[Index] = []
    for size in reversed(sizes):
        parts.insert(0, 0 if size == 1 else index % size)
        index = index // size
    return [index, *parts]


def both(one: Value | None, other: Value) -> Value:
    return other if one is None else one & other
