"""An STFT whose short frames are no power of two long, as a convolution with onnxruntime's own coefficients.

Those are off by about a millionth. Where a bin is exactly 0 or real, that error alone decides its phase, and
vocoders feed such phases on. Exact coefficients would give other phases, or NaN from 0 / 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.ways.rewrites import Replacement, RewriteSite

_LONGEST_FRAME = 512
_PI = np.float32(np.pi)


def stft_as_convolution(site: RewriteSite) -> Replacement:
    op, x, window, step = site.op, site[0], site.optional(2), site.known(site[1])
    stated = site.known(site[3]) if site.has(3) else None
    length = site.dims(window)[0] if window else None if stated is None else int(stated)
    is_real = site.dtype(x) == FLOAT and site.dims(x)[2:] in ([], [1])
    if not is_real or step is None or step < 1 or site.comes_from_data(3):
        raise UnfitError("its signal is no real float32, or the data give its step or its frame")
    if not length or length > _LONGEST_FRAME or length.bit_count() == 1:
        raise UnfitError("its frames are long, or a power of two long")
    bins = length // 2 + 1 if site.attribute("onesided", 1) else length
    matrix = _coefficients(length)[:bins]
    filters = site.constant(np.stack([matrix.real, matrix.imag], 1).reshape(-1, 1, length).astype(np.float32))
    signal = op("Transpose", x, perm=[0, 2, 1]) if site.rank(x) == 3 else op("Unsqueeze", x, [1])
    parts = op("Conv", signal, op("Mul", filters, window) if window else filters, strides=[int(step)])
    return op("Reshape", op("Transpose", parts, perm=[0, 2, 1]), [0, 0, bins, 2])


def _coefficients(length: int) -> NDArray[Any]:
    """By bin and sample: Bluestein's transform of each unit pulse, with its tables in float32."""
    places, size = np.arange(length, dtype=np.float32), 1 << (2 * length - 2).bit_length()
    chirp = _unit(-_PI * places * places / np.float32(length))
    roots = _unit(np.arange(size, dtype=np.float32) * (-2 * _PI / np.float32(size)))
    filtering = np.concatenate([chirp, np.zeros(size - 2 * length + 1, chirp.dtype), chirp[:0:-1]]).conj()
    pulses = np.eye(length, size) * chirp[:, None].astype(np.complex128)
    both = _transform(_transform(pulses, roots) * _transform(filtering, roots), roots)
    return np.asarray((both[:, -np.arange(length)] * chirp / size).T)


def _unit(angles: NDArray[Any]) -> NDArray[np.complex64]:
    return np.asarray(np.exp(1j * angles.astype(np.float64)), np.complex64)


def _transform(rows: NDArray[Any], roots: NDArray[np.complex64]) -> NDArray[Any]:
    """By halves, in the rows' own precision."""
    if len(roots) == 1:
        return rows
    even, odd = np.tile(_transform(np.stack([rows[..., ::2], rows[..., 1::2]]), roots[::2]), 2)
    # Spelled out, so that no CPU fuses a product and a sum.
    return np.asarray(even + (roots.real * odd + 1j * (roots.imag * odd)))
