"""Integer expressions over sizes, in a normal form.

An expression is a polynomial whose variables are atoms: symbols, and the operations in atoms.py.
`a % b` is held as `a - b*(a//b)`, so that padding to a multiple divides exactly. Every symbol is >= 0.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from math import gcd, inf, prod
from typing import Literal

from passes.symbolic.atoms import Atom, Monomial, Operation, Symbol, Term, print_terms, without
from passes.symbolic.bounds import interval, proves_nonnegative

__all__ = ["ONE", "ZERO", "Expr", "Symbol", "broadcast_of", "extremum", "product", "total"]

_name = operator.attrgetter("name")


class Expr:
    """An immutable expression. Build one with `of` or `parse`, and the operators."""

    __slots__ = ("_constant", "_range", "_terms", "_text")

    def __init__(self, terms: Iterable[Term]) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, factor in terms:
            sums[monomial] = sums.get(monomial, 0) + factor
        kept = [term for term in sums.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: (-len(term[0]), [atom.name for atom in term[0]]))
        self._terms = tuple(kept)
        self._constant = None if kept and kept[0][0] else sums.get((), 0)
        self._text = print_terms(kept) if self._constant is None else str(self._constant)
        self._range: tuple[float, float] | None = None

    @staticmethod
    def of(item: int | Atom | Expr) -> Expr:
        if isinstance(item, Expr):
            return item
        if isinstance(item, Symbol | Operation):
            return Expr([((item,), 1)])
        return _SMALL.get(item) or Expr([((), operator.index(item))])

    @staticmethod
    def parse(text: str, symbols: Mapping[str, Symbol] | None = None) -> Expr:
        """Reads what `str` prints. A name that is not in `symbols` becomes a symbol with no source."""
        try:
            return _read(ast.parse(text.strip(), mode="eval").body, symbols or {})
        except (SyntaxError, ValueError, RecursionError, MemoryError, ZeroDivisionError) as error:
            raise ValueError(f"{text!r} is not an expression of sizes: {error}") from None

    @property
    def terms(self) -> tuple[Term, ...]:
        """(product of atoms, coefficient) pairs, highest degree first."""
        return self._terms

    @property
    def constant(self) -> int | None:
        return self._constant

    def atom(self) -> Atom | None:
        """The atom, if the expression is nothing else."""
        if len(self._terms) == 1 and self._terms[0][1] == 1 and len(self._terms[0][0]) == 1:
            return self._terms[0][0][0]
        return None

    def singleton(self) -> Symbol | None:
        """The symbol, if the expression is nothing else."""
        atom = self.atom()
        return atom if isinstance(atom, Symbol) else None

    def symbols(self) -> tuple[Symbol, ...]:
        """Each symbol once, in printed order."""
        found: dict[Symbol, None] = {}
        for monomial, _ in self._terms:
            for atom in monomial:
                inner = [atom] if isinstance(atom, Symbol) else [s for a in atom.args for s in a.symbols()]
                found.update(dict.fromkeys(inner))
        return tuple(found)

    def complexity(self) -> int:
        """The number of terms and atoms at any depth: a measure of length that is blind to names."""
        return len(self._terms) + sum(
            1 if isinstance(atom, Symbol) else 1 + sum(arg.complexity() for arg in atom.args)
            for monomial, _ in self._terms
            for atom in monomial
        )

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """The value at `sizes`, by symbol name. A missing name is a KeyError."""
        total = 0
        for monomial, factor in self._terms:
            for atom in monomial:
                if isinstance(atom, Symbol):
                    factor *= sizes[atom.name]
                else:
                    factor *= atom.apply([arg.evaluate(sizes) for arg in atom.args])
            total += factor
        return total

    def substitute(self, replacements: Mapping[str, Expr | Symbol | int]) -> Expr:
        """Replaces symbols by name, all at once, and normalises."""

        def replaced(atom: Atom) -> Expr:
            if isinstance(atom, Symbol):
                return Expr.of(replacements.get(atom.name, atom))
            args = [arg.substitute(replacements) for arg in atom.args]
            if atom.op == "broadcast":
                return broadcast_of(args)
            return args[0] // args[1] if atom.op == "//" else extremum(atom.op, args)

        if self._constant is not None:
            return self
        return total(product([factor, *map(replaced, monomial)]) for monomial, factor in self._terms)

    def bounds(self) -> tuple[float, float]:
        """Limits that the value never passes. They may be infinite, and need not be tight."""
        if self._range is None:
            self._range = interval(self)
        return self._range

    def is_constant(self, number: int) -> bool:
        return self._constant == number

    def is_known_nonnegative(self) -> bool:
        return proves_nonnegative(self, depth=4)

    def is_known_not(self, number: int) -> bool:
        """Whether no sizes give `number`. False means "not proved"."""
        gap = self - number
        step = gcd(*(factor for monomial, factor in gap._terms if monomial))
        if step > 1 and dict(gap._terms).get((), 0) % step:
            return True
        return (gap - 1).is_known_nonnegative() or (-1 - gap).is_known_nonnegative()

    def is_known_not_one(self) -> bool:
        return self.is_known_not(1)

    def is_known_not_negative_one(self) -> bool:
        return self.is_known_not(-1)

    def __add__(self, other: Expr | int) -> Expr:
        other = Expr.of(other)
        if self._constant is not None and other._constant is not None:
            return Expr.of(self._constant + other._constant)
        return Expr(self._terms + other._terms)

    def __mul__(self, other: Expr | int) -> Expr:
        other = Expr.of(other)
        if self._constant is not None and other._constant is not None:
            return Expr.of(self._constant * other._constant)
        if self._constant == 1 or other._constant == 1:
            return other if self._constant == 1 else self
        return Expr((tuple(sorted(m + n, key=_name)), a * b) for m, a in self._terms for n, b in other._terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return Expr((monomial, -factor) for monomial, factor in self._terms)

    def __sub__(self, other: Expr | int) -> Expr:
        return Expr([*self._terms, *((monomial, -factor) for monomial, factor in Expr.of(other)._terms)])

    def __rsub__(self, other: int) -> Expr:
        return Expr.of(other) - self

    def __floordiv__(self, other: Expr | int) -> Expr:
        other = Expr.of(other)
        return _divide(self, other) if other._constant is None else _divide_by_number(self, other._constant)

    def __rfloordiv__(self, other: int) -> Expr:
        return Expr.of(other) // self

    def __mod__(self, other: Expr | int) -> Expr:
        return self - (self // other) * other

    def __rmod__(self, other: int) -> Expr:
        return Expr.of(other) % self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Expr({self._text!r})"


_SMALL = {number: Expr([((), number)]) for number in range(-2, 130)}
_EXTREMA: tuple[Literal["min", "max"], ...] = ("min", "max")
ZERO, ONE = _SMALL[0], _SMALL[1]


def total(items: Iterable[Expr]) -> Expr:
    return Expr(term for item in items for term in item.terms)


def product(items: Iterable[Expr | int]) -> Expr:
    return Expr.of(prod(items, start=ONE))


def extremum(
    op: Literal["min", "max"],
    items: Iterable[Expr | int],
    nonnegative: Callable[[Expr], bool] = Expr.is_known_nonnegative,
) -> Expr:
    """The least or greatest item. `nonnegative` may know more than the expressions do."""
    sign = 1 if op == "max" else -1
    kept: list[Expr] = []
    candidates = {flat for item in items for flat in _flatten(op, Expr.of(item))}
    for item in sorted(candidates, key=lambda item: (item.complexity(), str(item))):
        if not any(nonnegative((rival - item) * sign) for rival in kept):
            kept = [rival for rival in kept if not nonnegative((item - rival) * sign)] + [item]
    if len(kept) == 1:
        return kept[0]
    # What the items share moves outside, so that max(n - 1, 0) + 1 and max(n, 1) meet.
    tables = [dict(item.terms) for item in kept]
    monomials = {monomial for table in tables for monomial in table if monomial}
    shared = Expr((monomial, min(table.get(monomial, 0) for table in tables)) for monomial in monomials)
    kept = [item - shared for item in kept]
    if any(len(_flatten(op, item)) > 1 for item in kept):
        return shared + extremum(op, kept)
    offset = min(dict(item.terms).get((), 0) for item in kept if item.constant is None)
    kept = sorted((item - offset for item in kept), key=lambda item: (item.constant is not None, str(item)))
    return shared + offset + Expr.of(Operation(op, tuple(kept), f"{op}({', '.join(map(str, kept))})"))


def broadcast_of(dims: Iterable[Expr]) -> Expr:
    """What dims broadcast to when any of them may be 1: the largest, except that 0 against 1 gives 0."""
    args = sorted(set(dims), key=str)
    if len(args) == 2 and ONE in args:
        return args[args[0] == ONE]
    if len(args) == 1 and args[0].is_known_nonnegative():
        return args[0]
    if len(args) == 1 or any(arg.constant is not None for arg in args):
        return extremum("max", args) * extremum("min", [*args, ONE])
    listed = ", ".join(map(str, args))
    return Expr.of(Operation("broadcast", tuple(args), f"(max({listed})*min({listed}, 1))"))


def _flatten(op: str, item: Expr) -> list[Expr]:
    """Operands of `op` that together stand for `item`: min(a, b) + c is min(a + c, b + c)."""
    nested = [
        (monomial[0], factor)
        for monomial, factor in item.terms
        if len(monomial) == 1 and isinstance(monomial[0], Operation) and monomial[0].op in _EXTREMA
    ]
    if len(nested) != 1 or (nested[0][0].op == op) != (nested[0][1] > 0):
        return [item]
    atom, factor = nested[0]
    rest = item - Expr.of(atom) * factor
    return [flat for arg in atom.args for flat in _flatten(op, rest + arg * factor)]


def _floor(top: Expr, bottom: Expr) -> Expr:
    left = f"({top})" if len(top.terms) > 1 else str(top)
    right = str(bottom) if bottom.constant is not None or bottom.singleton() else f"({bottom})"
    return Expr.of(Operation("//", (top, bottom), f"({left}//{right})"))


def _divide_by_number(top: Expr, divisor: int) -> Expr:
    if top.constant is not None or divisor == 0:
        return Expr.of((top.constant or 0) // divisor)
    if divisor < 0:
        return _divide_by_number(-top, -divisor)
    whole = Expr((monomial, factor // divisor) for monomial, factor in top.terms)
    rest = Expr((monomial, factor % divisor) for monomial, factor in top.terms)
    if rest.constant is not None:
        return whole
    common = gcd(divisor, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        return whole + Expr((m, factor // common) for m, factor in rest.terms) // (divisor // common)
    if 2 * rest.terms[0][1] > divisor:  # so that -(-n//k) and (n + k - 1)//k meet
        return whole - (divisor - 1 - rest) // divisor
    for monomial, factor in rest.terms:
        inner = monomial[0] if factor == 1 and len(monomial) == 1 else None
        if isinstance(inner, Operation) and inner.op == "//" and (first := inner.args[1].constant):
            return whole + (inner.args[0] + (rest - Expr.of(inner)) * first) // (first * divisor)
    for op in _EXTREMA:  # division keeps the order, so it can move inside
        if len(parts := _flatten(op, rest)) > 1:
            return whole + extremum(op, [part // divisor for part in parts])
    low, high = rest.bounds()
    if low > -inf and high < inf and low // divisor == high // divisor:
        return whole + int(low // divisor)
    return whole + _floor(rest, Expr.of(divisor))


def _divide(top: Expr, bottom: Expr) -> Expr:
    """Long division if it is exact; else a floor, with common factors cancelled. The divisor is not 0."""
    lead, lead_factor = bottom.terms[0]
    quotient, rest = ZERO, top
    while rest.terms:
        monomial = without(rest.terms[0][0], lead)
        if monomial is None or rest.terms[0][1] % lead_factor:
            break
        step = Expr([(monomial, rest.terms[0][1] // lead_factor)])
        quotient, rest = quotient + step, rest - step * bottom
    else:
        return quotient
    terms = top.terms + bottom.terms
    shared: list[Atom] = []
    for atom in lead:
        if all(without(monomial, [*shared, atom]) is not None for monomial, _ in terms):
            shared.append(atom)
    common = gcd(*(factor for _, factor in terms))
    if not shared and common == 1:
        return _floor(top, bottom)
    top, bottom = (Expr((without(m, shared) or (), f // common) for m, f in e.terms) for e in (top, bottom))
    return top // bottom


_BINARY: dict[type[ast.operator], Callable[[Expr, Expr], Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _read(node: ast.expr, symbols: Mapping[str, Symbol]) -> Expr:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return Expr.of(number)
        case ast.Name(id=name):
            return Expr.of(symbols.get(name) or Symbol(None, "shape", 0, name))
        case ast.UnaryOp(op=ast.USub()):
            return -_read(node.operand, symbols)
        case ast.BinOp(left=ast.Call(args=[_, _, *_] as args)) if _spells_broadcast(node, args):
            return broadcast_of(_read(arg, symbols) for arg in args)
        case ast.BinOp() if type(node.op) in _BINARY:
            return _BINARY[type(node.op)](_read(node.left, symbols), _read(node.right, symbols))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, _, *_], keywords=[]):
            return extremum("min" if name == "min" else "max", [_read(arg, symbols) for arg in node.args])
    raise ValueError("only integers, names, + - * // %, min and max are allowed")


def _spells_broadcast(node: ast.expr, args: list[ast.expr]) -> bool:
    listed = ", ".join(map(ast.unparse, args))
    return ast.unparse(node) == f"max({listed}) * min({listed}, 1)"
