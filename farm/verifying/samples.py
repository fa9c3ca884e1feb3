"""Generates inputs for a whole variant."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from farm_runtime.bundle.program import Port, Program
from farm_runtime.bundle.sizes import symbols_of
from farm_runtime.errors import UsageError
from farm_runtime.serving.feeds import as_dtype
from farm_runtime.serving.guards import size_misfit
from passes.shapes import Expr

_DYNAMIC_SIZES = (16, 1, 64, 256)
"""Tried in turn, since a model may need more than some size, or just 1."""
_MOST_VARIATIONS = 12

_Dim = str | tuple[int, int]
"""A dynamic dim's name or, if it has none, its input and axis."""
_Sizes = dict[_Dim, int]


def generated_feeds(program: Program, size: int) -> dict[str, Any]:
    ports = _to_feed(program)
    return _feeds(program, ports, _sizes(program, ports, size, {}))


def candidate_feeds(program: Program, given: Mapping[str, int] | None = None) -> Iterator[dict[str, Any]]:
    """The likeliest to be valid come first. `given` has the sizes of some dynamic dims."""
    ports = _to_feed(program)
    tried: list[_Sizes] = []
    for size in _DYNAMIC_SIZES:
        first = _sizes(program, ports, size, given or {})
        for sizes in (first, *itertools.islice(_variations(first, size, given or {}), _MOST_VARIATIONS)):
            if sizes not in tried:
                tried.append(sizes)
                yield _feeds(program, ports, sizes)


def _to_feed(program: Program) -> list[Port]:
    return [port for port in program.inputs if port.default is None or port.pinned is not None]


def _feeds(program: Program, ports: list[Port], sizes: _Sizes) -> dict[str, Any]:
    random, limits = np.random.default_rng(0), _limits(program)
    feeds = {}
    for port in ports:
        name = program.values[port.value].dtype
        if not name or port.shape is None:
            raise UsageError(f'cannot make up input "{port.name}" of type {port.type}; give sample inputs')
        dtype = as_dtype(name)
        shape = [dim if isinstance(dim, int) else sizes[dim] for dim in _dims(port)]
        array: Any
        if port.pinned is not None:
            array = np.full(shape, port.pinned)
        elif port.name in limits and dtype.kind in "iu":
            array = random.integers(0, max(limits[port.name], 1), shape)
        elif dtype.itemsize == 1:
            array = random.integers(0, 2 if dtype.kind == "b" else 100, shape)
        elif dtype.kind in "iu":
            array = np.ones(shape)  # Valid as a mask, a length, a count and an index.
        else:
            array = random.standard_normal(shape) if np.prod(shape) > 4 else random.uniform(0.5, 1.0, shape)
        feeds[port.name] = np.asarray(array).astype(str if dtype.kind == "O" else dtype).astype(dtype)
    return feeds


def _dims(port: Port) -> list[int | _Dim]:
    return [(port.value, axis) if dim is None else dim for axis, dim in enumerate(port.shape or ())]


def _sizes(program: Program, ports: list[Port], size: int, given: Mapping[str, int]) -> _Sizes:
    """A dim that only ever leads is 1, and the others are `size`, unless they must equal something else."""
    shapes = {port.value: _dims(port) for port in ports}
    later = {dim for dims in shapes.values() for dim in dims[len(dims) > 1 :]}
    sizes = {d: size if d in later else 1 for dims in shapes.values() for d in dims if not isinstance(d, int)}
    sizes.update(given.items())
    symbols = {
        name: dim
        for name, (value, axis) in program.guards.symbols.items()
        if value in shapes and not isinstance(dim := shapes[value][axis], int)
    }
    for guard in program.guards.sizes if symbols.keys() == program.guards.symbols.keys() else ():
        by_symbol = {name: sizes[dim] for name, dim in symbols.items()}
        if size_misfit(guard, by_symbol):
            lone, other = (guard.left, guard.right) if guard.left in symbols else (guard.right, guard.left)
            if lone in symbols and symbols[lone] not in given:
                sizes[symbols[lone]] = max(Expr.parse(other).evaluate(by_symbol), 1)
            elif (
                len(named := symbols_of(guard.left)) == 1 and guard.right == "0"
            ):  # It may state a least size.
                (name,) = named
                larger = by_symbol[name] + Expr.parse(guard.left).evaluate(by_symbol)
                if symbols[name] not in given and not size_misfit(guard, by_symbol | {name: larger}):
                    sizes[symbols[name]] = larger
    return sizes


def _variations(sizes: _Sizes, size: int, given: Mapping[str, int]) -> Iterator[_Sizes]:
    """One dim as the sum of two others, as a mask's length is that of a cache and of the new tokens."""
    free = [dim for dim in sizes if sizes[dim] == size and dim not in given]
    sums = [2 * size, *(a + b for a, b in itertools.combinations([*given.values(), size], 2))]
    return (sizes | {dim: total} for total in dict.fromkeys(sums) for dim in free)


def _limits(program: Program) -> dict[str, int]:
    """For each input that indexes tables, the size of the smallest."""
    stated = {port.name: port.table_length for port in program.inputs if port.table_length is not None}
    return program.guards.table_lengths() | stated
