"""Gives sizes to dims that are held as text. It needs no graph, and none of ONNX's libraries."""

import re
from collections.abc import Iterable, Mapping

from passes.symbolic.expr import Expr

_FORMULA = re.compile("[-+*/]")


def bindable(names: Iterable[str]) -> set[str]:
    """The names by which a job can bind these dims. One called "past + 1" is bound through its parts too."""
    return {
        part
        for name in names
        for part in (name, *(re.findall(r"\w+", name) if _FORMULA.search(name) else ()))
    }


def size_of_dim(name: str, dims: Mapping[str, int]) -> int | None:
    """For an input's dim, by the model's name for it. One named like "past + 1" has a size once its parts do."""
    if name in dims:
        return dims[name]
    # The parts need not be identifiers, so they are replaced as text, the longest first.
    parts = "|".join(map(re.escape, sorted(dims, key=len, reverse=True)))
    text, count = re.subn(rf"(?<!\w)(?:{parts or '(?!)'})(?!\w)", lambda m: f"({dims[m[0]]})", name)
    try:
        size = Expr.parse(text).constant if count else None
    except ValueError:  # a name, not a formula
        return None
    return None if size is None or size < 0 else size


def substituted(expression: str, sizes: Mapping[str, int]) -> str:
    """Symbols that have no size stay. Raises ZeroDivisionError if it then divides by 0."""
    return expression if expression.isdigit() else str(Expr.parse(expression).substitute(sizes))
