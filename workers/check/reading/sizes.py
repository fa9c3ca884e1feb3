"""Solves for sizes of a shard's dynamic dims that meet what its nodes need."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.needs import needs_of
from passes.ops import Indices, SizeAgreement
from passes.shapes import Expr, ShapeAnalysis
from passes.symbolic.atoms import Operation
from workers.check.reading.spans import span_of

Sizes = Mapping[str, int]

_SEARCHES = ((1 << 8, 200), (1 << 13, 16), (1 << 19, 2))
"""How far each goes in a symbol's sizes, and how many steps it may take."""
_FAR = 1 << 16
_NONTRIVIAL = 2


class Solver:
    """A condition is an expression that must be 0. Sizes are at least 1, unless they are asked for exactly."""

    def __init__(self, graph: ir.Graph, shapes: ShapeAnalysis, symbols: Sequence[str]) -> None:
        """`symbols` are those that the inputs decide."""
        self._symbols = symbols
        given = self._own(dim for value in graph.inputs for dim in shapes.info(value).shape or ())
        made = (shapes.info(value).shape for node in graph for value in node.outputs if value.name)
        self._inner = self._own(dim for shape in made for dim in shape or ())
        self._needed = self._own([*_needs(graph, shapes), *(_excess(0, dim) for dim in given)])
        self._filled = self._own(_excess(1, dim) for dim in given if self._grows(dim))
        self._likely = self._own(_likely_needs(graph, shapes))
        bare = {symbol.name for dim in given if (symbol := dim.singleton())}
        growing = sorted(filter(self._grows, given), key=self._far)
        self._stretched = {name: dim for dim in growing for name in _names(dim) if name not in bare}
        """Symbols that no input has as a dim, each with the largest dim that is computed from it."""

    def wished(self, wish: Sizes, exactly: Sizes, *, in_every_body: bool = False) -> Sizes | None:
        """A symbol that cannot be n gets the nth size that it can be, so a larger wish gives more frames of 160.

        With `in_every_body` the sizes also suit each branch, whether it is taken or not.
        """
        start = {**wish, **exactly}
        valid = [*self._needed, *self._filled, *(self._likely if in_every_body else ())]
        roomy = [_excess(wish[name], dim) for name, dim in self._stretched.items() if name not in exactly]
        if not _broken([*valid, *roomy], start):
            return start
        # At the least valid size a chain of windows gives one element, which shows little.
        rich = [
            _excess(min(_NONTRIVIAL, *(start[name] for name in _names(dim))), dim)
            for dim in filter(self._grows, self._inner)
            if not exactly.keys() >= set(_names(dim))
        ]
        attempts = ([*valid, *roomy, *rich], valid)
        return next(filter(None, (_repaired(each, start, exactly, by_rank=True) for each in attempts)), None)

    def near(self, sizes: Sizes, kept: Collection[str]) -> Sizes | None:
        """Changes the other symbols as little as it can."""
        return _repaired(self._needed, sizes, kept, by_rank=False)

    def _own(self, expressions: Iterable[Expr]) -> list[Expr]:
        distinct = dict.fromkeys(expressions)
        return [each for each in distinct if each.symbols() and set(_names(each)) <= set(self._symbols)]

    def _far(self, dim: Expr, size: int = _FAR) -> float:
        with np.errstate(all="ignore"):
            return float(_evaluate(dim, dict.fromkeys(self._symbols, size)))

    def _grows(self, dim: Expr) -> bool:
        return self._far(dim, 16 * _FAR) > self._far(dim)


def _excess(size: Expr | int, over: Expr | int) -> Expr:
    """Not simplified, which takes longer than solving does."""
    gap = Expr.of(size) - over
    return Expr.of(Operation("max", (gap, Expr.of(0)), f"max({gap}, 0)"))


