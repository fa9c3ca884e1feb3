"""Ops that combine many elements: reductions, norms, softmax, running sums and sorting."""

import numpy as np

from passes.ops import Trait, ops_with
from tests.sweep.case import Case
from tests.sweep.values import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    NUMBERS,
    TYPES,
    U8,
    ints,
    normal,
    scattered,
    spoilt,
    with_specials,
)  # fmt: skip

LONG = 300_000
_REDUCTIONS = sorted(ops_with(Trait.REDUCES))
_SUMMING = [op for op in _REDUCTIONS if op not in ("ReduceMax", "ReduceMin", "ReduceProd")]


def cases():
    for family in (_short, _long, _extremes, _softmax, _norms, _running, _losses):
        yield from family()


def far_from_zero(*shape, dtype=F32):
    """One value throughout rounds the same way at each step, which is the worst for a running sum."""
    return [np.full(shape, 114.1, dtype), normal(*shape, dtype=dtype, mean=100, spread=10)]


def _short():
    for op in _REDUCTIONS:
        for dtype in TYPES:
            x = [*with_specials(np.abs(normal(6, 5, dtype=dtype))), normal(6, 5, dtype=dtype, mean=-1)]
            if op in ("ReduceMax", "ReduceMin"):
                x += [scattered(6, 5, dtype=dtype), np.full((6, 5), -np.inf if dtype in FLOATS else 0, dtype)]
            elif dtype in (I32, I64) and op in ("ReduceL1", "ReduceMean", "ReduceSum"):
                x += [normal(6, 5, dtype=dtype, mean=2**25 if dtype == I32 else 2**44, spread=9999)]
            elif dtype in (F32, F64):
                x += [np.abs(normal(6, 5, dtype=dtype, spread=spread)) for spread in (1e-15, 200, 1e15)]
            yield Case(f"y = {op}<keepdims = 0>(x, a)", {"x": x}, {"a": ints(1)}, floor=1e-30)
        x = {"x": np.abs(normal(2, 3, 4)) + 0.5}
        yield Case(f"y = {op}(x, a)", x, {"a": ints(-1, 0)}, dynamic=True)
        yield Case(f"y = {op}<keepdims = 0>(x)", x)
        yield Case(f"y = {op}<noop_with_empty_axes = 1>(x)", x)
        yield Case(f"y = {op}(x, a)", {"x": normal(2, 0, 3)}, {"a": ints(1)})
    for op in ("ReduceMean", "ReduceMax"):
        yield Case(f"y = {op}(x, a)", {"x": normal(2, 3, 4), "a": [ints(0), ints(-1)]}, floor=1)
        yield Case(f"y = {op}<axes = [1]>(x)", {"x": normal(2, 3, 4)}, opset=17, floor=1)


def _long():
    for dynamic in (False, True):
        for op in _SUMMING:
            for shape, axis in (((2, LONG), 1), ((LONG, 3), 0)):
                yield Case(f"y = {op}(x, a)", {"x": far_from_zero(*shape)}, {"a": ints(axis)}, dynamic)
        for op in ("GlobalAveragePool", "GlobalLpPool", "GlobalLpPool<p = 1>", "GlobalMaxPool"):
            yield Case(f"y = {op}(x)", {"x": far_from_zero(1, 2, 500, 600)}, dynamic=dynamic)
    for length in (200, 1000, 4000):
        yield Case("y = ReduceMean(x, a)", {"x": far_from_zero(3, length)}, {"a": ints(1)})
    yield Case("y = ReduceMean(x)", {"x": far_from_zero(LONG, dtype=F16)})
    yield Case("y = ReduceMean(x)", {"x": np.full(LONG, 100_000, I32)})
    for op in ("GlobalAveragePool", "GlobalLpPool<p = 3>", "GlobalMaxPool"):
        for shape in ((2, 3, 5), (1, 2, 3, 4), (1, 2, 3, 2, 4)):
            yield Case(f"y = {op}(x)", {"x": with_specials(normal(*shape, mean=-2))}, floor=1)


def _extremes():
    for dtype in NUMBERS:
        x = [scattered(9, 7, dtype=dtype), normal(9, 7, dtype=I8).astype(dtype)]
        if dtype in FLOATS:
            x += [np.full((9, 7), value, dtype) for value in (-np.inf, np.inf)] + [spoilt(x[1], np.nan)]
        else:
            x += [np.full((9, 7), end, dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)]
        for op in ("ArgMax", "ArgMin"):
            yield Case(f"y = {op}<axis = 1>(x)", {"x": x})
            if dtype in (F32, I64):
                yield Case(f"y = {op}<keepdims = 0, select_last_index = 1>(x)", {"x": x}, dynamic=True)
        for largest in (0, 1):
            yield Case(f"y, y1 = TopK<largest = {largest}>(x, k)", {"x": x}, {"k": ints(3)}, exact=True)
        yield Case("y = Hardmax<axis = 0>(x)", {"x": x}, exact=True)
    ties = normal(3, 5000, dtype=I8).astype(F32)
    for dynamic in (False, True):
        yield Case("y = ArgMax<axis = -1>(x)", {"x": ties}, dynamic=dynamic)
        yield Case("y, y1 = TopK(x, k)", {"x": ties}, {"k": ints(40)}, dynamic, exact=True)
    yield Case("y, y1 = TopK<axis = 0>(x, k)", {"x": normal(4, 3, 2)}, {"k": ints(4)}, exact=True)


