"""The sums of a geometry, in floats or in integers: as a product's kernels, or as a kernel that slides a window."""

import contextlib

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.cpus import FLOATS, HALF_WEIGHTS
from workers.iree_backend.kernels.families.packing import Panels
from workers.iree_backend.kernels.families.stencil import Combining
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.families.window import SLAB, Window
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.multiplying import Factors, multiplied, packed
from workers.iree_backend.kernels.selection.narrowing import narrowed_product
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.kernels.selection.quantisation import BYTES, Quantised
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT, INT32

_MOST_BYTE_PRODUCTS = (1 << 31) // 255**2
_MOST_BYTE_PRODUCTS_IN_A_FLOAT = (1 << 24) // 255**2


def sums_of_floats(planner: KernelPlanner, shape: Geometry, x: Term, weights: Term) -> Term:
    """Both operands have the node's own axes."""
    x, weights = shape.source(x), shape.weights(weights)
    in_integers = _dequantised_product(planner, shape, x, weights) or narrowed_product(
        planner, shape, x, weights
    )
    return in_integers or _product_of_floats(planner, shape, x, weights)


def _product_of_floats(planner: KernelPlanner, shape: Geometry, x: Term, weights: Term) -> Term:
    if _is_narrow(shape, planner.cpu.lanes):
        with contextlib.suppress(UnfitError):
            return over_windows(planner, shape, "product", x, weights)
    narrow, is_half = (
        planner.cpu.bfloats,
        weights.op == "cast" and weights.operands[0].dtype == HALF_WEIGHTS.weights,
    )
    # With an odd depth, the last word would reach into the next row, where a NaN may lie.
    if narrow and planner.precision == "bf16" and shape.depth % narrow.group == 0:
        operands = Factors(narrow, x.cast(narrow.activations), weights.cast(narrow.weights))
    else:
        operands = Factors(HALF_WEIGHTS, x, weights.operands[0]) if is_half else Factors(FLOATS, x, weights)
    return multiplied(planner, shape, operands)


def _dequantised_product(planner: KernelPlanner, shape: Geometry, x: Term, weights: Term) -> Term | None:
    """In integers, where both operands are dequantised and their scales can be taken out of the sum."""
    left, right = Quantised.behind(x), Quantised.behind(weights)
    if not left or not right or shape.products > _MOST_BYTE_PRODUCTS:
        return None
    summed = range(1, len(shape.filters) + 2)
    if not all(
        each.is_even_along(*range(len(shape.source_shape))) for each in (left[0].zero, left[1])
    ) or not all(each.is_even_along(*summed) for each in (right[0].zero, right[1])):
        return None
    total = sums_of_integers(planner, shape, left[0], right[0])
    return total.cast(FLOAT) * (_spread(left[1].corner([]), shape) * _spread(right[1].corner([0, -1]), shape))


def _spread(term: Term, shape: Geometry) -> Term:
    """From a scalar, or one value for each channel, to the node's result."""

    def spread(view: View) -> View:
        return shape.result(view.reshaped([product(view.shape)]).broadcast(shape.result_shape))

    return term.mapped(spread)


def sums_of_integers(planner: KernelPlanner, shape: Geometry, x: Quantised, weights: Quantised) -> Term:
    dot = planner.cpu.integers
    is_exact = shape.products <= _MOST_BYTE_PRODUCTS_IN_A_FLOAT
    if _is_narrow(shape, planner.cpu.lanes) and shape.depth < planner.cpu.lanes and is_exact:
        with contextlib.suppress(UnfitError):
            return over_windows(planner, shape, "product", x.centred, weights.centred).narrowed(INT32)
    if dot.activations in BYTES:
        (source, zero), (stored, own_zero) = x.stored_as(dot.activations), weights.stored_as(dot.weights)
        operands = Factors(dot, source, stored, (zero.corner([]), own_zero))
    else:
        operands = Factors(dot, x.centred.narrowed(dot.activations), weights.centred.narrowed(dot.weights))
    return multiplied(planner, shape, operands)


def _is_narrow(shape: Geometry, lanes: int) -> bool:
    """Whether its groups are too narrow for a product's tiles, and fit a window's vectors."""
    depth = shape.depth
    fits = depth <= SLAB and shape.columns % depth == 0 and (lanes % depth == 0 or depth % lanes == 0)
    return shape.slides_plainly and shape.groups > 1 and fits and shape.columns <= max(depth, lanes)


def over_windows(
    planner: KernelPlanner,
    shape: Geometry,
    how: Combining,
    x: Term,
    weights: Term | None = None,
    *,
    averages: bool = False,
) -> Term:
    (rows, columns), (*image, _) = shape.result_shape, shape.source_shape
    if not all(view.stride(-1) in (ZERO, ONE) for view in x.views()):
        x = load(planner.in_memory(x, shape.source_shape))
    # A group with more results than inputs is several groups, which read the same inputs.
    groups, copies, depth = map(Expr.of, (shape.groups, shape.columns // shape.depth, shape.depth))
    x = x.reshaped((*image, groups, ONE, depth)).broadcast((*image, groups, copies, depth))
    kernel = Window(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        how=how,
        source=x.reshaped((*image, columns)),
        batch=shape.batch,
        slides=shape.slides,
        total=Term("total", FLOAT),
        depth=shape.depth,
        averages=averages,
    )
    if weights is not None:
        count, tile = len(shape.filters), Tile(FLOATS, planner.cpu.lanes, 1, 1)
        panels = Panels(
            tile, 1, shape.filters, (1,) * count, shape.depth, shape.groups * shape.columns, False
        )
        kernel.weights = packed(planner, panels, weights.transposed([*range(1, count + 2), 0, count + 2]))
    return load(shape.result(planner.add(kernel, kernel.total, shape.result_shape)))