def _needs(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> Iterator[Expr]:
    needs = (need for node in nodes for need in needs_of(node, shapes))
    return (need.left - need.right for need in needs if isinstance(need, SizeAgreement))


def _likely_needs(graph: ir.Graph, shapes: ShapeAnalysis) -> Iterator[Expr]:
    """Those of the bodies, and that every index which follows from sizes is in range."""
    for body in graph.subgraphs():
        yield from _needs(body, shapes)
    for node in graph.all_nodes():
        for need in needs_of(node, shapes):
            if isinstance(need, Indices) and len(need.ranges) == 1:
                (least, limit), span = need.ranges[0], span_of(node.inputs[need.place], shapes)
                yield from (_excess(least, span[0]), _excess(span[1] + 1, limit)) if span else ()


def _repaired(
    conditions: Sequence[Expr], start: Sizes, kept: Collection[str], *, by_rank: bool
) -> Sizes | None:
    """Depth first: mends a broken condition by changing some of its symbols, which then stay as they are."""
    for reach, steps in _SEARCHES:
        pending = [(dict(start), frozenset(kept))]
        for _ in range(steps):
            sizes, settled = pending.pop()
            if not (broken := _broken(conditions, sizes)):
                return sizes
            first = min(broken, key=lambda each: len(set(_names(each)) - settled))
            free = [name for name in _names(first) if name not in settled]
            groups = [(name,) for name in free] + (_pairs(free, conditions, settled) if reach < _FAR else [])
            ways = []
            for group in groups:
                touched = [each for each in conditions if not set(group).isdisjoint(_names(each))]
                musts = [first, *(each for each in touched if settled.union(group).issuperset(_names(each)))]
                if found := _best_sizes(group, sizes, musts, touched, reach, by_rank=by_rank):
                    changed = {**sizes, **found}
                    shrinks = any(size < sizes[name] for name, size in found.items())
                    ways.append(((len(group), len(_broken(conditions, changed)), shrinks, group), changed))
            ways.sort(key=lambda way: way[0], reverse=True)
            pending += [(changed, settled.union(rank[-1])) for rank, changed in ways]
            if not pending:
                break
    return None


def _pairs(free: Sequence[str], conditions: Sequence[Expr], settled: frozenset[str]) -> list[tuple[str, ...]]:
    """Each of these with each symbol that shares a condition with it. A height and a width may both have to change."""
    shared = {
        (name, other)
        for each in conditions
        for name in free
        if name in _names(each)
        for other in _names(each)
    }
    return sorted({tuple(sorted(pair)) for pair in shared if pair[0] != pair[1] and pair[1] not in settled})


def _best_sizes(
    group: Sequence[str],
    sizes: Sizes,
    musts: Sequence[Expr],
    wanted: Sequence[Expr],
    reach: int,
    *,
    by_rank: bool,
) -> Sizes | None:
    """One size for all of the group, which meets all of `musts`, and as many of `wanted` as any does."""
    own = min(sizes[name] for name in group)

    def best_below(end: int) -> Any:
        found = np.arange(1.0, end + max(sizes.values()))
        for each in sorted(musts, key=lambda each: len(str(each))):
            if found.size:
                found = found[_evaluate(each, {**sizes, **dict.fromkeys(group, found)}) == 0]
        known = {**sizes, **dict.fromkeys(group, found)}
        met = sum(_evaluate(each, known) == 0 for each in wanted) if found.size else 0
        return found[met == np.max(met)] if found.size else found

    with np.errstate(all="ignore"):
        if not (found := best_below(reach)).size:
            return None
        if by_rank and len(found) < own:
            found = best_below(min(int(found[0]) * (own + 1), _SEARCHES[-1][0]) + reach)
    place = max(own - 1, 0) if by_rank else int(np.searchsorted(found, own))
    return dict.fromkeys(group, int(found[min(place, len(found) - 1)]))


def _broken(conditions: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    known: dict[str, Any] = dict(sizes)
    with np.errstate(all="ignore"):
        return [each for each in conditions if _evaluate(each, known) != 0]


@functools.lru_cache(maxsize=4096)
def _names(expression: Expr) -> tuple[str, ...]:
    return tuple(symbol.name for symbol in expression.symbols())


def _evaluate(expression: Expr, known: dict[str, Any]) -> Any:
    """As `Expr.evaluate`, but a size may be an array, and a division by 0 gives a number that meets no condition.

    `known` has the symbols, and gains each atom that is worked out, since conditions share most of theirs.
    """
    total: Any = 0.0
    for monomial, factor in expression.terms:
        term: Any = float(factor)
        for atom in monomial:
            if isinstance(atom, Operation) and atom.name not in known:
                known[atom.name] = _applied(atom, [_evaluate(arg, known) for arg in atom.args])
            term = term * known[atom.name]
        total = total + term
    return total


def _applied(atom: Operation, args: Sequence[Any]) -> Any:
    if atom.op == "//":
        return np.floor(np.divide(*args))
    if atom.op == "broadcast":
        return functools.reduce(np.maximum, args) * functools.reduce(np.minimum, args, 1)
    return functools.reduce(np.minimum if atom.op == "min" else np.maximum, args)
