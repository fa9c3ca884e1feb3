"""The values that ops are weak on. All are seeded."""

import ml_dtypes
import numpy as np

F16, F32, F64, BF16 = map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16))
I8, I16, I32, I64, U8, U16, U32, U64 = map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))
BOOL = np.dtype(bool)
FLOATS = (F32, F64, F16, BF16)
INTEGERS = (I64, I32, I16, I8, U64, U32, U16, U8)
NUMBERS = (*FLOATS, *INTEGERS)
TYPES = (*NUMBERS, BOOL)


def landmarks(dtype):
    """A few dozen values: the type's ends, the places where it loses integers, ties, and the special ones."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        ends = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, 127, 128, 200, 255, 256, 2049, 40000, 2**24 + 1]
        sizes += [2**31 - 1, 2**31, 3 * 10**9 + 1, 1700000000123, 2**53 + 1, 2**62 + 3, 2**63 + 5]
        found = {ends.min, ends.min + 1, ends.max - 1, ends.max, *sizes, *(-size for size in sizes)}
        return np.array(sorted(each for each in found if ends.min <= each <= ends.max), dtype)
    ends = ml_dtypes.finfo(dtype)
    sizes = [0, float(ends.smallest_subnormal) * 3, float(ends.tiny), 1e-20, 1e-4, 0.1, 1 / 3, 0.5, 1, 1.5, 2]
    sizes += [0.5 - float(ends.eps) / 4, 1 - float(ends.epsneg), 1 + float(ends.eps), 2.5, 3, 2 * np.pi, 10]
    sizes += [88.5, 89.2, 255, 1e5, 2**23 + 1, 1e9, 1e20, float(ends.max), np.inf]
    return _as([*sizes, *(-size for size in sizes), np.nan], dtype)


def every_magnitude(dtype, count=2048):
    """The landmarks, values spread over all exponents, and more between 0.001 and 1,000."""
    draw = np.random.default_rng(0)
    if dtype == BOOL:
        return draw.random(count) < 0.5
    anywhere = np.frombuffer(draw.bytes(count // 2 * dtype.itemsize), dtype)
    if dtype in INTEGERS:
        usual = anywhere >> draw.integers(0, dtype.itemsize * 8, count // 2).astype(dtype)
    else:
        with np.errstate(invalid="ignore"):
            anywhere = np.where(np.isnan(anywhere), np.ones((), dtype), anywhere)
        usual = _as(10 ** draw.uniform(-3, 3, count // 2) * draw.choice([-1, 1], count // 2), dtype)
    return np.concatenate([landmarks(dtype), usual, anywhere])[:count]


def pairs(left, right=None, count=4096):
    """Each landmark beside each other one, then values of every magnitude beside each other."""
    right = left if right is None else right
    grid = [side.ravel() for side in np.meshgrid(landmarks(left), landmarks(right))]
    rest = every_magnitude(left, count), np.random.default_rng(1).permutation(every_magnitude(right, count))
    return [np.concatenate(parts)[:count] for parts in zip(grid, rest, strict=True)]


def normal(*shape, dtype=F32, mean=0.0, spread=1.0, seed=0):
    draw = np.random.default_rng([seed, *shape])
    if dtype == BOOL:
        return draw.random(shape) < 0.5
    numbers = draw.normal(mean, spread, shape)
    if dtype in INTEGERS:
        return np.clip(np.round(numbers * 4), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return _as(numbers, dtype)


def scattered(*shape, dtype=F32, seed=0):
    """Landmarks in any order, without NaN."""
    pool = landmarks(dtype)
    return np.random.default_rng([seed, *shape]).choice(pool[pool == pool], shape)


def whole_range(*shape, dtype, seed=0):
    ends = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(ends.min, ends.max, shape, dtype, endpoint=True)


def spoilt(array, value):
    """With `value` in a few places, the first among them."""
    array = array.copy()
    array.flat[:: max(array.size // 3, 1) + 1] = value
    return array


def with_specials(array):
    """Runs on the array itself, and with NaN and each infinity in it."""
    if array.dtype not in FLOATS:
        return [array]
    return [array, *(spoilt(array, value) for value in (np.nan, np.inf, -np.inf))]


def ints(*numbers):
    return np.array(numbers, np.int64)


def _as(numbers, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(numbers, np.float64).astype(dtype)
