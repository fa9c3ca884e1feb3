"""Ops that make each element of their result from the elements at the same place."""

import itertools

from passes.graph.ops import BROADCASTING
from passes.ops.needs import Divisor, Needs, broadcast, fits, single
from passes.ops.record import Op, Operands, alike, contrib, nothing


def _broadcasting(given: Operands) -> Needs:
    # A Sum may have thousands of operands, with few distinct shapes.
    for one, other in itertools.combinations(dict.fromkeys(given), 2):
        yield from broadcast(one, other)


def _dividing(given: Operands) -> Needs:
    yield from _broadcasting(given)
    if given.dtype(1).is_integer():
        yield Divisor(1)


def _with_numbers(given: Operands) -> Needs:
    for place in (1, 2):
        yield from single(given[place], f"input {place}")


def _biased(given: Operands) -> Needs:
    return fits(given[1], given[0][-1:])


STANDARD = {
    **alike(
        """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast CastLike Ceil Celu Cos Cosh Elu Erf Exp
        Expm1 Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal
        Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""",
        Op(nothing),
    ),
    **dict.fromkeys((*BROADCASTING, "GeGLU", "SwiGLU"), Op(_broadcasting)),
    **alike("Div Mod", Op(_dividing)),
    **alike("Clip Dropout", Op(_with_numbers)),
}
CONTRIBUTED = {
    **alike("BiasGelu FastGelu", contrib(_biased)),
    "Gelu": contrib(nothing),
    "QuickGelu": contrib(nothing, "alpha"),
}
