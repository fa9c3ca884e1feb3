"""The elements of an elementwise op's result, computed as onnxruntime would. None means unknown."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from passes.ops.elementwise import ratios
from passes.ops.record.broadcasting import broadcast
from passes.ops.record.contents import grid, small_shape
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, FLOATS, INTEGERS, Element, Output, Ratio


@dataclass(frozen=True)
class Arithmetic:
    """The shape rule of an elementwise op, made from what it does to one element of each operand."""

    on_integers: Callable[..., Expr | None] | None = None
    """Gets the view, and an expression for each operand."""
    on_floats: Callable[..., Any] | None = None
    """Gets numpy's numbers. Only for an op whose rounding IEEE 754 fixes."""
    grows: bool = False
    """Its result may overflow where its operands do not."""
    gives_bool: bool = False

    def __call__(self, view: NodeView) -> Output:
        dtype = DT.BOOL if self.gives_bool else view.dtype()
        return mapped(view, dtype, lambda *operands: self._element(view, dtype, operands))

    def _element(self, view: NodeView, dtype: ir.DataType | None, operands: Sequence[Element]) -> Element:
        if all(isinstance(operand, Expr) for operand in operands):
            result = None if self.on_integers is None else self.on_integers(view, *operands)
            is_bounded = result is not None and result.constant is None and not self.grows
            return result if is_bounded else fit(view, result, dtype)
        # onnxruntime computes float16 in float32, and rounds at places of its own choosing.
        if None in operands or (source := view.dtype()) not in (DT.FLOAT, DT.DOUBLE) or source is None:
            return None
        if any(isinstance(operand, Ratio) for operand in operands):
            return ratios.compute(view, operands)
        numbers = [operand.constant if isinstance(operand, Expr) else operand for operand in operands]
        if self.on_floats is None or None in numbers:
            return None
        with np.errstate(all="ignore"):
            typed = [np.array(number, source.numpy()) for number in numbers]
            if view.op == "Pow" and typed[1].item() != numbers[1]:  # Its exponent may be of a wider type.
                return None
            number = self.on_floats(*typed)
        if number is None or np.isnan(number):
            return None
        return Expr.of(int(number)) if dtype == DT.BOOL else float(number)


def mapped(view: NodeView, dtype: ir.DataType | None, compute: Callable[..., Element]) -> Output:
    """The operands' broadcast. If it is small, `compute` gets one element of each operand at a time."""
    infos = [view.input(place) for place in range(len(view.inputs) or 1)]
    for info in infos:
        if info.shape is None:
            return Output(dtype, None, reason=info.reason)
    shape = broadcast([info.shape or () for info in infos])
    if infos[0].elements is None or (dims := small_shape(shape)) is None:
        return Output(dtype, shape)
    columns = [np.broadcast_to(np.asarray(grid(info), object), dims).ravel() for info in infos]
    return Output(dtype, shape, [compute(*row) for row in zip(*columns, strict=True)])


def extreme(op: Literal["min", "max"], of_floats: Callable[[Any, Any], Any]) -> Arithmetic:
    return Arithmetic(lambda view, *items: view.extremum(op, items), lambda *items: reduce(of_floats, items))


def cast(view: NodeView, element: Element, target: ir.DataType | None) -> Element:
    if element is None or target is None or target not in INTEGERS | FLOATS:
        return None
    if isinstance(element, Expr) and target in INTEGERS:
        return differs(view, element, Expr.of(0)) if target == DT.BOOL else fit(view, element, target)
    if isinstance(element, Expr) and element.constant is None:
        return ratios.held(view, Ratio(element), target)
    if isinstance(element, Ratio):
        if target in FLOATS:
            return ratios.held(view, element, target)
        whole = None if target == DT.BOOL else truncated(view, element.top, Expr.of(element.bottom))
        return fit(view, whole, target)
    number = element.constant or 0 if isinstance(element, Expr) else element
    if target in FLOATS:
        with np.errstate(all="ignore"):
            wide = np.array(number)  # onnxruntime reaches float16 by way of float32
            return float((wide.astype(np.float32) if target == DT.FLOAT16 else wide).astype(target.numpy()))
    if target == DT.BOOL:
        return Expr.of(int(number != 0))
    return fit(view, Expr.of(int(number)), target) if math.isfinite(number) else None


def fit(view: NodeView, expr: Expr | None, dtype: ir.DataType | None) -> Expr | None:
    """Drops a result that may overflow."""
    return expr if expr is not None and view.holds_exactly(expr, dtype) else None


def survives_doubles(view: NodeView, items: Sequence[Expr]) -> bool:
    """onnxruntime computes some ops on integers by way of doubles."""
    return all(view.holds_exactly(item, DT.DOUBLE) for item in items)


def truncated(view: NodeView, top: Expr, bottom: Expr) -> Expr | None:
    """Integer division as in C, toward zero."""
    if bottom.constant == 0:
        return None
    if not view.nonnegative(bottom):
        if not view.nonnegative(-bottom):
            return None
        top, bottom = -top, -bottom
    quotient = top // bottom
    if view.nonnegative(top) or quotient * bottom == top:
        return quotient
    return view.extremum("max", [top, 0]) // bottom - view.extremum("max", [-top, 0]) // bottom


def select(*operands: Element) -> Element:
    condition, yes, no = operands
    if not isinstance(condition, Expr):
        return None
    if condition.constant is not None:
        chosen = yes if condition.constant else no
        return None if repr(chosen) == "-0.0" else chosen  # onnxruntime may lose that sign.
    return no + condition * (yes - no) if isinstance(yes, Expr) and isinstance(no, Expr) else None


def differs(view: NodeView, a: Expr, b: Expr) -> Expr:
    return Expr.of(1) if (a - b).is_known_not(0) else view.is_positive(a - b) + view.is_positive(b - a)


def remainder(view: NodeView, a: Expr, b: Expr) -> Expr | None:
    if b.constant == 0 or (view.attribute("fmod") and not survives_doubles(view, [a, b])):
        return None
    quotient = truncated(view, a, b) if view.attribute("fmod") else a // b
    return None if quotient is None else a - quotient * b


def power(view: NodeView, base: Expr, exponent: Expr) -> Expr | None:
    most = 64 if base.constant is not None else 8 // base.complexity()
    if exponent.constant is None or not 0 <= exponent.constant <= most:
        return None
    result = reduce(operator.mul, [base] * exponent.constant, Expr.of(1))
    return result if survives_doubles(view, [result]) else None


def exact_power(base: Any, exponent: Any) -> Any:
    """Libraries round powers differently, so only one that needs no rounding is known."""
    result = np.power(np.float64(base), np.float64(exponent))
    return result if result == np.float32(result) else None
