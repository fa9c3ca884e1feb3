"""Values that compilers get wrong: every magnitude, integers that floats cannot hold, NaN and infinities."""

import numpy as np

FLOATS = (np.float32, np.float64, np.float16)
INTEGERS = (np.int64, np.int32, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64)

_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-4, 88.5, -104.0, 255.5, 1e4)
_WIDE_EDGES = (1e-20, 1e5, 1e7, -1e9, 1.7e9, 2.0**24 + 2, 2.0**31, 1e20, -3e38)
_LARGE = (2**24 + 1, -(2**24) - 1, 2**31 - 1, 2**32 + 5, 1700000000123, 2**53 + 1, -(2**53) - 1)


def draw_style(rng, dtype):
    if np.dtype(dtype).kind == "f":
        return rng.choice(["usual", "usual", "usual", "offset", "spread", "edges", "edges", "not finite"])
    return rng.choice(["usual", "usual", "spread", "edges"])


def draw(rng, dtype, shape, style="usual"):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0.1, 0.5, 0.9]))
    return np.asarray((_floats if dtype.kind == "f" else _integers)(rng, dtype, shape, style), dtype)


def _floats(rng, dtype, shape, style):
    usual, is_half = rng.standard_normal(shape), dtype == np.float16
    if style == "offset":
        return usual + 114
    if style == "spread":
        return np.copysign(10 ** rng.uniform(*((-3, 4) if is_half else (-12, 12)), shape), usual)
    if style == "usual":
        return np.copysign(np.maximum(np.abs(usual), 1e-3), usual) * 2
    edges = [*_EDGES, *(() if is_half else _WIDE_EDGES)] if style == "edges" else [np.nan, np.inf, -np.inf, 0]
    return np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), _floats(rng, dtype, shape, "usual"))


def _integers(rng, dtype, shape, style):
    limits = np.iinfo(dtype)
    if style == "spread":
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    usual = rng.integers(max(limits.min, -9), 10, shape, dtype)
    if style == "usual":
        return usual
    edges = [n for n in (limits.min, limits.max, limits.max - 1, *_LARGE) if limits.min <= n <= limits.max]
    return np.where(rng.random(shape) < 0.5, rng.choice(np.array(edges, dtype), shape), usual)
