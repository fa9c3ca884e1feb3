"""Names for symbols: readable ones for people, and canonical ones for keys."""

import keyword
import re
import unicodedata
from collections.abc import Container, Sequence

from passes.symbolic.atoms import Atom, Symbol
from passes.symbolic.expr import Expr

_SPELLED = {"+": " plus ", "-": " minus ", "*": " times ", "/": " over "}


def is_identifier(text: str) -> bool:
    """Whether Python reads `text` back as a variable of that very name."""
    reserved = keyword.iskeyword(text) or text in ("min", "max")
    return text.isidentifier() and not reserved and unicodedata.is_normalized("NFKC", text)


def identifier(text: str) -> str:
    """`text` if it is an identifier, else one that resembles it."""
    if is_identifier(text):
        return text
    name = "_".join(re.findall(r"\w+", "".join(_SPELLED.get(c, c) for c in text), re.ASCII))
    return name if is_identifier(name) else f"dim_{name}"


def is_foreseen(canonical_name: str) -> bool:
    """Whether the symbol is a dim of one of the model's inputs, and so is known before a run."""
    return canonical_name.startswith("s")


def canonical_symbols(exprs: Sequence[Expr], inputs: Container[object] | None = None) -> dict[str, Symbol]:
    """Maps each symbol's name to a twin named s0, s1, ... One that is no dim of the `inputs` has a u for the s.

    Symbols that stand alone are numbered first, by position. The order within a compound expression
    depends on names, so the others are numbered by the part they play in all the expressions.
    """
    renamed: dict[str, Symbol] = {}

    def number(symbol: Symbol) -> None:
        if symbol.name not in renamed:
            letter = "s" if inputs is None or (symbol.kind == "shape" and symbol.source in inputs) else "u"
            renamed[symbol.name] = Symbol(symbol.source, symbol.kind, symbol.index, f"{letter}{len(renamed)}")

    def role(symbol: Symbol) -> list[str]:
        known = {name: twin.name for name, twin in renamed.items()} | {symbol.name: "!"}
        return [_outline(expr, known) for expr in compound]

    compound = []
    for expr in dict.fromkeys(exprs):
        if alone := expr.singleton():
            number(alone)
        elif expr.constant is None:
            compound.append(expr)
    for expr in compound:
        while waiting := [s for s in expr.symbols() if s.name not in renamed]:
            number(waiting[0] if len(waiting) == 1 else min(waiting, key=role))
    return renamed


def _outline(expr: Expr, known: dict[str, str]) -> str:
    """The structure of an expression, with no name but those in `known`."""

    def outline(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return known.get(atom.name, "~")
        args = [_outline(arg, known) for arg in atom.args]
        return f"{atom.op}({','.join(args if atom.op == '//' else sorted(args))})"

    return "+".join(sorted(f"{'*'.join(sorted(map(outline, m)))}*{factor}" for m, factor in expr.terms))
