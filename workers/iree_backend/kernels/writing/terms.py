"""Formulas over tensors, element by element. A kernel computes them on vectors, between its loads and its stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import ZERO
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import BOOL, FLOAT

REDUCTIONS = ("sum", "mean", "top", "greatest", "least")
"""The top is the greatest of the elements that are not NaN. It is faster, and enough for a softmax."""


def _binary(op: str, *, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """All the views within a term have one shape, which is the term's."""

    op: str
    dtype: ir.DataType
    operands: tuple[Term, ...] = ()
    view: View | None = None
    number: float = 0
    size: Expr = ZERO
    table: tuple[float, ...] = ()
    """One number for each index along the first axis. It follows no change of shape."""

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)

    def cast(self, dtype: ir.DataType) -> Term:
        """Back from `narrowed`, it is the original: values between fused ops are never rounded or packed."""
        if self.op == "narrow" and self.operands[0].dtype == dtype:
            return self.operands[0]
        if self.op == "number" and (self.dtype, dtype) == (ir.DataType.FLOAT16, FLOAT):
            return number(self.number)
        return self if self.dtype == dtype else Term("cast", dtype, (self,))

    def narrowed(self, dtype: ir.DataType) -> Term:
        """A cast that loses nothing, or only precision that the model does not count on losing."""
        if self.op == "cast" and self.operands[0].dtype == dtype:
            return self.operands[0]
        return self if self.dtype == dtype else Term("narrow", dtype, (self,))

    def rewritten(self, leaf: Callable[[Term], Term]) -> Term:
        """With each load replaced."""
        new: dict[Term, Term] = {}
        for term in walk([self]):
            operands = tuple(new[operand] for operand in term.operands)
            if term.view is not None:
                new[term] = leaf(term)
            elif term.op == "cast":
                new[term] = operands[0].cast(term.dtype)
            else:
                new[term] = replace(term, operands=operands) if operands else term
        return new[self]

    def mapped(self, change: Callable[[View], View]) -> Term:
        return self.rewritten(lambda term: load(change(term.view)) if term.view else term)

    def reshaped(self, shape: Sequence[Expr]) -> Term:
        return self.mapped(lambda view: view.reshaped(shape))

    def transposed(self, order: Sequence[int]) -> Term:
        return self.mapped(lambda view: view.transposed(order))

    def broadcast(self, shape: Sequence[Expr]) -> Term:
        return self.mapped(lambda view: view.broadcast(shape))

    def corner(self, kept: Sequence[int]) -> Term:
        """At index 0 of every axis but those `kept`. A scalar has one axis, of one element."""
        return self.mapped(lambda view: replace(view, axes=tuple(view.axes[axis] for axis in kept) or ((),)))

    def views(self) -> list[View]:
        return [term.view for term in walk([self]) if term.view is not None]

    def is_even_along(self, *axes: int) -> bool:
        """Whether it has one value along those axes."""
        return all(view.stride(axis) == ZERO for view in self.views() for axis in axes)

    @property
    def is_constant(self) -> bool:
        return all(view.buffer.is_constant for view in self.views())


def load(view: View) -> Term:
    return Term("load", view.buffer.dtype, view=view)


def number(value: float, dtype: ir.DataType = FLOAT) -> Term:
    return Term("number", dtype, number=value)


def apply(op: str, *operands: Term | float, result: ir.DataType | None = None) -> Term:
    """Numbers take the type of the last term, and so does the result unless it is given."""
    dtype = next(
        (each.dtype for each in reversed(operands) if isinstance(each, Term) and each.dtype != BOOL), FLOAT
    )
    terms = tuple(each if isinstance(each, Term) else number(each, dtype) for each in operands)
    return Term(op, result or dtype, terms)


def walk(roots: Iterable[Term]) -> Iterator[Term]:
    """Each term once, after its operands."""
    seen: set[Term] = set()

    def visit(term: Term) -> Iterator[Term]:
        if term not in seen:
            seen.add(term)
            for operand in term.operands:
                yield from visit(operand)
            yield term

    for root in roots:
        yield from visit(root)
