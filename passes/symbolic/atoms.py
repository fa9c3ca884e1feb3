"""The variables of the polynomials in expr.py, and how their terms are printed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import onnx_ir as ir

    from passes.symbolic.expr import Expr


@dataclass(frozen=True, slots=True)
class Symbol:
    """A size that only a run can tell: dim or element `index` of `source`. The name is its identity."""

    source: ir.Value | None = field(compare=False, repr=False)
    kind: Literal["shape", "value"] = field(compare=False)
    index: int = field(compare=False)
    name: str


@dataclass(frozen=True, slots=True)
class Operation:
    """An atom that polynomials cannot express. The name is its printed form."""

    op: Literal["//", "min", "max", "broadcast"] = field(compare=False)
    args: tuple[Expr, ...] = field(compare=False)
    name: str

    def apply(self, numbers: list[int]) -> int:
        if self.op == "//":
            return numbers[0] // numbers[1]
        if self.op == "broadcast":
            return max(numbers) * min(*numbers, 1)
        return min(numbers) if self.op == "min" else max(numbers)


Atom = Symbol | Operation
Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]


def without(monomial: Monomial, factors: Iterable[Atom]) -> Monomial | None:
    """The monomial divided by `factors`, if it has them all."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def print_terms(terms: list[Term]) -> str:
    if len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1:
        name = terms[0][0][0].name
        return name[1:-1] if name.startswith("(") else name
    text = ""
    for monomial, factor in sorted(terms, key=lambda term: term[1] < 0):
        parts = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + "*".join(parts + [atom.name for atom in monomial])
    return text
