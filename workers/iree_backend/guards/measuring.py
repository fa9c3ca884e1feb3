"""Finds the tensors from whose dims a shard's code can work out an expression of sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from passes.shapes import Expr, ShapeAnalysis, Symbol
from passes.symbolic.atoms import Atom, Monomial
from passes.symbolic.expr import broadcast_of, extremum, product, total

FIRST_ELEMENT = -1
"""In place of the axis whose dim gives a guard one of its sizes."""


class Reading(NamedTuple):
    value: ir.Value
    axis: int
    """Or FIRST_ELEMENT."""


@dataclass
class Measures:
    """Rewrites expressions over the symbols d0, d1..., which stand for its `readings`."""

    shapes: ShapeAnalysis
    readings: list[Reading] = field(default_factory=list)

    def of(self, expr: Expr, node: ir.Node, tensors: Iterable[ir.Value]) -> Expr:
        """For a need of this node. It reads the first of `tensors` that suffice, or raises NotImplementedError."""
        own = {
            symbol: Reading(value, FIRST_ELEMENT)
            for symbol in expr.symbols()
            if symbol.kind == "value" and symbol.source is None and (value := node.inputs[symbol.index])
        }
        seen = list(own.values())
        known: dict[Monomial, Expr] = {(symbol,): _symbol("r", place) for place, symbol in enumerate(own)}
        waiting: list[tuple[Expr, Expr]] = []
        remaining = iter(tensors)
        while (found := _rewritten(expr, known)) is None:
            if (value := next(remaining, None)) is None:
                raise NotImplementedError(f"no guard can read the sizes that {node.op_type} needs")
            for axis, dim in enumerate(self.shapes.info(value).shape or ()):
                if _rewritten(dim, known) is None:
                    waiting.append((dim, _symbol("r", len(seen))))
                    seen.append(Reading(value, axis))
            while any(_solve(dim, size, known) for dim, size in waiting):
                pass
        return found.substitute({s.name: self._kept(seen[int(s.name[1:])]) for s in found.symbols()})

    def _kept(self, reading: Reading) -> Expr:
        if reading not in self.readings:
            self.readings.append(reading)
        return _symbol("d", self.readings.index(reading))


def _symbol(letter: str, number: int) -> Expr:
    return Expr.of(Symbol(None, "shape", 0, f"{letter}{number}"))


def _solve(dim: Expr, size: Expr, known: dict[Monomial, Expr]) -> bool:
    """Learns the one term of `dim` that is not known, if there is just one."""
    match [term for term in dim.terms if _monomial(term[0], known) is None]:
        case [(monomial, factor)] if (
            rest := _rewritten(dim - Expr([(monomial, factor)]), known)
        ) is not None:
            known[monomial] = (size - rest) // factor
            return True
    return False


def _rewritten(expr: Expr, known: dict[Monomial, Expr]) -> Expr | None:
    terms = _all([_monomial(monomial, known) for monomial, _ in expr.terms])
    return (
        None if terms is None else total(each * term[1] for each, term in zip(terms, expr.terms, strict=True))
    )


def _monomial(monomial: Monomial, known: dict[Monomial, Expr]) -> Expr | None:
    if monomial in known:
        return known[monomial]
    factors = _all([_atom(atom, known) for atom in monomial])
    return None if factors is None else product(factors)


def _atom(atom: Atom, known: dict[Monomial, Expr]) -> Expr | None:
    if (atom,) in known or isinstance(atom, Symbol):
        return known.get((atom,))
    if (args := _all([_rewritten(arg, known) for arg in atom.args])) is None:
        return None
    if atom.op == "broadcast":
        return broadcast_of(args)
    return args[0] // args[1] if atom.op == "//" else extremum(atom.op, args)


def _all(items: Sequence[Expr | None]) -> list[Expr] | None:
    found = [item for item in items if item is not None]
    return found if len(found) == len(items) else None
