"""How a window slides along one axis of an image or a signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import ZERO
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.sizes import Index, ceiling, greater, lesser
from workers.iree_backend.mlir.value import Value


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
    origin: Expr = ZERO
    overhangs: bool = False
    """Some taps fall outside the input."""
    results: Expr | None = None
    phases: int = 1
    shift: int = 0

    @property
    def result_length(self) -> Expr:
        return self.places if self.results is None else self.results

    @property
    def sizes(self) -> tuple[Expr, ...]:
        return self.length, self.places, self.origin, self.result_length

    def source(self, code: Block, place: Index, tap: Index) -> Index:
        return place * self.step + tap * self.dilation + code.size(self.origin)

    def inside(self, code: Block, place: Index) -> Index:
        """How many of a place's taps read the input."""
        first = self.source(code, place, 0)
        before, up_to_end = (
            lesser(ceiling(greater(edge - first, 0), self.dilation), self.taps)
            for edge in (0, code.size(self.length))
        )
        return up_to_end - before


def taps_of(slides: Sequence[Slide]) -> int:
    return math.prod(slide.taps for slide in slides)


def both(one: Value | None, other: Value) -> Value:
    return other if one is None else one & other
