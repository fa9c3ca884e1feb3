"""To and from 8 bits, in onnxruntime's order of operations, so that ties round the same way."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import BOOL, FLOAT, INT32, Term, apply, load, number
from workers.iree_backend.kernels.writing.views import UnfitError, View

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


def _scale_and_zero(node: Reading) -> tuple[Term, Term]:
    scale, zero = (node.along(position, node.attribute("axis", 1), node.shape) for position in (1, 2))
    if node.attribute("block_size") or scale.dtype != FLOAT or node.attribute("precision", FLOAT) != FLOAT:
        raise UnfitError("it is in blocks, or not in float32")
    return scale, zero.cast(FLOAT)


def _quantise(node: Reading) -> View:
    scale, zero = _scale_and_zero(node)
    if node[0].is_constant:
        raise UnfitError("it runs once")
    return node.computed(requantised(node[0] / scale, zero, node.dtype))


def _dequantise(node: Reading) -> Term:
    scale, zero = _scale_and_zero(node)
    if node.term(0).dtype not in (*BYTES, INT32) or node.dtype != FLOAT:
        raise UnfitError("no kernel has this type")
    return apply("dequantise", Quantised(node.term(0), zero).centred, scale)


def _quantise_dynamically(node: Reading) -> list[View]:
    """Each row's range comes from the kernel that made the row, if it can. One small kernel then joins them."""
    planner, shape, x = node.planner, node.shape, as_float(node.term(0))
    ends = []
    for op in ("least", "greatest"):
        end = planner.compute(apply(op, x), shape, [len(shape) - 1], collapses=True)
        if any(size != ONE for size in end.shape):
            end = planner.compute(apply(op, load(end)), end.shape, range(len(shape)), collapses=True)
        ends.append(load(end.reshaped(())))
    low, high = apply("below", ends[0], 0), apply("above", ends[1], 0)
    scale = planner.compute(apply("select", apply("oeq", low, high, result=BOOL), 1, (high - low) / 255), ())
    zero = planner.compute(requantised(0 - low / load(scale), number(0), node.dtype), ())
    stored = requantised(x / load(scale.broadcast(shape)), load(zero.broadcast(shape)), node.dtype)
    return [node.computed(stored), scale, zero]


RULES: dict[str, Rule] = {
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "QuantizeLinear": _quantise,
}
