"""Reductions and running sums."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.elements import BOOL, DOUBLE, FLOAT, INT32, INT64
from workers.iree_backend.mlir.loops import RankedTensor
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.axes import around, read_axes
from workers.iree_backend.ways.entry import Entry, Objection, never
from workers.iree_backend.ways.generated import CodeSite, Iree, Loops
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import by_data, on_sizes
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened
from workers.iree_backend.ways.rewrites import Composite, Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site


def reduced_operand(site: KernelSite, axes: Collection[int]) -> tuple[Term, Expr]:
    """With the number of elements in each reduction."""
    x = as_float(site.term(0))
    site.require_one_result()
    return x, product(site.shape_of(0)[axis] for axis in axes)


def mean_or_sum(site: KernelSite) -> View:
    before, op = site.shape_of(0), site.node.op_type
    listed = site.numbers(1) if site.has(1) else site.attribute("axes", ())
    if not before or (not listed and site.attribute("noop_with_empty_axes")):
        raise UnfitError("it reduces nothing")
    axes = {axis % len(before) for axis in listed or range(2 * op.startswith("Global"), len(before))}
    x, _ = reduced_operand(site, axes)
    total = apply("sum" if op == "ReduceSum" else "mean", x)
    return site.planner.compute(total.narrowed(site.result_type), before, axes, collapses=True).reshaped(
        site.result_shape
    )


def _reduced_axes(site: Site) -> list[int] | None:
    """None if they are given at run time."""
    given = site.optional(1)
    if given is not None and site.dims(given) != [0] and site.known(given) is None:
        return None
    listed = site.attribute("axes", ()) if given is None else site.known(given)
    rank = site.rank(site[0])
    axes = sorted({int(axis) % rank for axis in np.ravel(() if listed is None else listed)})
    return axes if axes or site.attribute("noop_with_empty_axes") else list(range(rank))


def _as_plain_reduction(site: RewriteSite) -> Replacement:
    if (axes := _reduced_axes(site)) is None:
        return _along_run_time_axes(site, site[1])
    kind = site.node.op_type.removeprefix("Reduce")
    if (result := _reduced(site, kind, site[0], axes, site.attribute("keepdims", 1))) is None:
        raise UnfitError("it is a plain reduction already")
    return result


def _reduced(site: RewriteSite, kind: str, x: ir.Value, axes: list[int], keepdims: int) -> ir.Value | None:
    """None if the node is fine as it is."""
    op, dtype = site.op, site.dtype(x)

    def plain(kind: str, value: ir.Value, keepdims: int = keepdims) -> ir.Value:
        return site.reduce(f"Reduce{kind}", value, axes, keepdims) if axes else value

    match kind:
        case "L2" | "LogSum" if dtype.is_integer():
            real = _reduced(site, kind, site.cast(x, DOUBLE), axes, keepdims)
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
        case "Max" | "Min" if dtype == BOOL:
            return op("Greater", plain(kind, site.cast(x, INT32)), 0)
    return None if axes else op("Identity", x)


def _along_run_time_axes(site: RewriteSite, axes: ir.Value) -> Replacement:
    """Each dim becomes two, a kept one and a reduced one, of which one is 1."""
    op, x, rank = site.op, site[0], site.rank(site[0])
    count, keepdims = site.dims(axes)[0], site.attribute("keepdims", 1)
    if count is None or not rank:
        raise UnfitError("the number of its axes is not known, or it reduces a scalar")
    column, numbers = op("Unsqueeze", axes, [1]), np.arange(rank)
    named = op("Or", op("Equal", column, numbers), op("Equal", column, numbers - rank))
    chosen = op("Greater", site.reduce("ReduceSum", site.cast(named, INT64), [0], 0), 0)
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
    stays = site.cast(op("Not", chosen), INT64)
    places = site.reduce("ReduceSum", op("Mul", stays, np.tri(rank, k=-1, dtype=np.int64)), [1], 0)
    goes_to = site.cast(op("Equal", places, np.arange(rank - count)[:, None]), INT64)
    target = site.reduce("ReduceSum", op("Mul", goes_to, op("Mul", stays, shape)), [1], 0)
    return op("Reshape", result, target, allowzero=1)


def _shifted_sum(site: RewriteSite) -> Replacement:
    """IREE leaves an element out by subtracting it again, which loses the smaller ones before it."""
    op, x, axis = site.op, site[0], site.known(site[1])
    if not site.attribute("exclusive") or not site.dtype(x).is_floating_point() or axis is None:
        raise UnfitError("IREE's own sum loses nothing here")
    rank, is_reversed = site.rank(x), site.attribute("reverse", 0)
    along = int(axis.item()) % rank
    pads = np.zeros(2 * rank, np.int64)
    pads[along + rank * is_reversed] = 1
    sums = op("Pad", op("CumSum", x, site[1], reverse=is_reversed), pads)
    return op("Slice", sums, [is_reversed], op("Add", site.size(x, along), is_reversed), [along])


def _folded(site: CodeSite, step: Callable[[Value, Value], Value]) -> RankedTensor:
    block, x = site.block, site.tensor(0)
    op, axes = site.node.op_type, _reduced_axes(site) or []
    running = FLOAT if x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else x.dtype
    # A float32 sum drifts: once it is large, each term is rounded in the same direction.
    if running == FLOAT and step is operator.add and site.has_doubles:
        running = DOUBLE
    elif op == "ReduceMean" and running.is_integer():
        running = INT64 if running.is_signed() else ir.DataType.UINT64
    start = block.constant(_neutral(op, running), running)
    total = loops.folded(block, x, axes, start, lambda element, so_far: step(element.to(running), so_far))
    count = _count(block, [x.sizes[axis] for axis in axes]) if op == "ReduceMean" else None

    def finished(element: Value) -> Value:
        if count is None:
            return element
        # onnxruntime's mean of nothing is 0.
        return element / count.maximum(1).to(running)

    keeps = site.attribute("keepdims", 1)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.sizes)] if keeps else total.sizes
    along = [axis for axis in range(len(sizes)) if not (keeps and axis in axes)]
    return loops.mapped(block, [(total, along)], x.dtype, sizes, finished)


def _neutral(op: str, dtype: ir.DataType) -> float:
    least, most = (-math.inf, math.inf) if dtype.is_floating_point() else (int(dtype.min), int(dtype.max))
    return {"ReduceMax": least, "ReduceMin": most, "ReduceProd": 1}.get(op, 0)


def _count(block: Block, sizes: Sequence[Index]) -> Value:
    count = block.constant(math.prod(size for size in sizes if isinstance(size, int)), INT64)
    for size in sizes:
        if isinstance(size, Value):
            count = count * size.to(INT64)
    return count


def _has_no_axes(site: Site) -> str | None:
    return None if _reduced_axes(site) else "it has no axes, or the data give them"


def _fold(step: Callable[[Value, Value], Value], unless: Objection = never) -> Loops:
    return Loops(partial(_folded, step=step), unless=lambda site: unless(site) or _has_no_axes(site))


def _running(w: NodeWriter) -> Array:
    x, is_sum = w[0], w.site.node.op_type == "CumSum"
    (axis,) = read_axes(w, 1, len(x.shape))
    y, (before, length, after) = w.result(x.shape), around(w, x.shape, axis)
    with w.kernel(before * after, length) as line:
        start = line / after * length * after + line % after
        so_far = w.variable(widened(w.block.constant(0 if is_sum else 1, x.dtype)))
        with w.loop(length) as turn:
            place = start + (length - 1 - turn if w.site.attribute("reverse") else turn) * after
            old, term = so_far.get(), widened(x[place])
            so_far.set(old + term if is_sum else old * term)
            y[place] = old if w.site.attribute("exclusive") else so_far.get()
    return y


def _on_integers(site: Site) -> str | None:
    is_integer = site.dtype(site[0]).is_integer()
    return "onnxruntime rounds each term of ReduceLogSumExp on integers" if is_integer else None


_PLAINER = Rewrite(_as_plain_reduction)
ENTRIES = {
    "CumProd": Entry(Procedure(_running)),
    "CumSum": Entry(Rewrite(_shifted_sum, unless=by_data(1)), Iree(unless=by_data(1)), Procedure(_running)),
    **dict.fromkeys(
        ("ReduceL1", "ReduceL2", "ReduceSumSquare"), Entry(Composite(_as_plain_reduction), Iree())
    ),
    "ReduceLogSum": Entry(_PLAINER, Iree()),
    "ReduceLogSumExp": Entry(_PLAINER, Iree(), refusal=_on_integers),
    "ReduceMax": Entry(_PLAINER, _fold(Value.maximum), Iree(), takes_old_opsets=True),
    "ReduceMin": Entry(_PLAINER, _fold(Value.minimum), Iree(), takes_old_opsets=True),
    "ReduceProd": Entry(_PLAINER, _fold(operator.mul, unless=on_sizes), Iree(), takes_old_opsets=True),
    **dict.fromkeys(
        ("ReduceMean", "ReduceSum"),
        Entry(ByKernel(mean_or_sum), _PLAINER, _fold(operator.add), Iree(), takes_old_opsets=True),
    ),
}
