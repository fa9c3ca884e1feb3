"""Norms and softmax, as plain reductions, whose sums do not drift as those inside IREE's own lowering do."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_LONGEST_FUSED_SOFTMAX = 4096


def _moments(site: Site, x: ir.Value, axes: Sequence[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, each element's distance from it, and the variance."""
    mean = site.reduce("ReduceMean", x, axes)
    nearly = site.op("Sub", x, mean)
    # Equal numbers may still lie a rounding from their mean, which a small epsilon would magnify.
    centred = site.op("Sub", nearly, site.reduce("ReduceMean", nearly, axes))
    return mean, centred, site.reduce("ReduceMean", site.op("Mul", centred, centred), axes)


def _inverse_spread(site: Site, variance: ir.Value) -> ir.Value:
    return site.op("Reciprocal", site.op("Sqrt", site.op("Add", variance, site.attribute("epsilon", 1e-5))))


def _scaled(site: Site, normal: ir.Value, *, by_channel: bool) -> ir.Value:
    for kind, weight in (("Mul", site[1]), ("Add", site.optional(2))):
        if weight is not None:
            wide = site.cast(weight, site.dtype(normal))
            normal = site.op(kind, normal, site.along(wide, 1, site.rank(normal)) if by_channel else wide)
    return site.cast(normal, site.dtype(site[0]))


def _layer_norm(site: Site) -> Replacement:
    rank = site.rank(site[0])
    mean, centred, variance = _moments(
        site, site.widened(site[0]), range(site.attribute("axis", -1) % rank, rank)
    )
    inverse, stashed = _inverse_spread(site, variance), ir.DataType(site.attribute("stash_type", 1))
    y = _scaled(site, site.op("Mul", centred, inverse), by_channel=False)
    return y, site.cast(mean, stashed), site.cast(inverse, stashed)


def _instance_norm(site: Site) -> Replacement:
    _, centred, variance = _moments(site, site.widened(site[0]), range(2, site.rank(site[0])))
    return _scaled(site, site.op("Mul", centred, _inverse_spread(site, variance)), by_channel=True)


def _group_norm(site: Site) -> Replacement:
    op, x, groups = site.op, site.widened(site[0]), site.attribute("num_groups")
    rank, channels = site.rank(x), site.dims(x)[1]
    if channels is None or site.dims(site[1]) != [channels]:
        return None
    sizes = [site.size(x, axis) for axis in range(rank)]
    split = op("Reshape", x, op("Concat", sizes[0], [groups, channels // groups], *sizes[2:], axis=0))
    _, centred, variance = _moments(site, split, range(2, rank + 1))
    normal = op("Reshape", op("Mul", centred, _inverse_spread(site, variance)), op("Concat", *sizes, axis=0))
    return _scaled(site, normal, by_channel=True)


def _batch_norm(site: Site) -> Replacement:
    if not site.attribute("training_mode"):
        return None
    op, momentum = site.op, site.attribute("momentum", 0.9)
    axes = [0, *range(2, site.rank(site[0]))]
    mean, centred, variance = _moments(site, site.widened(site[0]), axes)

    def running(old: ir.Value, new: ir.Value) -> ir.Value:
        share = op("Mul", site.cast(op("Squeeze", new, axes), site.dtype(old)), 1 - momentum)
        return op("Add", op("Mul", old, momentum), share)

    y = _scaled(site, op("Mul", centred, _inverse_spread(site, variance)), by_channel=True)
    return y, running(site[3], mean), running(site[4], variance)


def _mean_variance_norm(site: Site) -> Replacement:
    """The standard's body takes the variance as a difference of squares, which cancels."""
    _, centred, variance = _moments(site, site.widened(site[0]), site.attribute("axes", (0, 2, 3)))
    spread = site.op("Add", site.op("Sqrt", variance), 1e-9)
    return site.cast(site.op("Div", centred, spread), site.dtype(site[0]))


def _lp_norm(site: Site) -> Replacement:
    """IREE divides by a norm of 0."""
    op, x = site.op, site[0]
    norm = site.reduce(f"ReduceL{site.attribute('p', 2)}", x, [site.attribute("axis", -1)])
    return op("Div", x, op("Where", op("Equal", norm, 0), np.inf, norm))


def _softmax(site: Site) -> Replacement:
    """IREE's softmax is one fast kernel, so it keeps short rows, and attention's rows of unknown length."""
    op, axes, is_plain = site.op, [site.attribute("axis", -1)], site.node.op_type == "Softmax"
    length = site.dims(site[0])[axes[0]]
    if is_plain and (
        _weighs_a_product(site.node.outputs[0]) if length is None else length <= _LONGEST_FUSED_SOFTMAX
    ):
        return None
    x = site.widened(site[0])
    shifted = op("Sub", x, site.reduce("ReduceMax", x, axes))
    grown = op("Exp", shifted)
    total = site.reduce("ReduceSum", grown, axes)
    if not is_plain and site.dtype(x) == ir.DataType.DOUBLE:
        total = op("Where", op("Equal", total, total), total, 1)  # Beside +inf, onnxruntime gives -inf.
    y = op("Div", grown, total) if is_plain else op("Sub", shifted, op("Log", total))
    return site.cast(y, site.dtype(site[0]))


def _weighs_a_product(value: ir.Value) -> bool:
    return any(
        node.op_type in ("Einsum", "MatMul")
        or (node.op_type in ("Cast", "Identity", "Where") and _weighs_a_product(node.outputs[0]))
        for node in value.consumers()
    )


REWRITES: dict[str, Rewrite] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
}
