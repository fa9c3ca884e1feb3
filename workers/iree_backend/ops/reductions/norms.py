"""Norms and softmax: as kernels, or as plain reductions, whose sums do not drift as those of IREE's own norms do."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.selection.standardising import standardised
from workers.iree_backend.kernels.writing.terms import Term, apply, load
from workers.iree_backend.kernels.writing.views import UnfitError, View, static
from workers.iree_backend.mlir.elements import BOOL, DOUBLE, FLOAT
from workers.iree_backend.ops.reductions.folds import reduced_operand
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Composite, FunctionBody, Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_LONGEST_FUSED_SOFTMAX = 4096


def _standardised(x: Term, count: Expr, epsilon: float) -> Term:
    centred = x - apply("mean", x)
    variance = apply("sum", centred * centred) / Term("size", FLOAT, size=count)
    return centred * (1 / apply("math.sqrt", variance + epsilon))


def _layer_norm_kernel(site: KernelSite) -> View:
    axes = range(len(site.result_shape))[site.attribute("axis", -1) :]
    y = _standardised(*reduced_operand(site, axes), site.attribute("epsilon", 1e-5)) * site.real(1)
    return site.planner.compute(
        (y + site.real(2) if site.has(2) else y).narrowed(site.result_type), site.result_shape, axes
    )


def _image_norm_kernel(site: KernelSite) -> View | Term:
    """A group norm, or an instance norm. Exporters write the first as the second, on flattened groups."""
    x, (batch, given, *_) = as_float(site.term(0)), site.result_shape
    runs = [run for view in x.views()[:1] for axis in view.axes[2:] for run in axis]
    width = runs[0][0] if len(runs) > 1 and runs[0][1] == ONE else ONE
    shape = (batch, given * width, product(site.result_shape[2:]) // width)
    if site.shape_of(1) != (given,):
        raise UnfitError("it has a scale for each group")
    scale, bias = (as_float(site.along(at, 0, (given, width))).reshaped(shape[1:2]) for at in (1, 2))
    groups, epsilon = site.attribute("num_groups") or static(given)[0], site.attribute("epsilon", 1e-5)
    y = standardised(site.planner, x.reshaped(shape), shape, groups, epsilon, scale, bias)
    view = site.planner.compute(y.narrowed(site.result_type), shape, order=(0, 2, 1)).reshaped(
        site.result_shape
    )
    return view if view.order() else load(view)  # Flattened groups lie in no order that IREE could read.


def _instance_norm_kernel(site: KernelSite) -> View:
    """Or a batch norm that learns its statistics, which is how some networks standardise their weights."""
    is_batch_norm = site.node.op_type == "BatchNormalization"
    if is_batch_norm and not site.attribute("training_mode"):
        raise UnfitError("its statistics are given")
    axes = [*[0] * is_batch_norm, *range(2, len(site.result_shape))]
    scale, bias = (as_float(site.along(position, 1, site.result_shape)) for position in (1, 2))
    y = _standardised(*reduced_operand(site, axes), site.attribute("epsilon", 1e-5)) * scale + bias
    return site.planner.compute(y.narrowed(site.result_type), site.result_shape, axes)


def _softmax_kernel(site: KernelSite) -> View:
    axes = [site.attribute("axis", -1) % len(site.result_shape)]
    x, _ = reduced_operand(site, axes)
    powers = apply("exp", x - apply("top", x))
    return site.planner.compute(
        (powers * (1 / apply("sum", powers))).narrowed(site.result_type), site.result_shape, axes
    )


def _lp_norm_kernel(site: KernelSite) -> View:
    axes = [site.attribute("axis", -1) % len(site.result_shape)]
    x, _ = reduced_operand(site, axes)
    site.require_kernel_before(x)
    is_euclidean = site.attribute("p", 2) == 2
    norm = apply("math.sqrt", apply("sum", x * x)) if is_euclidean else apply("sum", apply("math.absf", x))
    y = x / apply("select", apply("oeq", norm, 0, result=BOOL), np.inf, norm)
    return site.planner.compute(y.narrowed(site.result_type), site.result_shape, axes)


def _batch_norm_term(site: KernelSite) -> Term:
    if site.attribute("training_mode") or len(site.result_shape) < 2:
        raise UnfitError("it learns its statistics")
    scale, bias, mean, variance = (
        as_float(site.along(position, 1, site.result_shape)) for position in range(1, 5)
    )
    factor = scale / apply("math.sqrt", variance + site.attribute("epsilon", 1e-5))
    return (site.real(0) - mean) * site.planner.at_load(factor) + bias


def _moments(site: RewriteSite, x: ir.Value, axes: Sequence[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, each element's distance from it, and the variance."""
    mean = site.reduce("ReduceMean", x, axes)
    nearly = site.op("Sub", x, mean)
    # Equal numbers may still lie a rounding from their mean, which a small epsilon would magnify.
    centred = site.op("Sub", nearly, site.reduce("ReduceMean", nearly, axes))
    return mean, centred, site.reduce("ReduceMean", site.op("Mul", centred, centred), axes)


