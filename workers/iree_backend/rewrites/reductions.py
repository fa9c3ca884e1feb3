"""Reductions and running sums."""

import numpy as np
import onnx_ir as ir

from passes.graph.ops import REDUCTIONS
from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_INT64 = ir.DataType.INT64


def reduced_axes(site: Site) -> list[int] | None:
    """None if they are given at run time."""
    given = site.optional(1)
    if given is not None and site.dims(given) != [0] and site.known(given) is None:
        return None
    listed = site.attribute("axes", ()) if given is None else site.known(given)
    rank = site.rank(site[0])
    axes = sorted({int(axis) % rank for axis in np.ravel(() if listed is None else listed)})
    return axes if axes or site.attribute("noop_with_empty_axes") else list(range(rank))


def _reduction(site: Site) -> Replacement:
    if (axes := reduced_axes(site)) is None:
        return _along_run_time_axes(site, site[1])
    kind = site.node.op_type.removeprefix("Reduce")
    return _reduced(site, kind, site[0], axes, site.attribute("keepdims", 1))


def _reduced(site: Site, kind: str, x: ir.Value, axes: list[int], keepdims: int) -> ir.Value | None:
    """None if the node is fine as it is."""
    op, dtype = site.op, site.dtype(x)

    def plain(kind: str, value: ir.Value, keepdims: int = keepdims) -> ir.Value:
        return site.reduce(f"Reduce{kind}", value, axes, keepdims) if axes else value

    match kind:
        case "L2" | "LogSum" if dtype.is_integer():
            real = _reduced(site, kind, site.cast(x, ir.DataType.DOUBLE), axes, keepdims)
            return None if real is None else site.cast(real, dtype)
        case "L1":
            return plain("Sum", op("Abs", x))
        case "SumSquare":
            return plain("Sum", op("Mul", x, x))
        case "L2":
            return op("Sqrt", plain("Sum", op("Mul", x, x)))
        case "LogSum":
            return op("Log", plain("Sum", x))
        case "LogSumExp":
            top = plain("Max", x, 1)
            shift = op("Where", op("Less", op("Abs", top), np.inf), top, 0)
            total = op("Add", op("Log", plain("Sum", op("Exp", op("Sub", x, shift)), 1)), shift)
            return total if keepdims or not axes else op("Squeeze", total, axes)
        case "Max" | "Min" if dtype == ir.DataType.BOOL:
            return op("Greater", plain(kind, site.cast(x, ir.DataType.INT32)), 0)
    return None if axes else op("Identity", x)


def _along_run_time_axes(site: Site, axes: ir.Value) -> Replacement:
    """Each dim becomes two, a kept one and a reduced one, of which one is 1."""
    op, x, rank = site.op, site[0], site.rank(site[0])
    count, keepdims = site.dims(axes)[0], site.attribute("keepdims", 1)
    if count is None or not rank:
        return None
    column, numbers = op("Unsqueeze", axes, [1]), np.arange(rank)
    named = op("Or", op("Equal", column, numbers), op("Equal", column, numbers - rank))
    chosen = op("Greater", site.reduce("ReduceSum", site.cast(named, _INT64), [0], 0), 0)
    shape = op("Shape", x)
    kept, gone = op("Where", chosen, 1, shape), op("Where", chosen, shape, 1)
    pairs = op("Concat", op("Unsqueeze", kept, [1]), op("Unsqueeze", gone, [1]), axis=1)
    split = op("Reshape", x, op("Reshape", pairs, [2 * rank]), allowzero=1)
    odd, kind = list(range(1, 2 * rank, 2)), site.node.op_type
    result = _reduced(site, kind.removeprefix("Reduce"), split, odd, 0) or site.reduce(kind, split, odd, 0)
    if keepdims:
        return result
    if count == rank:
        return op("Reshape", result, np.zeros(0, np.int64))
    stays = site.cast(op("Not", chosen), _INT64)
    places = site.reduce("ReduceSum", op("Mul", stays, np.tri(rank, k=-1, dtype=np.int64)), [1], 0)
    goes_to = site.cast(op("Equal", places, np.arange(rank - count)[:, None]), _INT64)
    target = site.reduce("ReduceSum", op("Mul", goes_to, op("Mul", stays, shape)), [1], 0)
    return op("Reshape", result, target, allowzero=1)


def _running_sum(site: Site) -> Replacement:
    """IREE leaves an element out by subtracting it again, which loses the smaller ones before it."""
    op, x, axis = site.op, site[0], site.known(site[1])
    if not site.attribute("exclusive") or not site.dtype(x).is_floating_point() or axis is None:
        return None
    rank, is_reversed = site.rank(x), site.attribute("reverse", 0)
    along = int(axis.item()) % rank
    pads = np.zeros(2 * rank, np.int64)
    pads[along + rank * is_reversed] = 1
    sums = op("Pad", op("CumSum", x, site[1], reverse=is_reversed), pads)
    return op("Slice", sums, [is_reversed], op("Add", site.size(x, along), is_reversed), [along])


REWRITES: dict[str, Rewrite] = {**dict.fromkeys(REDUCTIONS, _reduction), "CumSum": _running_sum}
