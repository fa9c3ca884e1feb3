"""Fourier transforms, at lengths that are powers of two, products of small primes, and primes."""

import itertools

import numpy as np

from tests.sweep.case import Case
from tests.sweep.values import F32, F64, normal


def cases():
    lengths = [np.array(length) for length in (1, 2, 7, 12, 16, 45, 98)]
    for parts, inverse, onesided in itertools.product((1, 2), (0, 1), (0, 1)):
        how = f"inverse = {inverse}, onesided = {onesided}"
        x = {"x": [normal(2, 3, length, parts) for length in (8, 15, 37, 400)]}
        yield Case(f"y = DFT<{how}>(x)", x, dynamic=True, cancels=True)
        feeds = {"x": normal(2, 9, 5, parts), "n": lengths, "a": [np.array(1), np.array(-2)]}
        yield Case(f"y = DFT<{how}>(x, n, a)", feeds, cancels=True)
        yield Case(f"y = DFT<{how}>(x)", {"x": normal(300, 20, 3, parts)}, opset=17, cancels=True)
    yield Case("y = DFT(x)", {"x": normal(2, 64, 2, dtype=F64)}, cancels=True)
    for shape, onesided, dtype in (
        ((2, 90, 1), 1, F32),
        ((2, 90), 0, F32),
        ((1, 90, 2), 0, F32),
        ((1, 90, 1), 1, F64),
    ):
        x, how = {"x": normal(*shape, dtype=dtype)}, f"<onesided = {onesided}>"
        constants = {"s": np.array(5), "w": normal(16, dtype=dtype)}
        yield Case(f"y = STFT{how}(x, s, w)", x, constants, dynamic=True, cancels=True)
        if dtype == F32:
            feeds = x | {"s": [np.array(7), np.array(1)], "n": [np.array(20), np.array(90)]}
            yield Case(f'y = STFT{how}(x, s, "", n)', feeds, cancels=True)
