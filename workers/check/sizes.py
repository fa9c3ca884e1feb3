"""Solves for sizes of a shard's dynamic dims that meet what its nodes need."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.ops import Agreement, Indices, needs_of
from passes.ops.needs import excess
from passes.shapes import Expr, ShapeAnalysis, Symbol
from workers.check.spans import span_of

Sizes = Mapping[str, int]

_REACHES = (1 << 8, 1 << 13, 1 << 18, 1 << 21)
"""How far a search for one symbol's size goes, at first and then if it finds too little."""
_MOST_STEPS = 200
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
        self._needed = self._own([*_needs(graph, shapes), *(excess(0, dim) for dim in given)])
        self._filled = self._own(excess(1, dim) for dim in given if self._grows(dim))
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
        roomy = [excess(wish[name], dim) for name, dim in self._stretched.items() if name not in exactly]
        if not _broken([*valid, *roomy], start):
            return start
        # At the least valid size a chain of windows gives one element, which shows little.
        rich = [
            excess(min(_NONTRIVIAL, *(start[name] for name in _names(dim))), dim)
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


def _needs(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> Iterator[Expr]:
    needs = (need for node in nodes for need in needs_of(node, shapes))
    return (need.left - need.right for need in needs if isinstance(need, Agreement))


def _likely_needs(graph: ir.Graph, shapes: ShapeAnalysis) -> Iterator[Expr]:
    """Those of the bodies, and that every index which follows from sizes is in range."""
    for body in graph.subgraphs():
        yield from _needs(body, shapes)
    for node in graph.all_nodes():
        for need in needs_of(node, shapes):
            if isinstance(need, Indices) and len(need.ranges) == 1:
                (least, limit), span = need.ranges[0], span_of(node.inputs[need.place], shapes)
                yield from (excess(least, span[0]), excess(span[1] + 1, limit)) if span else ()


def _repaired(
    conditions: Sequence[Expr], start: Sizes, kept: Collection[str], *, by_rank: bool
) -> Sizes | None:
    """Depth first: mends a broken condition by changing one of its symbols, which then stays as it is."""
    pending = [(dict(start), frozenset(kept))]
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        sizes, settled = pending.pop()
        if not (broken := _broken(conditions, sizes)):
            return sizes
        first = min(broken, key=lambda each: len(set(_names(each)) - settled))
        ways = []
        for name in (name for name in _names(first) if name not in settled):
            touched = [each for each in conditions if name in _names(each)]
            musts = [each for each in touched if each == first or set(_names(each)) <= settled | {name}]
            if size := _best_size(name, sizes, musts, touched, by_rank=by_rank):
                changed = {**sizes, name: size}
                ways.append(((len(_broken(conditions, changed)), size < sizes[name], name), changed, name))
        ways.sort(key=lambda way: way[0], reverse=True)
        pending += [(changed, settled | {name}) for _, changed, name in ways]
    return None


def _best_size(
    name: str, sizes: Sizes, musts: Sequence[Expr], wanted: Sequence[Expr], *, by_rank: bool
) -> int | None:
    """One that meets all of `musts`, and as many of `wanted` as any does."""
    found, own = np.empty(0), sizes[name]
    for reach in _REACHES:
        before, found = len(found), np.arange(1.0, reach + max(sizes.values()))
        with np.errstate(all="ignore"):
            for each in musts:
                found = found[_evaluate(each, {**sizes, name: found}) == 0]
            if not found.size:
                continue
            met = sum(_evaluate(each, {**sizes, name: found}) == 0 for each in wanted)
        found = found[met == np.max(met)]
        place = max(own - 1, 0) if by_rank else int(np.searchsorted(found, own))
        if place < len(found) or len(found) == before:
            break
    return int(found[min(place, len(found) - 1)]) if found.size else None


def _broken(conditions: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    with np.errstate(all="ignore"):
        return [each for each in conditions if _evaluate(each, sizes) != 0]


@functools.lru_cache(maxsize=4096)
def _names(expression: Expr) -> tuple[str, ...]:
    return tuple(symbol.name for symbol in expression.symbols())


def _evaluate(expression: Expr, sizes: Mapping[str, Any]) -> Any:
    """As `Expr.evaluate`, but a size may be an array, and a division by 0 gives a number that meets no condition."""
    total: Any = np.float64(0)
    for monomial, factor in expression.terms:
        term: Any = np.float64(factor)
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * sizes[atom.name]
                continue
            args = [_evaluate(arg, sizes) for arg in atom.args]
            if atom.op == "//":
                term = term * np.floor(args[0] / args[1])
            else:
                least, most = functools.reduce(np.minimum, args), functools.reduce(np.maximum, args)
                term = term * (least if atom.op == "min" else most)
                term = term * np.minimum(least, 1) if atom.op == "broadcast" else term
        total = total + term
    return total
