"""How dims combine when an op needs them equal, or broadcasts them."""

from collections.abc import Iterable, Sequence

from passes.ops.record.view import MisfitError
from passes.symbolic.atoms import Operation, Symbol
from passes.symbolic.expr import ONE, Expr, broadcast_of


def agree(dims: Iterable[Expr]) -> Expr:
    """The most telling of dims that must be equal."""
    distinct = list(dict.fromkeys(dims))
    numbers = [dim for dim in distinct if dim.constant is not None]
    if len(numbers) > 1:
        raise MisfitError(f"dims {numbers[0]} and {numbers[1]} must be equal")
    return distinct[0] if len(distinct) == 1 else min(distinct, key=_vagueness)


def broadcast(shapes: Sequence[Sequence[Expr]]) -> list[Expr]:
    result: list[Expr] = []
    for shape in shapes:
        result = [ONE] * (len(shape) - len(result)) + result
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast_dim(result[axis], dim)
    return result


def _broadcast_dim(a: Expr, b: Expr) -> Expr:
    if a == b or b.constant == 1:
        return a
    if a.constant == 1:
        return b
    if a.constant is not None and b.constant is not None:
        raise MisfitError(f"dims {a} and {b} do not broadcast")
    # The result is `x` unless `x` is 1 while `y` is not.
    safe = [x for x, y in ((a, b), (b, a)) if not may_stretch(x, y)]
    if safe:
        return min(safe, key=_vagueness)
    return broadcast_of([*_parts(a), *_parts(b)])


def may_stretch(dim: Expr, other: Expr) -> bool:
    """Whether `dim` can be 1 while `other` is not."""
    return not (dim.is_known_not_one() or _one_implies_one(dim, other))


def _parts(dim: Expr) -> tuple[Expr, ...]:
    """The dims that `dim` is the broadcast of."""
    atom = dim.atom()
    return atom.args if isinstance(atom, Operation) and atom.op == "broadcast" else (dim,)


def _one_implies_one(premise: Expr, other: Expr) -> bool:
    ones = _parts(premise)
    sizes = {name: size for one in ones for name, size in _solve_for_one(one).items()}
    try:
        return all(part in ones or part.substitute(sizes) == ONE for part in _parts(other))
    except ZeroDivisionError:
        return False


def _solve_for_one(dim: Expr) -> dict[str, int]:
    """Sizes that follow from `dim` being 1."""
    monomial, factor = dim.terms[0] if dim.terms else ((), 0)
    if len(dim.terms) == 1 and factor == 1 and all(isinstance(atom, Symbol) for atom in monomial):
        return {atom.name: 1 for atom in monomial}
    if len(monomial) == 1 and isinstance(symbol := monomial[0], Symbol):
        offset = (dim - Expr.of(symbol) * factor).constant
        if offset is not None and (1 - offset) % factor == 0 and (1 - offset) // factor >= 0:
            return {symbol.name: (1 - offset) // factor}
    return {}


def _vagueness(dim: Expr) -> tuple[int, bool, int]:
    made = sum(symbol.source is not None and symbol.source.producer() is not None for symbol in dim.symbols())
    return made, dim.constant is None, dim.complexity()
