"""Turns terms into code, for one row and one span of columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from passes.symbolic.expr import ONE, ZERO
from workers.iree_backend.kernels.writing import functions
from workers.iree_backend.kernels.writing.terms import BOOL, FLOAT, Term
from workers.iree_backend.kernels.writing.views import Axis, Buffer, View
from workers.iree_backend.mlir.builder import BYTES, Code, Index, Pointer, Span, Value

ELEMENTS = {
    ir.DataType[name]: element
    for name, element in {
        **{"FLOAT": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16", "BOOL": "i8", "INT8": "i8", "UINT8": "i8"},
        **{"INT16": "i16", "INT32": "i32", "INT64": "i64"},
    }.items()
}
"""How each type that a kernel can read lies in memory."""

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{
        name: lambda a, b, name=name: a.code.binary(name, a, b)
        for name in ("add", "sub", "mul", "div", "min", "max", "and", "or")
    },
    **{
        name: lambda a, b, name=name: a.code.compare(a, name, b)
        for name in ("oeq", "olt", "ole", "uno", "eq", "slt", "sle", "sgt", "sge")
    },
    **{
        name: lambda x, name=name: x.code.apply(name, x)
        for name in ("arith.negf", "math.absf", "math.sqrt", "math.floor", "math.ceil")
    },
    "round": lambda x: x.code.generic("llvm.intr.roundeven", [x], "", x.element, x.lanes),
    "not": lambda x: ~x,
    "select": lambda condition, a, b: a.code.select(condition, a, b),
    "above": lambda x, bound: x.code.above(x, bound),
    "below": lambda x, bound: x.code.below(x, bound),
    # Unlike `above`, this gives the bound for NaN, which no integer could hold.
    "at_least": lambda x, bound: x.code.select(x.code.compare(x, "ogt", bound), x, bound),
    "dequantise": lambda centred, scale: centred * scale,
    **{name: getattr(functions, name) for name in ("exp", "sigmoid", "erf", "tanh")},
}


@dataclass(frozen=True)
class Frame:
    """What a kernel's body is written in: its code, its buffers, and which of its workgroups this is."""

    code: Code
    pointers: Mapping[Buffer, Pointer]
    workgroup: tuple[Value, Value, Value]

    def offset(self, axis: Axis, index: Index) -> Index:
        total: Index = 0
        for place, (size, stride) in reversed(list(enumerate(axis))):
            count = self.code.size(size)
            if stride != ZERO:
                total = total + (index % count if place else index) * self.code.size(stride)
            index = index // count if place else index
        return total

    def address(self, view: View, *indices: Index) -> Pointer:
        """Axes past the given indices are at 0."""
        offsets = (self.offset(axis, index) for axis, index in zip(view.axes, indices, strict=False))
        return self.pointers[view.buffer] + sum(offsets, self.code.size(view.offset))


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
        return self._frame.code.value(self(term), "", self._span.lanes)

    def store(self, term: Term, view: View) -> None:
        """The view is dense along its last axis."""
        value = self.vector(term)
        value = value.code.convert("extui", value, "i8") if term.dtype == BOOL else value
        self._frame.address(view, *self._indices, self._span.start).store(value, self._span.mask)

    def _computed(self, term: Term) -> Value:
        code = self._frame.code
        if term.view is not None:
            value = self._loaded(term.view)
            return code.convert("trunci", value, "i1") if term.dtype == BOOL else value
        if term.op == "number":
            is_condition = term.dtype == BOOL
            value = code.value(term.number, ELEMENTS[term.dtype])
            return code.convert("trunci", value, "i1") if is_condition else value
        if term.op == "table":
            return code.looked_up(term.table, self._indices[0])
        if term.op == "size":
            return code.convert("sitofp", code.value(code.size(term.size), "i64"), "f32")
        operands = [self(operand) for operand in term.operands]
        if term.op in ("cast", "narrow"):
            return _cast(operands[0], term.operands[0].dtype, term.dtype)
        if term.op == "sub" and term.operands[0].op in ("dequantise", "mul") and term.dtype == FLOAT:
            # A product that was not rounded would differ from its own mean or maximum, which was.
            operands[0] = code.rounded(operands[0])
        return _OPERATIONS[term.op](*operands)

    def _loaded(self, view: View) -> Value:
        frame, span = self._frame, self._span
        if view.stride(-1) == ZERO:
            return frame.address(view, *self._indices).load()
        if view.stride(-1) == ONE or not span.lanes:
            return frame.address(view, *self._indices, span.start).load(span.lanes, span.mask)
        offsets = frame.offset(view.axes[-1], frame.code.counting(span.lanes) + span.start)
        return (frame.address(view, *self._indices) + offsets).load(span.lanes, span.mask)


def _cast(value: Value, source: ir.DataType, target: ir.DataType) -> Value:
    """To or from float32, or between integers. A float must fit the integer that it becomes."""
    code, element = value.code, ELEMENTS[target]
    is_unsigned = source in (BOOL, ir.DataType.UINT8)
    if source.is_floating_point() and target.is_floating_point():
        return code.convert("extf" if target == FLOAT else "truncf", value, element)
    if target.is_floating_point():
        value = code.convert("extui", value, "i32") if is_unsigned else value
        return code.convert("sitofp", value, element)
    if source.is_floating_point():
        value, is_unsigned = code.convert("fptosi", value, "i32"), False
    is_narrower = BYTES[element] < BYTES.get(value.element, 0)
    return code.convert("trunci" if is_narrower else "extui" if is_unsigned else "extsi", value, element)