def _inverse_spread(site: RewriteSite, variance: ir.Value) -> ir.Value:
    return site.op("Reciprocal", site.op("Sqrt", site.op("Add", variance, site.attribute("epsilon", 1e-5))))


def _scaled(site: RewriteSite, normal: ir.Value, *, by_channel: bool) -> ir.Value:
    for kind, weight in (("Mul", site[1]), ("Add", site.optional(2))):
        if weight is not None:
            wide = site.cast(weight, site.dtype(normal))
            normal = site.op(kind, normal, site.along(wide, 1, site.rank(normal)) if by_channel else wide)
    return site.cast(normal, site.dtype(site[0]))


def _layer_norm(site: RewriteSite) -> Replacement:
    rank = site.rank(site[0])
    mean, centred, variance = _moments(
        site, site.widened(site[0]), range(site.attribute("axis", -1) % rank, rank)
    )
    inverse, stashed = _inverse_spread(site, variance), ir.DataType(site.attribute("stash_type", 1))
    y = _scaled(site, site.op("Mul", centred, inverse), by_channel=False)
    return y, site.cast(mean, stashed), site.cast(inverse, stashed)


def _instance_norm(site: RewriteSite) -> Replacement:
    _, centred, variance = _moments(site, site.widened(site[0]), range(2, site.rank(site[0])))
    return _scaled(site, site.op("Mul", centred, _inverse_spread(site, variance)), by_channel=True)


