"""Generates tensors that are valid for their role and likely to show a fault."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from passes.ops.record.roles import Kind, Role
from workers.check.compare import TOLERANCES, Array
from workers.check.drawing.repeating import repeated
from workers.check.reading.roles import SPREAD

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
    MASKED = auto()
    """Ordinary, but the first row of each mask and condition hides everything."""
    BOUNDARY = auto()
    """Ordinary, but with the constants that the shard compares with, and their neighbours."""
    EXACT = auto()
    """Scales are powers of two and zero points are even, so quantised code must be right to the bit."""


_AS_ORDINARY = (Style.MASKED, Style.BOUNDARY, Style.EXACT)


def power_of_two(scale: Array) -> Array:
    return np.asarray(2.0 ** np.round(np.log2(scale)))


class Generator:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def activation(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        role: Role | None,
        style: Style,
        sizes: Mapping[str, int],
        *,
        may_be_wide: bool = False,
    ) -> Array:
        array = self._drawn(shape, dtype, role, style, sizes, may_be_wide)
        is_mask = role is not None and role.kind is Kind.MASK and dtype.name in TOLERANCES
        if array.size and (style is Style.MASKED or (style is Style.TIES and is_mask)):
            rows = array.reshape(-1, shape[-1] if shape else 1)
            if is_mask and (len(rows) > 1 or style is Style.MASKED):
                rows[0] = -np.inf
            elif dtype.kind in "biu" and role is None:
                rows[0] = 0
        elif style is Style.ORDINARY and role is not None and role.kind is Kind.SCORE and array.ndim > 1:
            array += 3 * array[:1]  # Even a few rows then share some of many experts.
        elif style is Style.EXACT and dtype == np.float32 and role is None:
            array = np.asarray(np.round(array * 256) / 256)  # Many of these are halfway between two steps.
        return array

    def place(self, array: Array, numbers: Sequence[int | float], *, fills: bool) -> None:
        """Puts the numbers at random places, over up to half of a large array. One that `fills` takes all."""
        flat = array.reshape(-1)
        if fills:
            spread = 1 if array.dtype.kind in "iu" else self._random.uniform(0.95, 1.05, flat.size)
            flat[:] = numbers[0] * spread
        else:
            places = self._random.permutation(flat.size)[: max(flat.size // 2, len(numbers))]
            flat[places] = np.resize(np.array(numbers, array.dtype), len(places))

    def _drawn(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        role: Role | None,
        style: Style,
        sizes: Mapping[str, int],
        may_be_wide: bool,
    ) -> Array:
        count = min(math.prod(shape), _PERIOD)
        if role is not None and (quantised := self._quantised(count, dtype, role, style)) is not None:
            return np.resize(quantised.astype(dtype), shape)
        style = Style.ORDINARY if style in _AS_ORDINARY else style
        if role is not None and role.limits:
            least = role.least.evaluate(sizes)
            counts = [limit.evaluate(sizes) - least for limit in role.limits]
            return np.asarray(self._indices(shape, role, style, counts) + least).astype(dtype)
        if role is not None and role.form:
            draw, dims = role.form
            if len(numbers := draw(self._random, [dim.evaluate(sizes) for dim in dims], count)) == count:
                return np.array(numbers).astype(dtype).reshape(shape)
        kind = role.kind if role else None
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
            if may_be_wide and style is Style.LARGE and dtype.kind == "i" and dtype.itemsize > 1:
                block = np.where(np.arange(count) % 4 == 3, block, self._wide(count, dtype))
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
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        role: Role | None,
        style: Style,
        sizes: Mapping[str, int],
        *,
        may_be_wide: bool = False,
    ) -> Array:
        """Scaled so that activations keep their size through many layers, as trained weights do."""
        kind = role.kind if role else None
        count = min(math.prod(shape), _PERIOD)
        usual = style if style is Style.EXACT else Style.ORDINARY
        if role is not None and (quantised := self._quantised(count, dtype, role, usual)) is not None:
            return repeated(quantised.astype(dtype), shape)
        if dtype.kind in "iub" or kind is Kind.COUNT or (role is not None and role.limits):
            is_wide = dtype.kind in "iu" and (
                dtype.itemsize == 1 or (may_be_wide and style is Style.ORDINARY)
            )
            style = Style.LARGE if is_wide else style
            if role is not None and (role.limits or role.form):
                return self._drawn(shape, dtype, role, style, sizes, may_be_wide)
            return repeated(self._drawn((count,), dtype, role, style, sizes, may_be_wide), shape)
        if kind is Kind.MASKED_OUT and count == 1:
            block = np.full(1, -np.inf)
        elif role is not None and kind is Kind.SUMMED:
            block = self._random.standard_normal(count) / math.sqrt(role.terms)
        elif sum(dim > 1 for dim in shape) > 1:
            block = self._random.standard_normal(count) / max(shape[-1], 1) ** 0.25
        else:
            block = self._random.uniform(0.5, 1.0, count) * self._random.choice([-1, 1], count)
        if kind is Kind.POSITIVE or (style is Style.SMALL and kind not in (Kind.SUMMED, Kind.MASKED_OUT)):
            block = np.abs(block)
        return repeated(block.astype(dtype), shape)

    def _quantised(self, count: int, dtype: np.dtype[Any], role: Role, style: Style) -> Array | None:
        """None if the role has no part in quantisation, or a cast stands between it and this type."""
        if role.kind is Kind.SCALE and dtype.kind not in "iub":
            scales = role.typical * 2 ** self._random.uniform(-0.75, 0.75, count)
            return power_of_two(scales) if style is Style.EXACT else scales
        if role.kind is Kind.BLOCK_SCALE and dtype.kind not in "iub":
            signs = self._random.choice([-1, 1], count)
            return np.asarray(role.typical * 2 ** self._random.uniform(-0.75, 0.75, count) * signs)
        if role.kind is Kind.ROTATION and dtype.kind not in "iub":
            return np.cos(self._random.uniform(0, np.pi, count))
        if role.kind is Kind.SHORT and dtype.kind not in "iub":
            return self._random.uniform(-1, 1, count) / math.sqrt(role.terms)
        if role.kind is Kind.NEGATIVE and dtype.kind not in "iub":
            return -(self._random.random(count) ** 4)
        if role.kind is Kind.PACKED and dtype == np.uint8:
            return self._random.integers(0, 256, count)
        if role.kind is Kind.PACKED and dtype.kind == "f":  # Zero points need not be whole.
            return role.typical * self._random.uniform(0.5, 1.5, count)
        if dtype.kind not in "iu":
            return None
        if role.kind is Kind.BIAS and dtype == np.int32:
            return self._biases(count, role.terms)
        if role.kind not in (Kind.STORED, Kind.ZERO_POINT, Kind.SHARED_ZERO_POINT):
            return None
        if dtype.itemsize > 2:
            return None if role.kind is Kind.STORED else np.zeros(count)
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        middle, span = (least + most + 1) // 2, most - least
        if role.kind is not Kind.STORED:
            # A quantiser's are often 0, but code does not see them, and so must take any.
            points = self._random.choice(
                [-6, -5, -3, -2, 2, 3, 5, 6], 1 if role.kind is Kind.SHARED_ZERO_POINT else count
            )
            return np.resize((middle + points) & (~1 if style is Style.EXACT else -1), count)
        if style is Style.LARGE:
            return self._random.integers(least, most + 1, count)
        if style is Style.TIES:  # Where a sum of two products leaves 16 bits.
            return self._random.choice([least, middle, most], count)
        spread = span * SPREAD * {Style.SMALL: 0.2, Style.ZEROS: 0.0}.get(style, 1.0)
        return np.clip(np.round(middle + spread * self._random.standard_normal(count)), least, most)

    def _biases(self, count: int, terms: int) -> Array:
        """About half the size of the sums that they are added to. Where there is room, one is beyond 16 bits."""
        biases = self._random.standard_normal(count) * (256 * SPREAD) ** 2 * math.sqrt(terms) / 2
        if min(count, terms) >= 8 and abs(biases[1]) < 2**15:
            biases[1] += 2**15 * np.sign(biases[1])
        return np.round(biases)

    def _wide(self, count: int, dtype: np.dtype[Any]) -> Array:
        """Odd, so that no float holds the larger ones. Every second one is near the end of the type."""
        bits = 8 * dtype.itemsize - 2
        shifts = self._random.integers(0, bits // 2, count) * (np.arange(count) % 2)
        sizes = self._random.integers(1 << (bits - 1), 1 << bits, count) >> shifts | 1
        return np.asarray(sizes * self._random.choice([-1, 1], count))

    def _conditions(self, count: int, style: Style) -> Array:
        if style in (Style.SMALL, Style.TIES) and (count == 1 or style is Style.SMALL):
            return np.full(count, style is Style.SMALL)
        block = self._random.random(count) < 0.7
        if count > 1 and (block == block[0]).all():
            block[self._random.integers(count)] ^= True
        return np.asarray(block)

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
        if style in (Style.LARGE, Style.TIES) and role.kind not in (Kind.LABEL, Kind.DISTINCT_LABEL):
            indices[style is Style.TIES :: 2] -= sizes
        if role.axis is None:
            return indices.reshape(shape)
        return np.ascontiguousarray(np.moveaxis(indices.reshape(*rows, width), -1, role.axis))
