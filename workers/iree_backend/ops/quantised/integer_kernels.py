"""The kernels and terms of 8-bit ops, in onnxruntime's order of operations, so that ties round the same way."""

from collections.abc import Callable

from passes.ops import Trait, record_of
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.quantisation import BYTES, Quantised, requantised
from workers.iree_backend.kernels.selection.sums import sums_of_integers
from workers.iree_backend.kernels.writing.terms import Term, apply, load, number
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import BOOL, FLOAT, INT32
from workers.iree_backend.ways.kernels import KernelSite, as_float


def _scale_and_zero(site: KernelSite) -> tuple[Term, Term]:
    scale, zero = (site.along(position, site.attribute("axis", 1), site.result_shape) for position in (1, 2))
    if site.attribute("block_size") or scale.dtype != FLOAT or site.attribute("precision", FLOAT) != FLOAT:
        raise UnfitError("it is in blocks, or not in float32")
    return scale, zero.cast(FLOAT)


def quantise(site: KernelSite) -> View:
    scale, zero = _scale_and_zero(site)
    if site.real(0).is_constant:
        raise UnfitError("it runs once")
    # A division takes as long as a shallow sum, whose order already decides how its ties round.
    is_of_sums = (maker := site[0].producer()) is not None and record_of(maker).has(Trait.CONVOLVES)
    steps = site.real(0) * (1 / scale) if is_of_sums else site.real(0) / scale
    return site.computed(requantised(steps, zero, site.result_type))


def dequantise(site: KernelSite) -> Term:
    scale, zero = _scale_and_zero(site)
    if site.term(0).dtype not in (*BYTES, INT32) or site.result_type != FLOAT:
        raise UnfitError("no kernel has this type")
    return apply("dequantise", Quantised(site.term(0), zero).centred, scale)


def quantise_dynamically(site: KernelSite) -> list[View]:
    """Each row's range comes from the kernel that made the row, if it can. One small kernel then joins them."""
    planner, shape, x = site.planner, site.result_shape, as_float(site.term(0))
    ends = []
    for op in ("least", "greatest"):
        end = planner.compute(apply(op, x), shape, [len(shape) - 1], collapses=True)
        if any(size != ONE for size in end.shape):
            end = planner.compute(apply(op, load(end)), end.shape, range(len(shape)), collapses=True)
        ends.append(load(end.reshaped(())))
    low, high = apply("below", ends[0], 0), apply("above", ends[1], 0)
    scale = planner.compute(apply("select", apply("oeq", low, high, result=BOOL), 1, (high - low) / 255), ())
    zero = planner.compute(requantised(0 - low / load(scale), number(0), site.result_type), ())
    stored = requantised(x / load(scale.broadcast(shape)), load(zero.broadcast(shape)), site.result_type)
    return [site.computed(stored), scale, zero]


def _operands(
    site: KernelSite, shape: Geometry, x: tuple[int, int], w: tuple[int, int]
) -> tuple[Quantised, Quantised]:
    """Given the positions of each operand and of its zero point."""
    if not {site.term(x[0]).dtype, site.term(w[0]).dtype} <= set(BYTES) or not _is_scalar(site, x[1]):
        raise UnfitError("the operands are not bytes, or the rows have zero points of their own")
    column_axis = 0 if shape.slides else -1
    zero = site.along(w[1], column_axis, site.shape_of(w[0])).cast(FLOAT)
    if not zero.is_constant:
        raise UnfitError("the weights' zero point is not a weight")
    return (
        Quantised(shape.source(site.term(x[0])), site.along(x[1], 0, shape.source_shape).cast(FLOAT)),
        Quantised(shape.weights(site.term(w[0])), shape.weights(zero)),
    )


def _is_scalar(site: KernelSite, position: int) -> bool:
    return not site.has(position) or product(site.shape_of(position)) == ONE


def integer_product(site: KernelSite, geometry: Callable[[KernelSite, int], Geometry]) -> View:
    shape = geometry(site, 1)
    return site.computed(sums_of_integers(site.planner, shape, *_operands(site, shape, (0, 2), (1, 3))))


def requantised_product(site: KernelSite, geometry: Callable[[KernelSite, int], Geometry]) -> View:
    shape = geometry(site, 3)
    if not all(_is_scalar(site, position) for position in (1, 6, 7)) or site.term(1).dtype != FLOAT:
        raise UnfitError("the rows have scales of their own, or they are not float32")
    total = sums_of_integers(site.planner, shape, *_operands(site, shape, (0, 2), (3, 5)))
    x_scale, w_scale, y_scale, zero, bias = (
        site.along(at, shape.channel_axis, site.result_shape) for at in (1, 4, 6, 7, 8)
    )
    total = total + bias if site.has(8) else total
    return site.computed(
        requantised(total.cast(FLOAT) * (x_scale * w_scale / y_scale), zero, site.result_type)
    )
