"""The ways between floats and stored integers, and the ops that go there and back within one node."""

from dataclasses import replace

import onnx_ir as ir

from passes.ops.layout.joining import concat_needs, concat_shape
from passes.ops.record.broadcasting import broadcast
from passes.ops.record.needs import Needs, broadcasts, equal, fits, singles, stretches
from passes.ops.record.op import (
    BY_ONNX,
    MICROSOFT,
    NOT_COMPILED,
    NeedsRule,
    Op,
    ShapeRule,
    like_first,
    nothing,
    takes,
)
from passes.ops.record.signatures import Places, Signature
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.ops.windows.pools import pool_dims, pool_needs
from passes.symbolic.expr import Expr, product
from passes.symbolic.info import DT, Output


def _quantize_shape(view: NodeView) -> Output:
    dtype = view.dtype(2) if view.has(2) else ir.DataType(view.attribute("output_dtype") or DT.UINT8)
    return like_first(view)._replace(dtype=dtype)


def _dequantize_shape(view: NodeView) -> Output:
    asked = view.attribute("output_dtype")
    return like_first(view)._replace(dtype=ir.DataType(asked) if asked else view.dtype(1))


def _dynamic_shape(view: NodeView) -> list[Output]:
    return [like_first(view)._replace(dtype=DT.UINT8), Output(DT.FLOAT, ()), Output(DT.UINT8, ())]


def _linear_needs(view: NodeView) -> Needs:
    """A scale and a zero point for the tensor, each channel or each block."""
    data, scale, axis = view[0], view[1], view.attribute("axis", 1)
    if block := view.attribute("block_size"):
        axis %= len(data)
        yield from fits(scale, (*data[:axis], (data[axis] + block - 1) // block, *data[axis + 1 :]))
        yield from fits(view[2], scale)
        return
    if not product(scale).is_constant(1):
        yield from per_channel(view, data[axis], 1)
    if view.has(2):
        yield from equal(product(view[2]), product(scale))


def per_channel(view: NodeView, channels: Expr, *places: int) -> Needs:
    """Each has one number for the tensor, or one for each channel."""
    for place in places:
        yield from stretches([product(view[place])], [channels])


def _unary_needs(view: NodeView) -> Needs:
    """One scale and one zero point for each tensor."""
    return singles(view, 1, 2, 3, 4)


def _pool_shape(view: NodeView) -> Output:
    data, channels_last = view.shape(min_rank=3), view.attribute("channels_last")
    if channels_last:
        data = (data[0], data[-1], *data[1:-1])
    shape: list[Expr | None] = [*data[:2], *[Expr.of(1)] * (len(data) - 2)]
    if view.op == "QLinearAveragePool":
        shape = pool_dims(view, data)
    return Output(view.dtype(), [shape[0], *shape[2:], shape[1]] if channels_last else shape)


def _pool_needs(view: NodeView) -> Needs:
    """Single scales and zero points, and no empty dim but the batch."""
    yield from pool_needs(view)
    yield from _unary_needs(view)


def _binary_shape(view: NodeView) -> Output:
    return Output(view.dtype(), broadcast([view.shape(0), view.shape(3)]))


def _binary_needs(view: NodeView) -> Needs:
    """Single scales and zero points, and shapes that broadcast."""
    yield from broadcasts(view[0], view[3])
    yield from singles(view, 1, 2, 4, 5, 6, 7)


def _where_shape(view: NodeView) -> Output:
    return Output(view.dtype(1), broadcast([view.shape(0), view.shape(1), view.shape(4)]))


def _where_needs(view: NodeView) -> Needs:
    """Single scales and zero points, and shapes that broadcast."""
    for one, other in ((0, 1), (0, 4), (1, 4)):
        yield from broadcasts(view[one], view[other])
    yield from singles(view, 2, 3, 5, 6, 7, 8)


def _concat_shape(view: NodeView) -> Output:
    return concat_shape(replace(view, inputs=view.inputs[2::3]))


def _concat_needs(view: NodeView) -> Needs:
    """Single scales and zero points, and equal dims beside the axis."""
    yield from concat_needs(replace(view, inputs=view.inputs[2::3]))
    yield from singles(view, *(place for place in range(len(view.inputs)) if place % 3 != 2))


def _own(names: str, shape: ShapeRule, needs: NeedsRule, signature: Signature, *attributes: str) -> Op:
    return Op(names, shape, needs, domain=MICROSOFT, attributes=takes(*attributes), signature=signature)


PAIR = (Places(0, 1, 2), Places(3, 4, 5))
_UNARY = Signature((Places(0, 1, 2),), Places(None, 3, 4))
_WHERE = Signature((Places(1, 2, 3), Places(4, 5, 6)), Places(None, 7, 8))
_WINDOW = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")

_QUANTIZE = Op(
    "QuantizeLinear",
    _quantize_shape,
    _linear_needs,
    T.QUANTISES | T.FUSIBLE | T.READS_TYPE,
    signature=Signature(result=Places(None, 1, 2)),
)
_DEQUANTIZE = Op(
    "DequantizeLinear", _dequantize_shape, _linear_needs, T.READS_TYPE, signature=Signature(PAIR[:1])
)

RECORDS = (
    _QUANTIZE,
    _DEQUANTIZE,
    *(replace(each, domain=MICROSOFT, attributes=takes("axis")) for each in (_QUANTIZE, _DEQUANTIZE)),
    Op("DynamicQuantizeLinear", _dynamic_shape, nothing, T.QUANTISES),
    _own(
        "QLinearAdd QLinearMul",
        _binary_shape,
        _binary_needs,
        Signature(PAIR, Places(None, 6, 7), rounds_once=True),
    ),
    _own("QLinearWhere", _where_shape, _where_needs, _WHERE),
    _own(
        "QLinearConcat",
        _concat_shape,
        _concat_needs,
        Signature(result=Places(None, 0, 1), triples_from=2),
        "axis",
    ),
    _own("QLinearLeakyRelu", like_first, _unary_needs, _UNARY, "alpha"),
    _own("QLinearSigmoid", like_first, _unary_needs, _UNARY),
    _own("QLinearSoftmax", like_first, _unary_needs, _UNARY, "axis", "opset"),
    _own("QLinearAveragePool", _pool_shape, _pool_needs, _UNARY, "channels_last", *_WINDOW),
    _own("QLinearGlobalAveragePool", _pool_shape, _pool_needs, _UNARY, "channels_last"),
    Op("MulInteger", BY_ONNX, NOT_COMPILED, T.QUANTISED, domain=MICROSOFT),
)
