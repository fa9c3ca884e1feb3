"""How a bundle stores a matrix of weights in 8 bits. Kernels read this layout, so it is part of the format.

A few channels of an activation are far larger than the rest, and would take the whole range of a byte. So both
operands of a product are first **rotated** along their depth, which spreads each channel over a block and leaves
the product as it was. A narrowed matrix is its rotated elements as int8, in their old order, and then a float32
scale for each column of the product.

Only IEEE's elementwise arithmetic is used, so every machine makes the same bytes.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]

STEPS = 127
"""On either side of 0."""
LONGEST_BLOCK = 256
_SIGNS = 1 - 2.0 * np.unpackbits(np.frombuffer(hashlib.sha256(b"signs").digest(), np.uint8))
"""Without them, a row's mean would all end in one element."""
_SLAB_ELEMENTS = 1 << 17


def runs_of(depth: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a depth into blocks whose lengths are powers of two. Yields the start, end and block of each run."""
    start, block = 0, LONGEST_BLOCK
    while start < depth:
        if length := (depth - start) // block * block:
            yield start, start + length, block
        start, block = start + length, block // 2


def factors_of(block: int) -> Matrix:
    """A block is rotated by multiplying it with these, and then with Sylvester's Hadamard matrix."""
    return np.asarray(_SIGNS[:block] / math.sqrt(block), np.float32)


def scales_at(shape: Sequence[int]) -> int:
    """In bytes."""
    return -(-math.prod(shape) // 4) * 4


def narrowed_length(shape: Sequence[int], axis: int) -> int:
    """`axis` is the depth's: -2 or -1. Any dims before those two are 1."""
    return scales_at(shape) + 4 * math.prod(shape) // shape[axis]


def narrowed(read: Callable[[int], Iterable[Matrix]], shape: Sequence[int], axis: int) -> Iterator[bytes]:
    """In pieces, so that the matrix is never held. `read` goes through it, so many rows at a time."""
    if axis == -2:
        tops = np.zeros(shape[-1], np.float32)
        for slab in read(LONGEST_BLOCK):
            np.maximum(tops, np.abs(_rotated(slab)).max(0), out=tops)
        yield from (_rounded(_rotated(slab), tops).tobytes() for slab in read(LONGEST_BLOCK))
    else:
        found = []
        for slab in read(-(-_SLAB_ELEMENTS // shape[-1])):
            found.append(np.abs(columns := _rotated(slab.T)).max(0))
            yield _rounded(columns, found[-1]).T.tobytes()
        tops = np.concatenate(found)
    scales = np.where(np.isfinite(tops), tops / np.float32(STEPS), np.float32("nan"))
    yield bytes(-math.prod(shape) % 4) + scales.astype("<f4").tobytes()


def narrowed_array(weights: Matrix, axis: int) -> NDArray[np.uint8]:
    rows = weights.reshape(weights.shape[-2:])
    pieces = narrowed(lambda count: np.split(rows, range(count, len(rows), count)), rows.shape, axis)
    return np.frombuffer(bytearray().join(pieces), np.uint8)


def narrowed_arrays(weights: Sequence[Matrix], axes: Mapping[int, int]) -> list[Matrix]:
    """`axes` has that of each one which is to be narrowed, by its place."""
    return [narrowed_array(each, axes[n]) if n in axes else each for n, each in enumerate(weights)]


def restored(data: bytes | NDArray[np.uint8], shape: Sequence[int], axis: int) -> Matrix:
    """The float32 weights that the bytes stand for."""
    codes = np.frombuffer(data, np.int8, math.prod(shape)).reshape(shape[-2:])
    scales, weights = np.frombuffer(data, "<f4", offset=scales_at(shape)), np.empty(codes.shape, np.float32)
    source, target = (codes, weights) if axis == -2 else (codes.T, weights.T)
    for start, end, block in runs_of(shape[axis]):
        for at in range(start, end, block):
            mixed = _mixed(source[at : at + block].astype(np.float32, order="C")[None])[0]
            target[at : at + block] = mixed * factors_of(block)[:, None] * scales
    return weights.reshape(shape)


@np.errstate(all="ignore")
def _rotated(columns: Matrix) -> Matrix:
    parts = []
    for start, end, block in runs_of(len(columns)):
        blocks = columns[start:end].reshape(-1, block, columns.shape[1])
        parts.append(
            _mixed(np.multiply(blocks, factors_of(block)[:, None], order="C")).reshape(end - start, -1)
        )
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _mixed(blocks: Matrix) -> Matrix:
    """The Hadamard matrix times each of them, in as many rounds as their length has bits. It spoils `blocks`."""
    spare, half = np.empty_like(blocks), blocks.shape[1] // 2
    for _ in range(half.bit_length()):
        np.add(blocks[:, :half], blocks[:, half:], out=spare[:, ::2])
        np.subtract(blocks[:, :half], blocks[:, half:], out=spare[:, 1::2])
        blocks, spare = spare, blocks
    return blocks


@np.errstate(all="ignore")
def _rounded(columns: Matrix, tops: Matrix) -> NDArray[np.int8]:
    """A column that is not finite has zeros, and NaN for a scale."""
    inverses = np.float32(STEPS) / tops
    if not (is_usable := np.isfinite(inverses) & (inverses > 0)).all():
        columns, inverses = np.where(is_usable, columns, 0), np.where(is_usable, inverses, 0)
    return np.asarray(np.rint(columns * inverses), np.int8)