def _softmax():
    for op in ("Softmax", "LogSoftmax"):
        floor = 1e-30 if op == "Softmax" else 1
        for dtype in FLOATS:
            x = [*with_specials(normal(6, 9, dtype=dtype)), np.full((6, 9), -np.inf, dtype)]
            x += [normal(6, 9, dtype=dtype, spread=60), normal(6, 9, dtype=dtype, mean=-3e4, spread=3)]
            x += [np.full((6, 9), -3e38 if dtype != F16 else -65504, dtype)]
            yield Case(f"y = {op}(x)", {"x": x}, floor=floor)
        for dynamic in (False, True):
            yield Case(f"y = {op}<axis = 1>(x)", {"x": normal(2, 3, 4, spread=60)}, {}, dynamic, floor=floor)
            x = [spoilt(np.full((2, LONG), 3, F32), 3.3), normal(2, LONG, mean=100)]
            yield Case(f"y = {op}(x)", {"x": x}, dynamic=dynamic, floor=floor)
    x = np.where(np.arange(4)[:, None] == 1, F32.type(-np.inf), normal(4, 4))
    nodes = "p = Softmax(x)  e = Equal(p, p)  bad = Not(e)  y = Where(bad, c, p)"
    yield Case(nodes, {"x": x}, {"c": F32.type(0)}, op="Equal")


def _norms():
    def runs(*shape, dtype=F32):
        spreads = (1, 1e-4, 100 if dtype == F16 else 1e12)
        return [
            *(normal(*shape, dtype=dtype, spread=spread) for spread in spreads),
            normal(*shape, dtype=dtype, mean=100, spread=10),
            np.zeros(shape, dtype),
        ]

    for dtype, length, dynamic in (
        *((F32, 12, False), (F64, 12, False), (F16, 12, False)),
        *((F32, 1000, False), (F32, LONG, False), (F32, LONG, True)),
    ):
        x = {"x": runs(2, 4, length, dtype=dtype)}
        last = {"s": normal(length, dtype=dtype), "b": normal(length, dtype=dtype, seed=1)}
        channel = {"s": normal(4, dtype=dtype), "b": normal(4, dtype=dtype, seed=1)}
        how = {"dynamic": dynamic, "cancels": True}
        yield Case("y = LayerNormalization(x, s, b)", x | last, **how)
        yield Case("y = RMSNormalization(x, s)", x | {"s": last["s"]}, opset=23, **how)
        yield Case("y = InstanceNormalization(x, s, b)", x | channel, **how)
        yield Case("y = GroupNormalization<num_groups = 2, stash_type = 11>(x, s, b)", x | channel, **how)
        yield Case("y = MeanVarianceNormalization<axes = [0, 2]>(x)", {"x": x["x"][0]}, **how)
        yield from (Case(f"y = LpNormalization<p = {p}>(x)", x, **how) for p in (1, 2))
        if length == 12:
            statistics = {"m": normal(4, dtype=dtype, seed=2), "v": np.array([0, 1e-4, 1, 900], dtype)}
            yield Case("y = BatchNormalization(x, s, b, m, v)", x, channel | statistics, **how)
    x, weights = {"x": runs(2, 3, 4)}, {"s": normal(3, 4), "b": normal(4)}
    yield Case("y, y1, y2 = LayerNormalization<axis = 1, epsilon = 0.1>(x, s, b)", x, weights, cancels=True)
    yield Case("y = LayerNormalization(x, b)", {"x": with_specials(x["x"][0])}, weights, cancels=True)
    yield Case("y = SimplifiedLayerNormalization(x, b)", x, weights, cancels=True)
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield Case(f"y = com.microsoft.{op}(x, x, b, b)", x, weights, cancels=True)
    for shape in ((3, 2, 5), (2, 2, LONG // 4)):
        feeds = {"x": normal(*shape, mean=100, spread=10), "s": normal(2), "v": np.ones(2, F32)}
        yield Case("y, y1, y2 = BatchNormalization<training_mode = 1>(x, s, s, s, v)", feeds, cancels=True)
    for size in (1, 3, 5):
        yield Case(f"y = LRN<size = {size}, alpha = 0.1, beta = 0.6, bias = 2.0>(x)", {"x": runs(2, 4, 3, 3)})


def _running():
    for dtype in (F32, F64, F16, I32, I64):
        large = normal(4, 6, dtype=dtype, mean={I32: 2**25, I64: 2**55}.get(dtype, 100), spread=999)
        x = [*with_specials(np.abs(normal(4, 6, dtype=dtype))), np.abs(large)]
        for how in ("", "<exclusive = 1>", "<reverse = 1>", "<exclusive = 1, reverse = 1>"):
            yield Case(f"y = CumSum{how}(x, a)", {"x": x}, {"a": I64.type(-1)})
    steep = np.array([1, 1e10, 1, 1], F32)
    yield Case("y = CumSum<exclusive = 1>(x, a)", {"x": steep}, {"a": I32.type(0)}, dynamic=True)
    for dynamic in (False, True):
        yield Case("y = CumSum(x, a)", {"x": far_from_zero(LONG, 2)}, {"a": I64.type(0)}, dynamic)
    for source in (BOOL, U8):
        nodes = "t = Cast<to = 7>(x)  y = CumSum(t, a)"
        yield Case(nodes, {"x": normal(2, 400, dtype=source, mean=40)}, {"a": I64.type(1)})


def _losses():
    for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        for reduction, rows in (("none", 6), ("sum", 6), ("mean", LONG // 3)):
            feeds = {"x": normal(rows, 3, mean=-90, spread=40), "t": np.arange(rows) % 3}
            nodes = f'y = {op}<reduction = "{reduction}", ignore_index = 1>(x, t, w)'
            yield Case(nodes, feeds, {"w": np.array([0.5, 1, 2], F32)}, floor=1)
