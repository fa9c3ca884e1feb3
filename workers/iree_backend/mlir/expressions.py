"""Spells out an expression of sizes, in the arithmetic of any dialect."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

from passes.symbolic.atoms import Atom, Symbol
from passes.symbolic.expr import Expr

Known = TypeVar("Known")
"""What stands for a number that only a run can tell."""


def computed(
    expression: Expr,
    symbol: Callable[[str], Known],
    combine: Callable[[str, Known | int, Known | int], Known | int],
) -> Known | int:
    """`symbol` finds a dynamic dim by its name. `combine` gets "+", "*", "min", "max", or "//", which rounds down."""

    def of(atom: Atom) -> Known | int:
        if isinstance(atom, Symbol):
            return symbol(atom.name)
        operands = [computed(operand, symbol, combine) for operand in atom.args]
        if atom.op != "broadcast":
            return reduce(partial(combine, atom.op), operands)
        least, most = (reduce(partial(combine, end), operands) for end in ("min", "max"))
        return combine("*", most, combine("min", least, 1))

    total: Known | int = 0
    for atoms, factor in expression.terms:
        term: Known | int = factor
        for atom in atoms:
            term = of(atom) if term == 1 else combine("*", of(atom), term)
        total = term if total == 0 else combine("+", term, total)
    return total
