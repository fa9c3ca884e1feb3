"""Where each quantised op takes its stored integers, their scales and their zero points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

_Operand = TypeVar("_Operand")


class Places(NamedTuple):
    """Among the op's operands. A result has no place for its data."""

    data: int | None
    scale: int | None
    zero_point: int


@dataclass(frozen=True)
class Signature:
    operands: tuple[Places, ...] = ()
    result: Places | None = None
    bias: int | None = None
    """An int32 operand that is added to the sums."""
    is_product: bool = False
    """It sums products, and its last operand is their weight."""


_UNARY = Signature((Places(0, 1, 2),), Places(None, 3, 4))
_PAIR = (Places(0, 1, 2), Places(3, 4, 5))
_INTEGER_PRODUCT = Signature((Places(0, None, 2), Places(1, None, 3)), is_product=True)
_SIGNATURES = {
    "ConvInteger": _INTEGER_PRODUCT,
    "DequantizeLinear": Signature((Places(0, 1, 2),)),
    "DynamicQuantizeMatMul": Signature((Places(1, 2, 3),), is_product=True),
    "MatMulInteger": _INTEGER_PRODUCT,
    "MatMulIntegerToFloat": Signature((Places(0, 2, 4), Places(1, 3, 5)), is_product=True),
    "QAttention": Signature((Places(0, 3, 6), Places(1, 4, 7)), is_product=True),
    "QGemm": Signature(_PAIR, Places(None, 7, 8), bias=6, is_product=True),
    "QLinearAdd": Signature(_PAIR, Places(None, 6, 7)),
    "QLinearAveragePool": _UNARY,
    "QLinearConv": Signature(_PAIR, Places(None, 6, 7), bias=8, is_product=True),
    "QLinearGlobalAveragePool": _UNARY,
    "QLinearLeakyRelu": _UNARY,
    "QLinearMatMul": Signature(_PAIR, Places(None, 6, 7), is_product=True),
    "QLinearMul": Signature(_PAIR, Places(None, 6, 7)),
    "QLinearSigmoid": _UNARY,
    "QLinearSoftmax": _UNARY,
    "QLinearWhere": Signature((Places(1, 2, 3), Places(4, 5, 6)), Places(None, 7, 8)),
    "QuantizeLinear": Signature(result=Places(None, 1, 2)),
}


def signature(op_type: str, operand_count: int) -> Signature:
    """Empty for an op that is not quantised."""
    if op_type == "QLinearConcat":
        triples = (Places(at, at + 1, at + 2) for at in range(2, operand_count, 3))
        return Signature(tuple(triples), Places(None, 0, 1))
    return _SIGNATURES.get(op_type, Signature())


def operand_at(operands: Sequence[_Operand], place: int | None) -> _Operand | None:
    return None if place is None or place >= len(operands) else operands[place]
