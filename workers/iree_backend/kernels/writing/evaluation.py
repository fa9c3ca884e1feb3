"""Turns terms into code, for one row and one span of columns."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx_ir import DataType

from passes.symbolic.expr import ONE, ZERO
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Axis, Buffer, View
from workers.iree_backend.mlir.elements import BOOL, FLOAT, INT32, INT64, UINT8, stored
from workers.iree_backend.mlir.fast_functions import above, below, erf, exp, sigmoid, softplus, tanh
from workers.iree_backend.mlir.llvm import Pointer, fenced, round_to_even
from workers.iree_backend.mlir.sizes import Index, leftover
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, listed, looked_up

READABLE = frozenset(
    DataType[name]
    for name in ("FLOAT", "FLOAT16", "BFLOAT16", "BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64")
)
"""The types that a kernel can load."""

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"min": Value.minimum, "max": Value.maximum, "above": above, "below": below},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "select": Value.choose},
    **{
        name: lambda a, b, name=name: a.compared(name, b)
        for name in ("oeq", "olt", "ole", "uno", "eq", "slt", "sle", "sgt", "sge")
    },
    **{
        name: lambda x, name=name: x.apply(name)
        for name in ("arith.negf", "math.absf", "math.sqrt", "math.floor", "math.ceil")
    },
    **{
        "exp": exp,
        "sigmoid": sigmoid,
        "softplus": softplus,
        "erf": erf,
        "tanh": tanh,
        "round": round_to_even,
    },
    # Unlike `above`, this gives the bound for NaN, which no integer could hold.
    "at_least": lambda x, bound: (x > bound).choose(x, bound),
    "dequantise": operator.mul,
}


@dataclass(frozen=True)
class Frame:
    """What a kernel's body is written in: its code, its buffers, and which of its workgroups this is."""

    code: KernelCode
    pointers: Mapping[Buffer, Pointer]
    workgroup: tuple[Value, Value, Value]

    def offset(self, axis: Axis, index: Index) -> Index:
        total: Index = 0
        for place, (size, stride) in reversed(list(enumerate(axis))):
            count = self.code.size(size)
            if stride != ZERO:
                total = total + (leftover(index, count) if place else index) * self.code.size(stride)
            index = index // count if place else index
        return total

    def address(self, view: View, *indices: Index) -> Pointer:
        """Axes past the given indices are at 0."""
        offsets = (self.offset(axis, index) for axis, index in zip(view.axes, indices, strict=False))
        return self.pointers[view.buffer] + sum(offsets, self.code.size(view.offset))

    def element(self, term: Term, *indices: Index) -> Value:
        """With no indices, the first."""
        *leading, last = indices or (0,)
        return Evaluation(self, *leading, span=Span(last, 0))(term)


class Evaluation:
    """Terms at `indices` along their leading axes and `span` along the last. What is even there stays a scalar."""

    def __init__(
        self, frame: Frame, *indices: Index, span: Span, known: Mapping[Term, Value] | None = None
    ) -> None:
        self._frame, self._indices, self._span = frame, indices, span
        self._known = dict(known or {})

    def __call__(self, term: Term) -> Value:
        if term not in self._known:
            self._known[term] = self._computed(term)
        return self._known[term]

    def vector(self, term: Term) -> Value:
        return self(term).spread(self._span.lanes)

    def store(self, term: Term, view: View) -> None:
        """The view is dense along its last axis."""
        value = self.vector(term)
        value = value.to(UINT8) if term.dtype == BOOL else value
        self._frame.address(view, *self._indices, self._span.start).store(value, self._span.mask)

    def _computed(self, term: Term) -> Value:
        code = self._frame.code
        if term.view is not None:
            value = self._loaded(term.view)
            return value.converted("trunci", BOOL) if term.dtype == BOOL else value
        if term.op == "number":
            return code.constant(term.number, term.dtype)
        if term.op == "table":
            return looked_up(term.table, code.number(self._indices[0]))
        if term.op == "size":
            return code.number(code.size(term.size)).to(FLOAT)
        if term.op in ("place", "look_up"):
            return self._at_place(term)
        operands = [self(operand) for operand in term.operands]
        if term.op in ("cast", "narrow"):
            return _cast(operands[0], term.dtype)
        if term.op == "sub" and term.operands[0].op in ("dequantise", "mul") and term.dtype == FLOAT:
            # A product that was not rounded would differ from its own mean or maximum, which was.
            operands[0] = fenced(operands[0])
        return _OPERATIONS[term.op](*operands)

    def _loaded(self, view: View, further: Index = 0) -> Value:
        """`further` is added to each element's offset."""
        frame, span = self._frame, self._span
        start = frame.address(view, *self._indices)
        is_scattered = isinstance(further, Value) and further.lanes
        if view.stride(-1) == ZERO and not is_scattered:
            return (start + further).load()
        if (view.stride(-1) == ONE and not is_scattered) or not span.lanes:
            return (frame.address(view, *self._indices, span.start) + further).load(span.lanes, span.mask)
        return (start + (frame.offset(view.axes[-1], self._columns) + further)).load(span.lanes, span.mask)

    @property
    def _columns(self) -> Index:
        span = self._span
        return listed(self._frame.code, range(span.lanes), INT64) + span.start if span.lanes else span.start

    def _at_place(self, term: Term) -> Value:
        """Its first operand is not loaded. It only has the view."""
        frame, (view,) = self._frame, term.operands[0].views()
        if term.op == "look_up":
            return self._loaded(view, self(term.operands[1]))
        offsets = [frame.offset(axis, index) for axis, index in zip(view.axes, self._indices, strict=False)]
        offsets += [] if view.stride(-1) == ZERO else [frame.offset(view.axes[-1], self._columns)]
        return frame.code.number(sum(offsets, frame.code.size(view.offset)))


def _cast(value: Value, target: DataType) -> Value:
    """Between floats and narrow integers it goes by way of int32, which vector units convert. A float must fit."""
    is_to_float = target.is_floating_point()
    if (value.is_float and not is_to_float) or (is_to_float and not value.is_signed):
        value = value.to(INT32)
    return value.to(stored(target))
