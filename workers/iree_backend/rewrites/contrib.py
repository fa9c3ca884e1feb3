"""onnxruntime's own fused ops, as the standard ops that they stand for."""

import math

import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site


def _biased(site: Site, value: ir.Value, position: int) -> ir.Value:
    bias = site.optional(position)
    return value if bias is None else site.op("Add", value, bias)


def gelu(site: Site, x: ir.Value, *, approximate: bool) -> ir.Value:
    op, wide = site.op, site.widened(x)
    if approximate:
        cubic = op("Mul", wide, op("Add", op("Mul", op("Mul", wide, wide), 0.044715), 1))
        step = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = op("Erf", op("Mul", wide, math.sqrt(0.5)))
    return site.cast(op("Mul", op("Mul", wide, 0.5), op("Add", step, 1)), site.dtype(x))


def root_mean_square_norm(site: Site, x: ir.Value, scale: ir.Value, axis: int, epsilon: float) -> ir.Value:
    op, wide, rank = site.op, site.widened(x), site.rank(x)
    mean = site.reduce("ReduceMean", op("Mul", wide, wide), range(axis % rank, rank))
    normal = op("Div", wide, op("Sqrt", op("Add", mean, epsilon)))
    return site.cast(op("Mul", normal, site.cast(scale, site.dtype(wide))), site.dtype(scale))


def _simplified_norm(site: Site) -> Replacement:
    if site.wants(1):
        return None
    axis, epsilon = site.attribute("axis", -1), site.attribute("epsilon", 1e-5)
    return root_mean_square_norm(site, site[0], site[1], axis, epsilon)


def _skip_norm(site: Site) -> Replacement:
    if site.wants(1) or site.wants(2):
        return None
    simplified, epsilon = "Simplified" in site.node.op_type, site.attribute("epsilon", 1e-12)
    total = _biased(site, site.op("Add", site[0], site[1]), 3 if simplified else 4)
    if simplified:
        normal = root_mean_square_norm(site, total, site[2], -1, epsilon)
    else:
        normal = _biased(site, site.op("LayerNormalization", total, site[2], axis=-1, epsilon=epsilon), 3)
    return normal, None, None, total


def _quick_gelu(site: Site) -> Replacement:
    gate = site.op("Sigmoid", site.op("Mul", site[0], site.attribute("alpha", 1.702)))
    return site.op("Mul", site[0], gate)


def _fused_matmul(site: Site) -> Replacement:
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        return None

    def operand(position: int, flag: str) -> ir.Value:
        rank = site.rank(site[position])
        if rank < 2 or not site.attribute(flag):
            return site[position]
        return site.op("Transpose", site[position], perm=[*range(rank - 2), rank - 1, rank - 2])

    product, alpha = site.op("MatMul", operand(0, "transA"), operand(1, "transB")), site.attribute("alpha", 1)
    return product if alpha == 1 else site.op("Mul", product, alpha)


REWRITES: dict[str, Rewrite] = {
    "RMSNormalization": _simplified_norm,
    "SimplifiedLayerNormalization": _simplified_norm,
    "com.microsoft::BiasGelu": lambda site: gelu(site, _biased(site, site[0], 1), approximate=False),
    "com.microsoft::FastGelu": lambda site: gelu(site, _biased(site, site[0], 1), approximate=True),
    "com.microsoft::FusedMatMul": _fused_matmul,
    "com.microsoft::Gelu": lambda site: gelu(site, site[0], approximate=False),
    "com.microsoft::QuickGelu": _quick_gelu,
    "com.microsoft::SkipLayerNormalization": _skip_norm,
    "com.microsoft::SkipSimplifiedLayerNormalization": _skip_norm,
}
