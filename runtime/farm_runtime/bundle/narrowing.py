"""How a bundle stores a matrix of weights in 8 bits. Kernels read this layout, so it is part of the format.

A few channels of an activation are far larger than the rest, and would take the whole range of a byte. So both
operands of a product are first **rotated** along their depth: each channel is multiplied by a factor, and each
block of channels by a Hadamard matrix, which spreads a large one over its block. The weights' rotation undoes the
activations', so the product stays as it was.

A narrowed matrix is its rotated elements as int8, in their old order. Then come float32s: a scale for each column
of the product, and the activations' factor for each channel. Only IEEE's elementwise arithmetic goes into them, so
every machine makes the same bytes.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]

STEPS = 127
"""On either side of 0."""
_LONGEST_BLOCK = 256
_MOST_GAIN = 16
_SLAB_ELEMENTS = 1 << 17


def runs_of(depth: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a depth into blocks whose lengths are powers of two. Yields the start, end and block of each run."""
    start, block = 0, _LONGEST_BLOCK
    while start < depth:
        if length := (depth - start) // block * block:
            yield start, start + length, block
        start, block = start + length, block // 2


def factors_of(depth: int, gains: Matrix | None = None) -> Matrix:
    """`gains` are those of the norm that makes the activations. What it enlarges most is left to the weights.

    The signs are scrambled, or a row's mean would all end in one element.
    """
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(b"signs").digest(depth), np.uint8), count=depth)
    factors = (1 - 2.0 * bits) / np.sqrt(_blocks(depth), dtype=np.float64)
    if gains is not None and np.isfinite(sizes := np.abs(gains.ravel(), dtype=np.float64)).all():
        sizes /= np.median(sizes) or np.inf
        # A channel whose gain is far above the rest is large before the gain too.
        factors /= np.clip(sizes * np.maximum(sizes / 2, 1), 1, _MOST_GAIN)
    return np.asarray(factors, np.float32)


@dataclass(frozen=True)
class NarrowMatrix:
    shape: Sequence[int]
    """Any dims before the last two are 1."""
    axis: int
    """The depth's: -2 or -1."""

    @property
    def depth(self) -> int:
        return self.shape[self.axis]

    @property
    def scales_at(self) -> int:
        """In words of 4 bytes, like the next."""
        return -(-math.prod(self.shape) // 4)

    @property
    def factors_at(self) -> int:
        return self.scales_at + math.prod(self.shape) // self.depth

    @property
    def length(self) -> int:
        return 4 * (self.factors_at + self.depth)

    def pieces(self, read: Callable[[int], Iterable[Matrix]], factors: Matrix) -> Iterator[bytes]:
        """Its bytes. `read` goes through the weights, so many rows at a time, so that they are never all held."""
        undoing = (1 / (factors * _blocks(self.depth)))[:, None]

        def slabs() -> Iterator[Matrix]:
            for number, slab in enumerate(read(_LONGEST_BLOCK)):
                yield _mixed(slab, undoing[number * _LONGEST_BLOCK :][:_LONGEST_BLOCK])

        if self.axis == -2:
            tops = np.zeros(self.shape[-1], np.float32)
            for slab in slabs():
                np.maximum(tops, np.abs(slab, out=slab).max(0), out=tops)
            yield from (_rounded(slab, tops).tobytes() for slab in slabs())
        else:
            found = []
            for slab in read(-(-_SLAB_ELEMENTS // self.depth)):
                found.append(np.abs(columns := _mixed(slab.T, undoing)).max(0))
                yield _rounded(columns, found[-1]).T.tobytes()
            tops = np.concatenate(found)
        scales = np.where(np.isfinite(tops), tops / np.float32(STEPS), np.float32("nan"))
        yield bytes(-math.prod(self.shape) % 4) + np.concatenate([scales, factors], dtype="<f4").tobytes()

    def of(self, weights: Matrix, factors: Matrix) -> NDArray[np.uint8]:
        rows = weights.reshape(self.shape[-2:])
        pieces = self.pieces(lambda count: np.split(rows, range(count, len(rows), count)), factors)
        return np.frombuffer(bytearray().join(pieces), np.uint8)

    def restored(self, data: bytes | NDArray[np.uint8]) -> Matrix:
        """The float32 weights that the bytes stand for."""
        codes = np.frombuffer(data, np.int8, math.prod(self.shape)).reshape(self.shape[-2:])
        _, scales, factors = np.split(np.frombuffer(data, "<f4"), [self.scales_at, self.factors_at])
        weights = np.empty(codes.shape, np.float32)
        source, target = (codes, weights) if self.axis == -2 else (codes.T, weights.T)
        for start in range(0, self.depth, _LONGEST_BLOCK):
            slab = slice(start, start + _LONGEST_BLOCK)
            target[slab] = _mixed(source[slab], scales) * factors[slab, None]
        return weights.reshape(self.shape)


def _blocks(depth: int) -> Matrix:
    """The length of each channel's."""
    return np.concatenate([np.full(end - start, block, np.float32) for start, end, block in runs_of(depth)])


@np.errstate(all="ignore")
def _mixed(columns: Matrix, factors: Matrix) -> Matrix:
    """Sylvester's Hadamard matrix times each block of their product, in as many rounds as its length has bits."""
    result = np.multiply(columns, factors, order="C")
    for start, end, block in runs_of(len(columns)):
        own = blocks = result[start:end].reshape(-1, block, columns.shape[1])
        spare, half = np.empty_like(blocks), block // 2
        for _ in range(half.bit_length()):
            np.add(blocks[:, :half], blocks[:, half:], out=spare[:, ::2])
            np.subtract(blocks[:, :half], blocks[:, half:], out=spare[:, 1::2])
            blocks, spare = spare, blocks
        own[:] = blocks
    return np.asarray(result)


@np.errstate(all="ignore")
def _rounded(columns: Matrix, tops: Matrix) -> NDArray[np.int8]:
    """It spoils `columns`. One that is not finite has zeros."""
    inverses = np.float32(STEPS) / tops
    columns *= inverses
    columns[:, ~(np.isfinite(inverses) & (inverses > 0))] = 0
    return np.asarray(np.rint(columns, out=columns), np.int8)