def _group_norm(site: RewriteSite) -> Replacement:
    op, x, groups = site.op, site.widened(site[0]), site.attribute("num_groups")
    rank, channels = site.rank(x), site.dims(x)[1]
    if channels is None or site.dims(site[1]) != [channels]:
        raise UnfitError("it has no scale for each of a static number of channels")
    sizes = [site.size(x, axis) for axis in range(rank)]
    split = op("Reshape", x, op("Concat", sizes[0], [groups, channels // groups], *sizes[2:], axis=0))
    _, centred, variance = _moments(site, split, range(2, rank + 1))
    normal = op("Reshape", op("Mul", centred, _inverse_spread(site, variance)), op("Concat", *sizes, axis=0))
    return _scaled(site, normal, by_channel=True)


def _batch_norm(site: RewriteSite) -> Replacement:
    if not site.attribute("training_mode"):
        raise UnfitError("it learns no statistics")
    op, momentum = site.op, site.attribute("momentum", 0.9)
    axes = [0, *range(2, site.rank(site[0]))]
    mean, centred, variance = _moments(site, site.widened(site[0]), axes)

    def running(old: ir.Value, new: ir.Value) -> ir.Value:
        share = op("Mul", site.cast(op("Squeeze", new, axes), site.dtype(old)), 1 - momentum)
        return op("Add", op("Mul", old, momentum), share)

    y = _scaled(site, op("Mul", centred, _inverse_spread(site, variance)), by_channel=True)
    return y, running(site[3], mean), running(site[4], variance)


def _mean_variance_norm(site: RewriteSite) -> Replacement:
    """The standard's body takes the variance as a difference of squares, which cancels."""
    _, centred, variance = _moments(site, site.widened(site[0]), site.attribute("axes", (0, 2, 3)))
    spread = site.op("Add", site.op("Sqrt", variance), 1e-9)
    return site.cast(site.op("Div", centred, spread), site.dtype(site[0]))


def _lp_norm(site: RewriteSite) -> Replacement:
    """IREE divides by a norm of 0."""
    op, x = site.op, site[0]
    norm = site.reduce(f"ReduceL{site.attribute('p', 2)}", x, [site.attribute("axis", -1)])
    return op("Div", x, op("Where", op("Equal", norm, 0), np.inf, norm))


def _softmax(site: RewriteSite) -> Replacement:
    """IREE's softmax is one fast kernel, so it keeps short rows, and attention's rows of unknown length."""
    op, axes, is_plain = site.op, [site.attribute("axis", -1)], site.node.op_type == "Softmax"
    length = site.dims(site[0])[axes[0]]
    if is_plain and (_weighs_a_product(site.result) if length is None else length <= _LONGEST_FUSED_SOFTMAX):
        raise UnfitError("IREE's own softmax is faster on these rows")
    x = site.widened(site[0])
    shifted = op("Sub", x, site.reduce("ReduceMax", x, axes))
    grown = op("Exp", shifted)
    total = site.reduce("ReduceSum", grown, axes)
    if not is_plain and site.dtype(x) == DOUBLE:
        total = op("Where", op("Equal", total, total), total, 1)  # Beside +inf, onnxruntime gives -inf.
    y = op("Div", grown, total) if is_plain else op("Sub", shifted, op("Log", total))
    return site.cast(y, site.dtype(site[0]))


def _weighs_a_product(value: ir.Value) -> bool:
    return any(
        node.op_type in ("Einsum", "MatMul")
        or (node.op_type in ("Cast", "Identity", "Where") and _weighs_a_product(node.outputs[0]))
        for node in value.consumers()
    )


def _root_mean_square_norm(
    site: RewriteSite, x: ir.Value, scale: ir.Value, axis: int, epsilon: float
) -> ir.Value:
    op, wide, rank = site.op, site.widened(x), site.rank(x)
    mean = site.reduce("ReduceMean", op("Mul", wide, wide), range(axis % rank, rank))
    normal = op("Div", wide, op("Sqrt", op("Add", mean, epsilon)))
    return site.cast(op("Mul", normal, site.cast(scale, site.dtype(wide))), site.dtype(scale))


def _simplified_norm(site: RewriteSite) -> Replacement:
    if site.wants(1):
        raise UnfitError("its statistics are read")
    axis, epsilon = site.attribute("axis", -1), site.attribute("epsilon", 1e-5)
    return _root_mean_square_norm(site, site[0], site[1], axis, epsilon)


def _gated_norm(site: RewriteSite) -> Replacement:
    op, (*leading, width), (size,) = site.op, site.dims(site[0]), site.dims(site[1])
    assert width and size
    kept, gate = [0] * len(leading), op("Sigmoid", site[2])
    gate = gate if site.attribute("activation") == "sigmoid" else op("Mul", gate, site[2])
    heads = op("Reshape", site[0], [*kept, width // size, size])
    normal = _root_mean_square_norm(site, heads, site[1], -1, site.attribute("epsilon", 1e-5))
    return op("Mul", op("Reshape", normal, [*kept, width]), gate)


def _gated_norm_refusal(site: Site) -> str | None:
    sizes = [*site.dims_at(0)[-1:], *site.dims_at(1)]
    return first_lacking(site, {"a head size that is 0, or not static": not all(sizes)})


def _skip_norm(site: RewriteSite) -> Replacement:
    if site.wants(1) or site.wants(2):
        raise UnfitError("its statistics are read")
    simplified, epsilon = "Simplified" in site.node.op_type, site.attribute("epsilon", 1e-12)
    total = site.biased(site.op("Add", site[0], site[1]), 3 if simplified else 4)
    if simplified:
        normal = _root_mean_square_norm(site, total, site[2], -1, epsilon)
    else:
        normal = site.biased(site.op("LayerNormalization", total, site[2], axis=-1, epsilon=epsilon), 3)
    return normal, None, None, total


ENTRIES = {
    "BatchNormalization": Entry(
        AsTerm(_batch_norm_term), ByKernel(_instance_norm_kernel), Rewrite(_batch_norm), Iree()
    ),
    "GroupNormalization": Entry(ByKernel(_image_norm_kernel), Rewrite(_group_norm), Iree()),
    "InstanceNormalization": Entry(
        ByKernel(_image_norm_kernel), ByKernel(_instance_norm_kernel), Rewrite(_instance_norm)
    ),
    "LRN": Entry(Iree()),
    "LayerNormalization": Entry(ByKernel(_layer_norm_kernel), Rewrite(_layer_norm)),
    "LogSoftmax": Entry(Rewrite(_softmax)),
    "LpNormalization": Entry(ByKernel(_lp_norm_kernel), Rewrite(_lp_norm)),
    "MeanVarianceNormalization": Entry(Rewrite(_mean_variance_norm)),
    "NegativeLogLikelihoodLoss": Entry(FunctionBody(), Iree()),
    "RMSNormalization": Entry(Composite(_simplified_norm), Iree()),
    "SimplifiedLayerNormalization": Entry(Composite(_simplified_norm), Iree()),
    "Softmax": Entry(ByKernel(_softmax_kernel), Rewrite(_softmax), Iree()),
    "SoftmaxCrossEntropyLoss": Entry(FunctionBody(), Iree()),
    "com.microsoft::GatedRMSNorm": Entry(Composite(_gated_norm), refusal=_gated_norm_refusal),
    "com.microsoft::SkipLayerNormalization": Entry(Composite(_skip_norm), Iree()),
    "com.microsoft::SkipSimplifiedLayerNormalization": Entry(Composite(_skip_norm), Iree()),
}
