"""Products and convolutions of 8-bit integers."""

from dataclasses import replace
from functools import partial

from passes.ops.products import gemm_dims, gemm_needs, matmul_dims, matrix_product, multiplied
from passes.ops.quantised.scaled import PAIR, per_channel
from passes.ops.record.needs import Needs, at_most, fits, singles, stretches
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, takes
from passes.ops.record.signatures import Places, Signature
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView, Shape
from passes.ops.windows.convolutions import conv_dims, conv_needs, convolution
from passes.symbolic.info import DT, Output


def _product_shape(view: NodeView, right: int, typed_by: int | None) -> Output:
    """`right` is the place of the second matrix. The result has the type of the operand `typed_by`, or int32."""
    dtype = DT.INT32 if typed_by is None else view.dtype(typed_by)
    return Output(dtype, matmul_dims(view.shape(0), view.shape(right)))


def _product_needs(view: NodeView, right: int, by_row: tuple[int, ...], by_column: tuple[int, ...]) -> Needs:
    """Operands that multiply, with scales and zero points that fit them.

    The places are those of the second matrix, and of the scales and zero points of each.
    """

    def spread(numbers: Shape, matrix: Shape, axis: int) -> Needs:
        return stretches(numbers, matrix if len(numbers) > 1 else matrix[axis:][:1])

    yield from multiplied(view[0], view[right])
    # onnxruntime gives old memory for an empty sum, or crashes.
    yield from at_most(1, view[0][-1], "the sums must not be empty")
    for place in by_row:
        yield from spread(view[place], view[0], -2)
    for place in by_column:
        yield from spread(view[place], view[right], -1)


def _linear_product_needs(view: NodeView) -> Needs:
    """Operands that multiply, with scales and zero points that fit them."""
    yield from _product_needs(view, 3, (1, 2), (4, 5))
    yield from singles(view, 6, 7)


def _to_float_needs(view: NodeView) -> Needs:
    """Operands that multiply, with scales and zero points that fit them."""
    yield from _product_needs(view, 1, (2, 4), (3, 5))
    yield from fits(view[6], view[1][-1:])


def _dynamic_product_needs(view: NodeView) -> Needs:
    """Operands that multiply, with scales and zero points that fit them."""
    yield from _product_needs(view, 1, (), (2, 3))
    yield from fits(view[4], view[1][-1:])


def _gemm_shape(view: NodeView) -> Output:
    return Output(view.dtype(8) if view.has(8) else DT.FLOAT, gemm_dims(view, second=3))


def _gemm_needs(view: NodeView) -> Needs:
    """Operands that multiply, with scales and zero points that fit them."""
    yield from gemm_needs(view, second=3, bias=6)
    yield from singles(view, 1, 2, 7, 8)
    yield from per_channel(view, view.result()[1], 4, 5)


def _integer_conv_shape(view: NodeView) -> Output:
    return Output(DT.INT32, conv_dims(view))


def _integer_conv_needs(view: NodeView) -> Needs:
    """What Conv needs, and scales and zero points that fit."""
    yield from conv_needs(view, bias=len(view.inputs))
    yield from singles(view, 2)
    yield from per_channel(view, view[1][0], 3)


def _linear_conv_shape(view: NodeView) -> Output:
    return Output(view.dtype(7), conv_dims(view, weights=3))


def _linear_conv_needs(view: NodeView) -> Needs:
    """What Conv needs, and scales and zero points that fit."""
    yield from conv_needs(view, weights=3, bias=8)
    yield from singles(view, 1, 2, 6, 7)
    yield from per_channel(view, view[3][0], 4, 5)


_INTEGERS = Signature((Places(0, None, 2), Places(1, None, 3)), is_product=True)
_LINEAR = Signature(PAIR, Places(None, 6, 7), is_product=True, rounds_once=True)
_LINEAR_CONV = replace(_LINEAR, bias=8, shares_zero_points=True)

RECORDS = (
    matrix_product(
        "MatMulInteger",
        partial(_product_shape, right=1, typed_by=None),
        partial(_product_needs, right=1, by_row=(2,), by_column=(3,)),
        signature=_INTEGERS,
    ),
    matrix_product(
        "QLinearMatMul",
        partial(_product_shape, right=3, typed_by=7),
        _linear_product_needs,
        T.READS_TYPE,
        weights=3,
        signature=_LINEAR,
    ),
    matrix_product(
        "MatMulIntegerToFloat",
        partial(_product_shape, right=1, typed_by=2),
        _to_float_needs,
        domain=MICROSOFT,
        attributes={},
        signature=Signature((Places(0, 2, 4), Places(1, 3, 5)), is_product=True),
    ),
    matrix_product(
        "DynamicQuantizeMatMul",
        partial(_product_shape, right=1, typed_by=2),
        _dynamic_product_needs,
        domain=MICROSOFT,
        attributes={},
        signature=Signature((Places(1, 2, 3),), is_product=True),
    ),
    matrix_product(
        "QGemm",
        _gemm_shape,
        _gemm_needs,
        weights=3,
        domain=MICROSOFT,
        attributes=takes("alpha", "transA", "transB"),
        signature=replace(_LINEAR, result=Places(None, 7, 8), bias=6),
    ),
    convolution("ConvInteger", _integer_conv_shape, _integer_conv_needs, signature=_INTEGERS),
    convolution("QLinearConv", _linear_conv_shape, _linear_conv_needs, weights=3, signature=_LINEAR_CONV),
    convolution("QLinearConv", BY_ONNX, NOT_COMPILED, weights=3, domain=MICROSOFT, signature=_LINEAR_CONV),
)
