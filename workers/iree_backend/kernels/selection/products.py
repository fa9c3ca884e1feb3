"""Products and convolutions with weights, in floats and in each of the three quantised forms; and pools."""

import contextlib
import math
from dataclasses import replace

from passes.shapes import Expr
from passes.shards.positions import op_name
from passes.symbolic.expr import ONE, ZERO, extremum, product
from workers.iree_backend.kernels.cpus import FLOATS, HALF_WEIGHTS
from workers.iree_backend.kernels.families.kernel import ceil
from workers.iree_backend.kernels.families.window import Combining, Window
from workers.iree_backend.kernels.selection import geometry
from workers.iree_backend.kernels.selection.attention import attention
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.multiplying import Operands, multiplied
from workers.iree_backend.kernels.selection.quantisation import BYTES, Quantised, requantised
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, INT32, Term, load, number
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.rewrites.pools import divides_by_whole_window

_MOST_BYTE_PRODUCTS = (1 << 31) // 255**2
_MOST_BYTE_PRODUCTS_IN_A_FLOAT = (1 << 24) // 255**2


def _geometry(node: Reading, weights_at: int) -> Geometry:
    if not node.term(weights_at).is_constant or node.term(0).is_constant:
        raise UnfitError("it is not a product of activations and weights")
    return (geometry.of_convolution if "Conv" in node.node.op_type else geometry.of_matrices)(
        node, weights_at
    )


def _float_product(node: Reading) -> View:
    if node.node.op_type == "MatMul" and not node.term(1).is_constant:
        return attention(node)
    node = _with_its_pad(node)
    shape = _geometry(node, 1)
    x, weights = shape.source(as_float(node.term(0))), shape.weights(as_float(node.term(1)))
    y = _dequantised_product(node, shape, x, weights) or _product_of_floats(node, shape, x, weights)
    if node.node.op_type != "Gemm":
        return node.computed(y + as_float(node.along(2, 1, node.shape)) if node.has(2) else y)
    alpha, beta = (node.attribute(name, 1) for name in ("alpha", "beta"))
    y = y if alpha == 1 else y * alpha
    return node.computed(y + (node[2] if beta == 1 else node[2] * beta) if node.has(2) and beta else y)


def _with_its_pad(node: Reading) -> Reading:
    """A convolution as if it read the operand of the `Pad` before it, and added those zeros itself."""
    maker = node.value(0).producer()
    if node.node.op_type != "Conv" or maker is None or op_name(maker) != "Pad":
        return node
    pad, rank = Reading(maker, node.known), len(node.shape)
    with contextlib.suppress(UnfitError):
        amounts, filler = pad.numbers(1), pad.term(2) if pad.has(2) else number(0)
        is_plain = pad.attribute("mode", "constant") == "constant" and not pad.has(3) and min(amounts) >= 0
        is_zero = (
            filler.op == "number" and filler.number == 0 and not any(amounts[:2] + amounts[rank : rank + 2])
        )
        if is_plain and is_zero and node.attribute("auto_pad", "NOTSET") == "NOTSET":
            more = amounts[2:rank] + amounts[rank + 2 :]
            pads = [
                own + added for own, added in zip(node.attribute("pads", [0] * len(more)), more, strict=True)
            ]
            return replace(node, other_inputs={0: pad.value(0)}, other_attributes={"pads": pads})
    return node


def _product_of_floats(node: Reading, shape: Geometry, x: Term, weights: Term) -> Term:
    if shape.is_depthwise:
        return _window(node, shape, "sum", x, weights)
    narrow, is_half = (
        node.planner.cpu.bfloats,
        weights.op == "cast" and weights.operands[0].dtype == HALF_WEIGHTS.weights,
    )
    # With an odd depth, the last word would reach into the next row, where a NaN may lie.
    if narrow and node.planner.narrows and shape.depth % narrow.group == 0:
        operands = Operands(narrow, x.cast(narrow.activations), weights.cast(narrow.weights))
    else:
        operands = Operands(HALF_WEIGHTS, x, weights.operands[0]) if is_half else Operands(FLOATS, x, weights)
    return multiplied(node.planner, shape, operands)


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
    if dot.activations in BYTES:
        (source, zero), (stored, own_zero) = x.stored_as(dot.activations), weights.stored_as(dot.weights)
        operands = Operands(dot, source, stored, (zero.corner([]), own_zero))
    else:
        operands = Operands(dot, x.centred.narrowed(dot.activations), weights.centred.narrowed(dot.weights))
    return multiplied(node.planner, shape, operands)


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
    if (taps := _counted_taps(node, shape)) is None:
        return node.computed(_window(node, shape, "mean", x))
    return node.computed(_window(node, shape, "sum", x) / Term("size", FLOAT, size=taps))


def _counted_taps(node: Reading, shape: Geometry) -> Expr | None:
    """What each sum of an average pool is divided by, or None if it is by the taps that are inside the input."""
    pads, is_same = node.attribute("pads", ()), node.attribute("auto_pad", "").startswith("SAME")
    if not node.attribute("count_include_pad"):
        return None
    if is_same or divides_by_whole_window(node.node, node.opset):
        return Expr.of(math.prod(shape.filters))
    if not any(pads):
        return None
    if node.attribute("ceil_mode") and any(slide.overhangs for slide in shape.slides):
        raise UnfitError("the last windows count their pads but not what lies past them")
    axes = zip(shape.slides, shape.filters, pads, pads[len(shape.slides) :], strict=False)
    return product(
        extremum("min", [ceil(slide.length + head + tail, slide.dilation), taps])
        for slide, taps, head, tail in axes
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _float_product),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _integer_product),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _requantised_product),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
}
