"""How a product, a convolution or a pool reads its input, in the terms that the kernels share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.sliding import Slide
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Shape, View


@dataclass(frozen=True)
class Geometry:
    batch: Expr
    slides: tuple[Slide, ...]
    groups: int
    filters: tuple[int, ...]
    depth: int
    columns: int
    """Both are of one group."""
    source: Callable[[Term], Term]
    """Gives the node's input the axes batch, one for each slide, and channel."""
    weights: Callable[[Term], Term]
    """Gives its weights the axes group, filter..., depth and column."""
    result: Callable[[View], View]
    """Gives rows of results the node's own shape."""
    channel_axis: int
    """Of the node's result."""

    @property
    def source_shape(self) -> Shape:
        return self.batch, *(slide.length for slide in self.slides), Expr.of(self.groups * self.depth)

    @property
    def result_shape(self) -> Shape:
        rows = self.batch * product(slide.result_length for slide in self.slides)
        return rows, Expr.of(self.groups * self.columns)

    @property
    def slides_plainly(self) -> bool:
        """It is a pool, or a convolution that is not transposed."""
        return bool(self.slides) and all(slide.results is None for slide in self.slides)

    @property
    def products(self) -> int:
        """In each sum."""
        return math.prod(self.filters) * self.depth
