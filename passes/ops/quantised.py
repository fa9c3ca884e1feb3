"""Ops on integers that stand for real numbers, with scales and zero points."""

from collections.abc import Callable

from passes.ops.layout import joined
from passes.ops.needs import Needs, at_most, broadcast, equal, fits, single, stretches
from passes.ops.products import gemm, multiplied
from passes.ops.record import Op, Operands, Shape, alike, contrib, nothing
from passes.ops.windows import convolution, pool
from passes.shapes import Expr
from passes.symbolic.expr import product


def _singles(given: Operands, *places: int) -> Needs:
    for place in places:
        yield from single(given[place], f"input {place}")


def _per_channel(given: Operands, channels: Expr, *places: int) -> Needs:
    """Each has one number for the tensor, or one for each channel."""
    for place in places:
        yield from stretches([product(given[place])], [channels])


def _linear(given: Operands) -> Needs:
    data, scale, axis = given[0], given[1], given.attribute("axis", 1)
    if block := given.attribute("block_size"):
        axis %= len(data)
        yield from fits(scale, (*data[:axis], (data[axis] + block - 1) // block, *data[axis + 1 :]))
        yield from fits(given[2], scale)
        return
    if not product(scale).is_constant(1):
        yield from _per_channel(given, data[axis], 1)
    if given.has(2):
        yield from equal(product(given[2]), product(scale))


def _product(right: int, by_row: tuple[int, ...], by_column: tuple[int, ...]) -> Callable[[Operands], Needs]:
    """The places are those of the second matrix, and of the scales and zero points of each."""

    def spread(numbers: Shape, matrix: Shape, axis: int) -> Needs:
        return stretches(numbers, matrix if len(numbers) > 1 else matrix[axis:][:1])

    def needs(given: Operands) -> Needs:
        yield from multiplied(given[0], given[right])
        # onnxruntime gives old memory for an empty sum, or crashes.
        yield from at_most(1, given[0][-1], "the sums must not be empty")
        for place in by_row:
            yield from spread(given[place], given[0], -2)
        for place in by_column:
            yield from spread(given[place], given[right], -1)

    return needs


def _linear_product(given: Operands) -> Needs:
    yield from _product(3, (1, 2), (4, 5))(given)
    yield from _singles(given, 6, 7)


def _product_to_float(given: Operands) -> Needs:
    yield from _product(1, (2, 4), (3, 5))(given)
    yield from fits(given[6], given[1][-1:])


def _dynamic_product(given: Operands) -> Needs:
    yield from _product(1, (), (2, 3))(given)
    yield from fits(given[4], given[1][-1:])


def _gemm(given: Operands) -> Needs:
    yield from gemm(given, second=3, bias=6)
    yield from _singles(given, 1, 2, 7, 8)
    yield from _per_channel(given, given.result()[1], 4, 5)


def _integer_convolution(given: Operands) -> Needs:
    yield from convolution(given, bias=len(given.node.inputs))
    yield from _singles(given, 2)
    yield from _per_channel(given, given[1][0], 3)


def _linear_convolution(given: Operands) -> Needs:
    yield from convolution(given, weights=3, bias=8)
    yield from _singles(given, 1, 2, 6, 7)
    yield from _per_channel(given, given[3][0], 4, 5)


def _unary(given: Operands) -> Needs:
    return _singles(given, 1, 2, 3, 4)


def _pool(given: Operands) -> Needs:
    yield from pool(given)
    yield from _unary(given)


def _binary(given: Operands) -> Needs:
    yield from broadcast(given[0], given[3])
    yield from _singles(given, 1, 2, 4, 5, 6, 7)


def _where(given: Operands) -> Needs:
    for one, other in ((0, 1), (0, 4), (1, 4)):
        yield from broadcast(given[one], given[other])
    yield from _singles(given, 2, 3, 5, 6, 7, 8)


def _concat(given: Operands) -> Needs:
    yield from joined(list(given)[2::3], given.attribute("axis"))
    yield from _singles(given, *(place for place in range(len(given.node.inputs)) if place % 3 != 2))


def _packed_product(given: Operands) -> Needs:
    inputs, outputs, bits = given.attribute("K"), given.attribute("N"), given.attribute("bits", 4)
    blocks = -(-inputs // (block := given.attribute("block_size")))
    yield from equal(given[0][-1], inputs)
    yield from equal(product(given[1]), outputs * blocks * block * bits // 8)
    yield from equal(product(given[2]), outputs * blocks)
    if given.has(3):
        is_packed = given.dtype(3).is_integer()
        yield from equal(product(given[3]), outputs * (-(-blocks * bits // 8) if is_packed else blocks))
    yield from fits(given[5], [outputs])


STANDARD = {
    **alike("DequantizeLinear QuantizeLinear", Op(_linear)),
    "ConvInteger": Op(_integer_convolution),
    "DynamicQuantizeLinear": Op(nothing),
    "MatMulInteger": Op(_product(1, (2,), (3,))),
    "QLinearConv": Op(_linear_convolution),
    "QLinearMatMul": Op(_linear_product),
}
CONTRIBUTED = {
    **alike("DequantizeLinear QuantizeLinear", contrib(_linear, "axis")),
    **alike("QLinearAdd QLinearMul", contrib(_binary)),
    "DynamicQuantizeMatMul": contrib(_dynamic_product),
    # It gives zeros for a row that is out of range, as onnxruntime does.
    "GatherBlockQuantized": contrib(nothing, "block_size", "gather_axis", "quantize_axis", bits=[2, 4, 8]),
    "MatMulIntegerToFloat": contrib(_product_to_float),
    "MatMulNBits": contrib(
        _packed_product, "K", "N", "accuracy_level", "block_size", bits=[2, 4, 8], weight_prepacked=[0]
    ),
    "QGemm": contrib(_gemm, "alpha", "transA", "transB"),
    "QLinearAveragePool": contrib(
        _pool,
        "auto_pad",
        "ceil_mode",
        "channels_last",
        "count_include_pad",
        "kernel_shape",
        "pads",
        "strides",
    ),
    "QLinearConcat": contrib(_concat, "axis"),
    "QLinearGlobalAveragePool": contrib(_pool, "channels_last"),
    "QLinearLeakyRelu": contrib(_unary, "alpha"),
    "QLinearSigmoid": contrib(_unary),
    "QLinearSoftmax": contrib(_unary, "axis", "opset"),
    "QLinearWhere": contrib(_where),
}
