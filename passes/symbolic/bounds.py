"""Proving that an expression is never negative, given that no symbol is."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from passes.symbolic.atoms import Atom, Operation, Symbol, without

if TYPE_CHECKING:
    from passes.symbolic.expr import Expr

LARGEST_DIM = 2**31 - 1


def interval(expr: Expr, largest: float = inf) -> tuple[float, float]:
    """Limits on the value, given that no symbol is above `largest`."""
    lows, highs = [], []
    for monomial, factor in expr.terms:
        ends: list[float] = [factor]
        for atom in monomial:
            own = _atom_interval(atom, largest)
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in own]
        lows.append(min(ends))
        highs.append(max(ends))
    return sum(lows), sum(highs)


def _atom_interval(atom: Atom, largest: float) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return 0, largest
    lows, highs = zip(
        *(arg.bounds() if largest == inf else interval(arg, largest) for arg in atom.args), strict=True
    )
    if atom.op in ("min", "max"):
        pick = min if atom.op == "min" else max
        return pick(lows), pick(highs)
    if atom.op == "//" and (divisor := atom.args[1].constant):
        low, high = (end if abs(end) == inf else end // divisor for end in (lows[0], highs[0]))
        return low, high
    if min(lows) < 0:
        # A quotient is no larger than its dividend, and dims that broadcast are not really negative.
        most = inf if largest == inf else max(-lows[0], highs[0]) if atom.op == "//" else max(highs)
        return -most, most
    return (0, highs[0]) if atom.op == "//" else (max(lows) if min(lows) else 0, max(highs))


def proves_nonnegative(expr: Expr, depth: int) -> bool:
    """By intervals, or else by replacing one operation with what bounds it, at most `depth` times."""
    low, high = expr.bounds()
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    choices = [
        (atom, type(expr)([(without(monomial, [atom]) or (), factor)]), factor > 0)
        for monomial, factor in expr.terms
        for atom in monomial
        if isinstance(atom, Operation) and (atom.op in ("min", "max") or atom.args[1].constant)
    ]
    # Splitting into cases that must all hold loses nothing, so it goes first.
    choices.sort(key=lambda choice: choice[0].op != ("min" if choice[2] else "max"))
    for atom, scale, rising in choices:
        if (scale if rising else -scale).bounds()[0] < 0:
            continue
        rest = expr - scale * expr.of(atom)
        if atom.op == "//":
            top, divisor = atom.args
            bound = rest * divisor + scale * (top - divisor + 1 if rising else top) + divisor - 1
            return proves_nonnegative(bound, depth - 1)
        cases = (proves_nonnegative(rest + scale * arg, depth - 1) for arg in atom.args)
        return any(cases) if (atom.op == "max") == rising else all(cases)
    return False
