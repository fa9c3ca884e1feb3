"""Products and convolutions with weights, in floats and in each of the three quantised forms; and pools."""

import math
from collections.abc import Callable
from dataclasses import replace

from passes.shapes import Expr
from passes.shapes.expr import ONE, ZERO, product
from workers.iree_backend.kernels.cpus import FLOATS, HALF_WEIGHTS, Dot
from workers.iree_backend.kernels.families.packing import Packing, Panels
from workers.iree_backend.kernels.families.product import Product
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.families.window import Combining, Window
from workers.iree_backend.kernels.selection import geometry
from workers.iree_backend.kernels.selection.attention import attention
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.quantisation import BYTES, Quantised, requantised
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, INT32, Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View

_MOST_BYTE_PRODUCTS = (1 << 31) // 255**2
_MOST_BYTE_PRODUCTS_IN_A_FLOAT = (1 << 24) // 255**2
_FEW_CHANNELS = 4


def _geometry(node: Reading, weights_at: int) -> Geometry:
    if not node.term(weights_at).is_constant or node.term(0).is_constant:
        raise UnfitError("it is not a product of activations and weights")
    return (geometry.of_convolution if "Conv" in node.node.op_type else geometry.of_matrices)(
        node, weights_at
    )


def _float_product(node: Reading) -> View:
    if node.node.op_type == "MatMul" and not node.term(1).is_constant:
        return attention(node)
    shape = _geometry(node, 1)
    x, weights = shape.source(as_float(node.term(0))), shape.weights(as_float(node.term(1)))
    y = _dequantised_product(node, shape, x, weights) or _product_of_floats(node, shape, x, weights)
    if node.node.op_type != "Gemm":
        return node.computed(y + as_float(node.along(2, 1, node.shape)) if node.has(2) else y)
    alpha, beta = (node.attribute(name, 1) for name in ("alpha", "beta"))
    y = y if alpha == 1 else y * alpha
    return node.computed(y + (node[2] if beta == 1 else node[2] * beta) if node.has(2) and beta else y)


def _product_of_floats(node: Reading, shape: Geometry, x: Term, weights: Term) -> Term:
    if shape.is_depthwise:
        return _window(node, shape, "sum", x, weights)
    narrow, is_half = (
        node.planner.cpu.bfloats,
        weights.op == "cast" and weights.operands[0].dtype == HALF_WEIGHTS.weights,
    )
    # With an odd depth, the last word would reach into the next row, where a NaN may lie.
    if narrow and node.known.narrow_products and shape.depth % narrow.group == 0:
        return _multiplied(node, shape, narrow, x.cast(narrow.activations), weights.cast(narrow.weights))
    return _multiplied(
        node, shape, HALF_WEIGHTS if is_half else FLOATS, x, weights.operands[0] if is_half else weights
    )


def _dequantised_product(node: Reading, shape: Geometry, x: Term, weights: Term) -> Term | None:
    """In integers, where both operands are dequantised and their scales can be taken out of the sum."""
    left, right = Quantised.behind(x), Quantised.behind(weights)
    if not left or not right or shape.products > _MOST_BYTE_PRODUCTS:
        return None
    summed = range(1, len(shape.filters) + 2)
    if not all(
        each.is_even_along(*range(len(shape.source_shape))) for each in (left[0].zero, left[1])
    ) or not all(each.is_even_along(*summed) for each in (right[0].zero, right[1])):
        return None
    total = _product_of_integers(node, shape, left[0], right[0])
    return total.cast(FLOAT) * (_spread(left[1].corner([]), shape) * _spread(right[1].corner([0, -1]), shape))


def _spread(term: Term, shape: Geometry) -> Term:
    """From a scalar, or one value for each channel, to the node's result."""

    def spread(view: View) -> View:
        return shape.result(view.reshaped([product(view.shape)]).broadcast(shape.result_shape))

    return term.mapped(spread)


def _operands(
    node: Reading, shape: Geometry, x: tuple[int, int], w: tuple[int, int]
) -> tuple[Quantised, Quantised]:
    """Given the positions of each operand and of its zero point."""
    if not {node.term(x[0]).dtype, node.term(w[0]).dtype} <= set(BYTES) or not _is_scalar(node, x[1]):
        raise UnfitError("the operands are not bytes, or the rows have zero points of their own")
    column_axis = 0 if shape.slides else -1
    zero = node.along(w[1], column_axis, node.shape_of(w[0])).cast(FLOAT)
    if not zero.is_constant:
        raise UnfitError("the weights' zero point is not a weight")
    return (
        Quantised(shape.source(node.term(x[0])), node.along(x[1], 0, shape.source_shape).cast(FLOAT)),
        Quantised(shape.weights(node.term(w[0])), shape.weights(zero)),
    )


def _is_scalar(node: Reading, position: int) -> bool:
    return not node.has(position) or product(node.shape_of(position)) == ONE


def _integer_product(node: Reading) -> View:
    shape = _geometry(node, 1)
    return node.computed(_product_of_integers(node, shape, *_operands(node, shape, (0, 2), (1, 3))))


def _requantised_product(node: Reading) -> View:
    shape = _geometry(node, 3)
    if not all(_is_scalar(node, position) for position in (1, 6, 7)) or node.term(1).dtype != FLOAT:
        raise UnfitError("the rows have scales of their own, or they are not float32")
    total = _product_of_integers(node, shape, *_operands(node, shape, (0, 2), (3, 5)))
    x_scale, w_scale, y_scale, zero, bias = (
        node.along(at, shape.channel_axis, node.shape) for at in (1, 4, 6, 7, 8)
    )
    total = total + bias if node.has(8) else total
    return node.computed(requantised(total.cast(FLOAT) * (x_scale * w_scale / y_scale), zero, node.dtype))


