"""Ops whose result has the shape of their operands, broadcast."""

import numpy as np
import onnx_ir as ir

from passes.graph.ops import BROADCASTING
from passes.shapes.broadcasting import broadcast
from passes.shapes.call import Call, Rule
from passes.shapes.rules import arithmetic
from passes.shapes.rules.contents import grid, small_shape
from passes.symbolic.info import DT, Result

_PREDICATES = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf")
_COMPUTED = (
    "Neg", "Abs", "Sign", "Relu", "Not", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "IsNaN", "IsInf",
)  # fmt: skip
_SHAPE_KEEPING = (
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Celu", "Cos", "Cosh", "CumSum", "Elu",
    "Erf", "Exp", "Gelu", "GroupNormalization", "HardSigmoid", "HardSwish", "Hardmax",
    "InstanceNormalization", "LRN", "LeakyRelu", "Log", "LogSoftmax", "LpNormalization",
    "MeanVarianceNormalization", "Mish", "ReverseSequence", "RotaryEmbedding", "Scatter", "ScatterElements",
    "Selu", "Shrink", "Sigmoid", "Sin", "Sinh", "Softmax", "Softplus", "Softsign", "Swish", "Tan", "Tanh",
    "TensorScatter", "ThresholdedRelu", "Trilu",
)  # fmt: skip


def like_first(call: Call) -> Result:
    info = call.input(0)
    return Result(info.dtype, info.shape, reason=info.reason)


def _identity(call: Call) -> Result:
    return call.input(0).as_result()


def _map(call: Call) -> Result:
    infos = [call.input(index) for index in range(len(call.inputs) or 1)]
    dtype = DT.BOOL if call.op in _PREDICATES else call.dtype(1 if call.op == "Where" else 0)
    for info in infos:
        if info.shape is None:
            return Result(dtype, None, reason=info.reason)
    shape = broadcast([info.shape or () for info in infos])
    if infos[0].elements is None or (dims := small_shape(shape)) is None:
        return Result(dtype, shape)
    columns = [np.broadcast_to(np.asarray(grid(info), object), dims).ravel() for info in infos]
    return Result(dtype, shape, [arithmetic.compute(call, dtype, row) for row in zip(*columns, strict=True)])


def _cast(call: Call) -> Result:
    info = call.input(0)
    dtype = call.dtype(1) if call.op == "CastLike" else ir.DataType(call.required("to"))
    elements = None if info.elements is None else [arithmetic.cast(call, e, dtype) for e in info.elements]
    return Result(dtype, info.shape, elements, info.reason)


def _clip(call: Call) -> Result:
    integers = call.input(0).integers()
    low, high = (call.input(index).integers() if call.has(index) else () for index in (1, 2))
    if integers is None or low is None or high is None:
        return like_first(call)
    clipped = [call.extremum("min", [call.extremum("max", [item, *low]), *high]) for item in integers]
    return like_first(call)._replace(elements=clipped)


def _dropout(call: Call) -> list[Result]:
    data = like_first(call)
    return [data, data._replace(dtype=DT.BOOL if call.opset >= 10 else data.dtype)]


def _layer_normalization(call: Call) -> list[Result]:
    if len(call.node.outputs) == 1:
        return [like_first(call)]
    shape = call.shape()
    axis = call.axis(call.attr("axis", -1), len(shape))
    statistic = Result(ir.DataType(call.attr("stash_type", 1)), [*shape[:axis], *[1] * (len(shape) - axis)])
    return [like_first(call), statistic, statistic]


def _batch_normalization(call: Call) -> list[Result]:
    mean = call.input(3)
    return [like_first(call), *[Result(mean.dtype, mean.shape, reason=mean.reason)] * 4]


def _quantize(call: Call) -> Result:
    dtype = call.dtype(2) if call.has(2) else ir.DataType(call.attr("output_dtype", 0) or DT.UINT8)
    return like_first(call)._replace(dtype=dtype)


def _dequantize(call: Call) -> Result:
    asked = call.attr("output_dtype", 0)
    return like_first(call)._replace(dtype=ir.DataType(asked) if asked else call.dtype(1))


def _dynamic_quantize(call: Call) -> list[Result]:
    return [like_first(call)._replace(dtype=DT.UINT8), Result(DT.FLOAT, ()), Result(DT.UINT8, ())]


def _like_with_dtype(call: Call) -> Result:
    asked = call.attr("dtype", 0)
    return like_first(call)._replace(dtype=ir.DataType(asked) if asked else call.dtype())


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SHAPE_KEEPING, like_first),
    **dict.fromkeys([*BROADCASTING, *_COMPUTED], _map),
    **dict.fromkeys(["RandomNormalLike", "RandomUniformLike", "Bernoulli", "EyeLike"], _like_with_dtype),
    "Identity": _identity,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "LayerNormalization": _layer_normalization,
    "BatchNormalization": _batch_normalization,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
