"""Functions of floats that no size passes through: activations, and the transcendental functions."""

from passes.ops.elementwise.operators import broadcast_needs
from passes.ops.record.needs import Needs, exactly, fits
from passes.ops.record.op import BY_ONNX, MICROSOFT, NOT_COMPILED, Op, like_first, nothing, takes
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.info import Output


def _biased_needs(view: NodeView) -> Needs:
    """A bias as long as the last dim."""
    return fits(view[1], view[0][-1:])


def _gated_needs(view: NodeView) -> Needs:
    """Terms of one shape, and a gate for each of their rows."""
    yield from exactly(view, 1, view[0])
    yield from exactly(view, 2, (*view[0][:-1], 1))


def _bias_split_shape(view: NodeView) -> Output:
    *leading, width = view.shape(min_rank=1)
    return Output(view.dtype(), [*leading, width // 2])


def _shrink_thresholds(view: NodeView) -> tuple[float, float]:
    return view.attribute("lambd", 0.5), -view.attribute("lambd", 0.5)


_ACTIVATION = T.ELEMENTWISE | T.FUSIBLE
_OWN_ACTIVATION = _ACTIVATION | T.TAKES_FLOAT32

RECORDS = (
    Op("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Sin Sinh Softsign", like_first, nothing, T.ELEMENTWISE),
    Op("Expm1 Log1p", BY_ONNX, nothing, T.ELEMENTWISE),
    Op("Log", like_first, nothing, T.ELEMENTWISE, values={0: Kind.POSITIVE}),
    Op("Tan", like_first, nothing, T.ELEMENTWISE | T.AMPLIFIES),
    Op("Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Selu", like_first, nothing, _ACTIVATION),
    Op("Sigmoid Softplus Swish Tanh", like_first, nothing, _ACTIVATION),
    Op("Shrink", like_first, nothing, T.ELEMENTWISE, thresholds=_shrink_thresholds),
    Op(
        "ThresholdedRelu",
        like_first,
        nothing,
        T.ELEMENTWISE | T.ANY_OPSET,
        thresholds=lambda view: [view.attribute("alpha", 1.0)],
    ),
    Op("GeGLU SwiGLU", BY_ONNX, broadcast_needs),
    Op("Affine ImageScaler ParametricSoftplus Scale ScaledTanh", BY_ONNX, NOT_COMPILED, T.ANY_OPSET),
    Op("BiasGelu FastGelu", like_first, _biased_needs, _OWN_ACTIVATION, domain=MICROSOFT, attributes={}),
    Op("Gelu", like_first, nothing, _OWN_ACTIVATION, domain=MICROSOFT, attributes={}),
    Op("QuickGelu", like_first, nothing, _OWN_ACTIVATION, domain=MICROSOFT, attributes=takes("alpha")),
    Op("GatedAdd", like_first, _gated_needs, _OWN_ACTIVATION, domain=MICROSOFT, attributes={}),
    Op("BiasAdd", like_first, NOT_COMPILED, domain=MICROSOFT),
    Op("BiasSplitGelu", _bias_split_shape, NOT_COMPILED, domain=MICROSOFT),
)
