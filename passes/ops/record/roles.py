"""What an operand is used for, which decides the values that are valid for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np

from passes.ops.record.view import NodeView
from passes.symbolic.expr import ZERO, Expr

Form = Callable[[np.random.Generator, Sequence[int], int], Sequence[float]]
"""Draws an operand that gives a result its shape, and that is valid only in a few combinations.

It gets the dims of the node's first operand, and the number of elements that are wanted.
"""
LARGEST_DRAWN = 4
"""Of the pads and repeats that a form draws."""


class Kind(Enum):
    """From the strictest: of two kinds for one value, the check takes the earlier."""

    DISTINCT_LABEL = auto()
    DISTINCT_INDEX = auto()
    """Scatter's result is undefined where two indices are equal."""
    LABEL = auto()
    """An index that does not count from the end."""
    INDEX = auto()
    AXES = auto()
    NEW_AXES = auto()
    SCALE = auto()
    ZERO_POINT = auto()
    SHARED_ZERO_POINT = auto()
    """onnxruntime wants it equal for all channels."""
    STORED = auto()
    """Quantised integers, which spread around the middle of their type."""
    PACKED = auto()
    """Bytes that hold several quantised numbers, or the zero points of their blocks."""
    BLOCK_SCALE = auto()
    ROTATION = auto()
    """A sine or a cosine."""
    SHORT = auto()
    """Each run of `terms` is a vector no longer than 1."""
    POSITIVE = auto()
    NEGATIVE = auto()
    NONZERO = auto()
    COUNT = auto()
    """A small size, step or number of turns."""
    SHIFT = auto()
    SPECIAL = auto()
    """The op says what becomes of NaN and infinity."""
    SUMMED = auto()
    """A weight of a sum of products."""
    BIAS = auto()
    """It is added to a sum of products."""
    MASK = auto()
    """It is added to the scores of a softmax that is then tested for NaN, as a row of minus infinity gives."""
    MASKED_OUT = auto()
    """What a Where puts into such a mask to hide a score."""
    SCORE = auto()
    """The highest in each row choose its experts."""
    OFFSET = auto()
    """An index is computed from it, and no range is known to be valid. 0 is the best guess."""


@dataclass(frozen=True)
class Role:
    kind: Kind
    limits: tuple[Expr, ...] = ()
    """Indices and axes are below these."""
    axis: int | None = None
    """The axis with one place for each limit. With none, every element is below all of them."""
    terms: int = 1
    """How many products each sum has."""
    typical: float = 1.0
    """The size of a scale that keeps real values near 1."""
    least: Expr = ZERO
    """No label is below it."""
    form: tuple[Form, tuple[Expr, ...]] | None = None
    """What draws valid counts, and the shape that they must fit."""


RoleRule = Callable[[NodeView], Role | None]


def drawn_by(
    form: Callable[[NodeView, np.random.Generator, Sequence[int], int], Sequence[float]],
) -> RoleRule:
    return lambda view: Role(Kind.COUNT, form=(partial(form, view), view[0]))


def axes_of_data(view: NodeView, kind: Kind = Kind.AXES) -> Role | None:
    shape = view.input(0).shape
    return None if shape is None else Role(kind, (Expr.of(len(shape)),))
