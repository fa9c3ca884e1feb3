"""Terms of 8 bits, in onnxruntime's order of operations, so that ties round the same way."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.elements import FLOAT

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Quantised:
    """Integers, and their zero point as a float."""

    stored: Term
    zero: Term

    @classmethod
    def behind(cls, term: Term) -> tuple[Self, Term] | None:
        """The bytes that `term` is dequantised from, if it is, and their scale."""
        if term.op != "dequantise":
            return None
        centred, scale = term.operands
        widened, zero = centred.operands
        is_of_bytes = widened.op == "cast" and widened.operands[0].dtype in BYTES
        return (cls(widened.operands[0], zero), scale) if is_of_bytes else None

    @property
    def centred(self) -> Term:
        return self.stored.cast(FLOAT) - self.zero

    def stored_as(self, dtype: ir.DataType) -> tuple[Term, Term]:
        """The same differences, as bytes and a zero point of the other sign if need be."""
        shift = int(dtype.min - self.stored.dtype.min)
        stored = (self.stored.cast(FLOAT) + shift).narrowed(dtype) if shift else self.stored
        return stored, (self.zero + shift).narrowed(dtype)


def requantised(scaled: Term, zero: Term, dtype: ir.DataType) -> Term:
    if dtype not in BYTES:
        raise UnfitError("kernels quantise only to bytes")
    shifted = apply("round", scaled) + zero.cast(FLOAT)
    return apply("below", apply("at_least", shifted, int(dtype.min)), int(dtype.max)).narrowed(dtype)
