"""Draws the operands that give a result its shape, and that are valid only in a few combinations."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from passes.ops import Operands

Form = Callable[[np.random.Generator, Sequence[int], int], Sequence[float]]
"""From the dims of the node's first operand, and the number of elements that are wanted."""

_SCALES = (0.5, 0.6, 0.75, 1, 1.5, 2, 3)
_MOST = 4


def forms_of(given: Operands) -> dict[int, Form]:
    """By the operand's place."""
    if given.node.op_type == "Resize":
        return {2: _resizing(given, by_scales=True), 3: _resizing(given, by_scales=False)}
    if given.node.op_type == "Reshape":
        return {1: _reshaping(copies_dims=not given.attribute("allowzero"))}
    if given.node.op_type == "Split":
        return {1: lambda random, dims, count: _parts(random, dims[given.attribute("axis")], count)}
    if given.node.op_type == "Pad" and given.attribute("mode", "constant") == "reflect":
        return {1: _reflecting(given.numbers(3))}
    return {1: _expanding} if given.node.op_type == "Expand" else {}


def _reshaping(*, copies_dims: bool) -> Form:
    def draw(random: np.random.Generator, dims: Sequence[int], count: int) -> Sequence[float]:
        shape = [1] * count
        for factor in (factor for dim in dims for factor in _factors(dim)) if count else ():
            shape[random.integers(count)] *= factor
        if count and math.prod(dims) and random.random() < 0.5:
            shape[random.integers(count)] = -1
        is_copied = [copies_dims and dim == size for dim, size in zip(dims, shape, strict=False)]
        return [0 if any(is_copied[place : place + 1]) else size for place, size in enumerate(shape)]

    return draw


def _factors(number: int) -> list[int]:
    factor = next((each for each in range(2, math.isqrt(number) + 1) if number % each == 0), None)
    return [factor, *_factors(number // factor)] if factor else [number]


def _parts(random: np.random.Generator, length: int, count: int) -> Sequence[float]:
    ends = np.sort(random.integers(0, length + 1, max(count - 1, 0)))
    return list(np.diff([0, *ends, length]))


def _expanding(random: np.random.Generator, dims: Sequence[int], count: int) -> Sequence[float]:
    aligned = [*[1] * count, *dims][len(dims) :]
    return [int(random.integers(1, _MOST + 1) if dim == 1 else random.choice([1, dim])) for dim in aligned]


def _reflecting(axes: Sequence[int] | None) -> Form:
    def draw(random: np.random.Generator, dims: Sequence[int], count: int) -> Sequence[float]:
        padded = (
            [dims[axis] for axis in axes]
            if axes
            else dims
            if axes is not None
            else [min(dims)] * (count // 2)
        )
        return [int(random.integers(max(min(dim, _MOST + 1), 1))) for dim in (*padded, *padded)]

    return draw


def _resizing(given: Operands, *, by_scales: bool) -> Form:
    """onnxruntime interpolates only within an image."""
    is_nearest = given.attribute("mode", "nearest") == "nearest"

    def draw(random: np.random.Generator, dims: Sequence[int], _count: int) -> Sequence[float]:
        axes = [axis % len(dims) for axis in given.attribute("axes", range(len(dims)))]
        scales = {a: random.choice(_SCALES) if is_nearest or a > 1 or len(dims) < 3 else 1 for a in axes}
        sizes = {axis: max(int(dims[axis] * scale), 1) for axis, scale in scales.items()}
        # A scale that would leave nothing of its dim is not used.
        return [(scales[a] if dims[a] * scales[a] >= 1 else 1) if by_scales else sizes[a] for a in axes]

    return draw
