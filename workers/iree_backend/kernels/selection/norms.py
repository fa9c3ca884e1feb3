"""Reductions, and the norms and softmax that are made of them."""

from collections.abc import Collection

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError, View


def _operand(node: Reading, axes: Collection[int]) -> tuple[Term, Expr]:
    """With the number of elements in each reduction."""
    x = as_float(node.term(0))
    node.require_one_result()
    return x, product(node.shape_of(0)[axis] for axis in axes)


def _standardised(x: Term, count: Expr, epsilon: float) -> Term:
    centred = x - apply("mean", x)
    variance = apply("sum", centred * centred) / Term("size", FLOAT, size=count)
    return centred * (1 / apply("math.sqrt", variance + epsilon))


def _layer_norm(node: Reading) -> View:
    axes = range(len(node.shape))[node.attribute("axis", -1) :]
    y = _standardised(*_operand(node, axes), node.attribute("epsilon", 1e-5)) * node[1]
    return node.planner.compute((y + node[2] if node.has(2) else y).narrowed(node.dtype), node.shape, axes)


def _instance_norm(node: Reading) -> View:
    axes = range(2, len(node.shape))
    scale, bias = (as_float(node.along(position, 1, node.shape)) for position in (1, 2))
    y = _standardised(*_operand(node, axes), node.attribute("epsilon", 1e-5)) * scale + bias
    return node.planner.compute(y.narrowed(node.dtype), node.shape, axes)


def _softmax(node: Reading) -> View:
    axes = [node.attribute("axis", -1) % len(node.shape)]
    x, _ = _operand(node, axes)
    powers = apply("exp", x - apply("top", x))
    return node.planner.compute((powers * (1 / apply("sum", powers))).narrowed(node.dtype), node.shape, axes)


def _reduction(node: Reading) -> View:
    before, op = node.shape_of(0), node.node.op_type
    listed = node.numbers(1) if node.has(1) else node.attribute("axes", ())
    if not before or (not listed and node.attribute("noop_with_empty_axes")):
        raise UnfitError("it reduces nothing")
    axes = {axis % len(before) for axis in listed or range(2 * op.startswith("Global"), len(before))}
    x, _ = _operand(node, axes)
    if x.is_constant:
        raise UnfitError("it runs once")
    total = apply("sum" if op == "ReduceSum" else "mean", x)
    return node.planner.compute(total.narrowed(node.dtype), before, axes, collapses=True).reshaped(node.shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _reduction),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "Softmax": _softmax,
}
