"""Generates tensors that are valid for their role and likely to show a fault."""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np

from workers.check.compare import Array
from workers.check.roles import Kind, Role

Shape = tuple[int, ...]
_PERIOD = 65521
"""Large tensors repeat a block of this prime length, which no row or tile lines up with."""


class Style(Enum):
    ORDINARY = auto()
    """Normal floats, masks of 0 and 1, mixed conditions."""
    SMALL = auto()
    """Inside the domain of every function, where nothing saturates. Conditions are true."""
    LARGE = auto()
    """Where a naive exponential, or a float16 square, overflows."""
    TIES = auto()
    """Halves and small integers: equal elements, zeros, and rounding exactly between two values."""
    ZEROS = auto()
    """Where a norm or a range is 0, and code divides by it."""


class Generator:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def activation(
        self, shape: Shape, dtype: np.dtype[Any], role: Role | None, style: Style, sizes: Mapping[str, int]
    ) -> Array:
        if role is not None and role.limits:
            return self._indices(shape, role, style, [limit.evaluate(sizes) for limit in role.limits]).astype(
                dtype
            )
        kind = role.kind if role else None
        count = min(math.prod(shape), _PERIOD)
        if dtype == np.bool_:
            block = self._conditions(count, style)
        elif kind is Kind.COUNT:
            block = self._random.integers(1, 5, count)
        elif kind is Kind.OFFSET and style is Style.SMALL and dtype.kind in "iu":
            block = np.zeros(count)
        elif kind is Kind.SHIFT:
            block = self._random.integers(0, dtype.itemsize * (16 if style is Style.TIES else 8), count)
        elif dtype.kind in "iu":
            block = self._integers(count, dtype, style)
        else:
            block = self._floats(count, dtype, style)
            if kind is Kind.SPECIAL:
                special = self._random.choice([np.nan, np.inf, -np.inf, -0.0], count)
                block = np.where(self._random.random(count) < 0.5, special, block)
        if kind is Kind.POSITIVE:
            block = np.abs(block) + 0.25
        elif kind is Kind.NONZERO:
            block = np.where(block == 0, 2, block)
        return np.resize(block.astype(dtype), shape)

    def weight(
        self, shape: Shape, dtype: np.dtype[Any], role: Role | None, style: Style, sizes: Mapping[str, int]
    ) -> Array:
        """Scaled so that activations keep their size through many layers, as trained weights do."""
        kind = role.kind if role else None
        count = min(math.prod(shape), _PERIOD)
        if dtype.kind in "iub" or kind is Kind.COUNT or (role is not None and role.limits):
            wide = Style.LARGE if dtype.itemsize == 1 and dtype.kind != "b" else style
            return self.activation(shape, dtype, role, wide, sizes)
        if role is not None and kind is Kind.SUMMED:
            block = self._random.standard_normal(count) / math.sqrt(role.terms)
        elif sum(dim > 1 for dim in shape) > 1:
            block = self._random.standard_normal(count) / max(shape[-1], 1) ** 0.25
        else:
            block = self._random.uniform(0.5, 1.0, count) * self._random.choice([-1, 1], count)
        if kind is Kind.POSITIVE or (style is Style.SMALL and kind is not Kind.SUMMED):
            block = np.abs(block)
        return np.resize(block.astype(dtype), shape)

    def _conditions(self, count: int, style: Style) -> Array:
        if style in (Style.SMALL, Style.TIES) and (count == 1 or style is Style.SMALL):
            return np.full(count, style is Style.SMALL)
        return np.asarray(self._random.random(count) < 0.7)

    def _integers(self, count: int, dtype: np.dtype[Any], style: Style) -> Array:
        if style in (Style.ORDINARY, Style.ZEROS):
            return (self._random.random(count) < 0.8).astype(np.int64)
        if style is Style.LARGE and dtype.kind == "u":  # The top bit shows code that takes them for signed.
            return self._random.integers(0, np.iinfo(dtype).max, count, dtype, endpoint=True)
        # Wide signed ones may be sizes. -128 / -1 traps.
        widest = (-127, 127) if dtype.kind == "i" else (0, 255)
        low, high = {Style.SMALL: (1, 4), Style.LARGE: widest, Style.TIES: (max(widest[0], -3), 3)}[style]
        return self._random.integers(low, high + 1, count)

    def _floats(self, count: int, dtype: np.dtype[Any], style: Style) -> Array:
        if style is Style.ZEROS:
            return np.zeros(count)
        if style is Style.SMALL:
            return self._random.uniform(0.05, 0.95, count)
        if style is Style.TIES:
            return self._random.integers(-6, 7, count) / 2
        scale = 1 if style is Style.ORDINARY else 200 if dtype == np.float16 else 40
        block = self._random.standard_normal(count) * scale
        if style is Style.LARGE and count > 2:  # A small tensor would seldom reach these by chance.
            block[self._random.choice(count, 2, replace=False)] = 3 * scale, -3 * scale
        return block

    def _indices(self, shape: Shape, role: Role, style: Style, limits: list[int]) -> Array:
        rows = list(shape)
        width = 1 if role.axis is None else rows.pop(role.axis)
        count = math.prod(rows)
        sizes = np.maximum(
            limits if width == len(limits) and role.axis is not None else [min(limits)] * width, 1
        )
        sizes += count if role.kind is Kind.NEW_AXES else 0
        if role.kind in (Kind.INDEX, Kind.LABEL):
            indices = self._random.integers(0, sizes, (count, width))
            indices[:1] = sizes - 1
        else:
            # Drawn without replacement, as far as the range allows.
            total = math.prod(sizes)
            drawn = np.resize(self._random.choice(total, min(total, count), replace=False), count)
            indices = np.stack(np.unravel_index(drawn, sizes), axis=-1)
        if style in (Style.LARGE, Style.TIES) and role.kind is not Kind.LABEL:
            indices[style is Style.TIES :: 2] -= sizes
        if role.axis is None:
            return indices.reshape(shape)
        return np.ascontiguousarray(np.moveaxis(indices.reshape(*rows, width), -1, role.axis))