def _product_of_integers(node: Reading, shape: Geometry, x: Quantised, weights: Quantised) -> Term:
    dot = node.planner.cpu.integers
    if shape.is_depthwise and shape.products <= _MOST_BYTE_PRODUCTS_IN_A_FLOAT:
        return _window(node, shape, "sum", x.centred, weights.centred).narrowed(INT32)
    if dot.activations not in BYTES:
        return _multiplied(
            node, shape, dot, x.centred.narrowed(dot.activations), weights.centred.narrowed(dot.weights)
        )
    (source, zero), (stored, weights_zero) = x.stored_as(dot.activations), weights.stored_as(dot.weights)
    return _multiplied(node, shape, dot, source, stored, (zero.corner([]), weights_zero))


def _multiplied(
    node: Reading, shape: Geometry, dot: Dot, x: Term, weights: Term, zeros: tuple[Term, Term] | None = None
) -> Term:
    planner, slides, filters, depth = node.planner, shape.slides, shape.filters, shape.depth
    overhangs = any(slide.overhangs for slide in slides)
    strided = dot.group == 1 and not overhangs and depth <= _FEW_CHANNELS
    source = planner.in_memory(x, shape.source_shape, strided=strided, own=depth % dot.group != 0)
    unfolded: Callable[[Term], Term] = lambda term: term  # noqa: E731
    if slides and not overhangs and shape.groups == 1 and slides[-1].dilation == 1 and _are_adjacent(source):
        # The last axis' taps follow each other in memory, so they are one longer run of channels.
        slides, filters, depth = (
            (*slides[:-1], replace(slides[-1], taps=1)),
            (*filters[:-1], 1),
            depth * filters[-1],
        )
        run = Expr.of(depth), source.stride(-1 if shape.depth > 1 else -2) or ZERO
        source = replace(source, axes=(*source.axes[:-1], (run,)))
        merged = [Expr.of(size) for size in (1, *filters, depth, shape.columns)]
        unfolded = lambda term: term.reshaped(merged)  # noqa: E731
    if all(s.taps == s.step == 1 and not s.overhangs and s.length == s.places for s in slides):
        source = source.reshaped((product(source.shape[:-1]), source.shape[-1]))
        merged = [Expr.of(size) for size in (shape.groups, depth, shape.columns)]
        slides, filters, unfolded = (), (), lambda term: term.reshaped(merged)
    tile = Tile.best(planner.cpu, dot, shape.columns)
    panels = Panels(
        tile, shape.groups, filters, tuple(slide.phases for slide in slides), depth, shape.columns
    )
    length = Expr.of(panels.total_length)
    packing = Packing(
        cpu=planner.cpu,
        rows=ONE,
        columns=length,
        panels=panels,
        weights=unfolded(weights),
        zero_point=zeros and unfolded(zeros[1]),
    )
    rows, columns = shape.result_shape
    kernel = Product(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        source=source,
        slides=slides,
        packed=planner.add(packing, Term("total", dot.weights), [length]),
        panels=panels,
        total=Term("total", dot.total),
        zero_point=zeros and zeros[0],
    )
    return load(shape.result(planner.add(kernel, kernel.total, shape.result_shape)))


def _are_adjacent(source: View) -> bool:
    """Whether the channels of one place lead on to those of the next at the same stride."""
    place, channel = source.stride(-2), source.stride(-1)
    return (
        place is not None
        and channel is not None
        and (source.shape[-1] == ONE or place == channel * source.shape[-1])
    )


def _window(node: Reading, shape: Geometry, how: Combining, x: Term, weights: Term | None = None) -> Term:
    planner, (rows, columns) = node.planner, shape.result_shape
    if not all(view.stride(-1) in (ZERO, ONE) for view in x.views()):
        x = load(planner.in_memory(x, shape.source_shape))
    if weights is not None:
        taps = Expr.of(math.prod(shape.filters))
        weights = load(
            planner.in_memory(weights.reshaped((columns, taps)).transposed((1, 0)), (taps, columns))
        )
    kernel = Window(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        how=how,
        source=x,
        batch=shape.batch,
        slides=shape.slides,
        weights=weights,
        total=Term("total", FLOAT),
    )
    return load(shape.result(planner.add(kernel, kernel.total, shape.result_shape)))


def _pool(node: Reading) -> View:
    shape, x = geometry.of_pool(node), node.term(0)
    node.require_one_result()
    node.require_kernel_before(x)
    x = shape.source(x.cast(FLOAT) if x.dtype in BYTES else as_float(x))
    if node.node.op_type == "MaxPool":
        return node.computed(_window(node, shape, "greatest", x))
    is_padded = any(node.attribute("pads", ())) or node.attribute("auto_pad", "").startswith("SAME")
    if not (node.attribute("count_include_pad") and is_padded):
        return node.computed(_window(node, shape, "mean", x))
    if node.attribute("ceil_mode") and any(slide.overhangs for slide in shape.slides):
        raise UnfitError("the last windows count their pads but not what lies past them")
    return node.computed(_window(node, shape, "sum", x) / math.prod(shape.filters))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _float_product),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _integer_product),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _requantised_product),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
}
