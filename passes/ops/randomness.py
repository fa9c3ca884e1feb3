"""Ops that draw random numbers. To compile them, `passes.opsets.randomness` spells them out in other ops."""

from passes.ops.layout.creation import like_with_dtype
from passes.ops.record.needs import Needs, singles
from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op, like_first
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView
from passes.symbolic.info import DT, Output


def _dropout_shape(view: NodeView) -> list[Output]:
    data = like_first(view)
    return [data, data._replace(dtype=DT.BOOL if view.opset >= 10 else data.dtype)]


def _dropout_needs(view: NodeView) -> Needs:
    """One ratio and one mode."""
    return singles(view, 1, 2)


RECORDS = (
    # It is random only if its third operand turns it on.
    Op("Dropout", _dropout_shape, _dropout_needs, T.RANDOM | T.EXACT, deciding=(1, 2)),
    Op(
        "Bernoulli RandomNormalLike RandomUniformLike", like_with_dtype, NOT_COMPILED, T.RANDOM | T.READS_TYPE
    ),
    Op("Multinomial RandomNormal RandomUniform", BY_ONNX, NOT_COMPILED, T.RANDOM),
)
