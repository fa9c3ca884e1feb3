"""Guesses at sizes for a shard's dynamic dims. Only onnxruntime can say which of them are valid."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passes.shapes import Expr, ShapeAnalysis, Unknown

Sizes = Mapping[str, int]

UNEQUAL_SIZES = (3, 19, 5, 7, 11, 13, 17)
_USUAL = 8
_OTHERS = (4, 2, 16, 64, 256, 1024, 4096, 1)
_SMALL_BATCH = 2
_LONGEST = 1 << 22


@dataclass(frozen=True)
class Fit:
    """Turns the sizes that a trial asks for into ones that the shard may take."""

    fixed: Sizes = field(default_factory=dict)
    """Symbols that an op needs to be one number, as a product does its inner dim."""
    stretched: Mapping[str, Expr] = field(default_factory=dict)
    """Symbols that no input has as a dim, each with a dim that is computed from it. That dim gets the size."""
    small: frozenset[str] = frozenset()
    """Batch dims, which need not grow with the others."""

    def __call__(self, asked: Sizes) -> Sizes:
        sizes = {
            name: min(size, _SMALL_BATCH) if name in self.small else size for name, size in asked.items()
        }
        sizes |= self.fixed
        for name, dim in self.stretched.items():
            sizes[name] = _least_reaching(dim, name, sizes)
        return sizes


@dataclass(frozen=True)
class Guess:
    even: Sizes
    unequal: Sizes
    least: Sizes
    fit: Fit


def guesses(
    symbols: Sequence[str], inputs: Sequence[tuple[Expr, ...]], graph: ir.Graph, shapes: ShapeAnalysis
) -> Iterator[Guess]:
    """The likeliest come first. `inputs` has the shapes of the shard's inputs."""

    def guess(size: int, fit: Fit, doubled: str | None = None) -> Guess:
        least = {symbol: 1 + (symbol == doubled) for symbol in symbols}
        unequal = {s: max(size * n // _USUAL, 1) for s, n in zip(symbols, itertools.cycle(UNEQUAL_SIZES))}
        return Guess({symbol: size * times for symbol, times in least.items()}, unequal, least, fit)

    yield guess(_USUAL, Fit())
    if not symbols:
        return
    # One dim may be the sum of two others, as a decoder's mask is.
    yield from (guess(_USUAL, Fit(), symbol) for symbol in symbols if len(symbols) > 1)
    fixed = {name: size for name, size in _inner_dims(graph, shapes) if name in symbols}
    if (stretched := _stretched(inputs)) or fixed:
        yield guess(_USUAL, Fit(fixed, stretched))
    later = {symbol.name for shape in inputs for dim in shape[len(shape) > 1 :] for symbol in dim.symbols()}
    batches = frozenset(symbols) - later
    for size in _OTHERS:
        if size > max(UNEQUAL_SIZES) and batches and later:
            yield guess(size, Fit(fixed, small=batches))
        yield guess(size, Fit(fixed))


def _inner_dims(graph: ir.Graph, shapes: ShapeAnalysis) -> Iterator[tuple[str, int]]:
    for node in graph:
        if node.op_type in ("Conv", "Gemm", "MatMul", "MatMulInteger"):
            data, weights = (shapes.shape(value) for value in node.inputs[:2] if value is not None)
            if isinstance(data, Unknown) or isinstance(weights, Unknown):
                continue
            if node.op_type == "Conv":
                pair = data[1], weights[1] * node.attributes.get_int("group", 1)
            else:
                turned = [node.attributes.get_int(name, 0) for name in ("transA", "transB")]
                pair = data[-1 - turned[0]], weights[max(turned[1] - 2, -len(weights))]
            for one, other in (pair, pair[::-1]):
                if (symbol := one.singleton()) and other.constant is not None:
                    yield symbol.name, other.constant


def _stretched(inputs: Sequence[tuple[Expr, ...]]) -> dict[str, Expr]:
    dims = [dim for shape in inputs for dim in shape]
    bare = {symbol.name for dim in dims if (symbol := dim.singleton())}
    return {symbol.name: dim for dim in dims for symbol in dim.symbols() if symbol.name not in bare}


def _least_reaching(dim: Expr, name: str, sizes: Sizes) -> int:
    """The least size from its own on, at which `dim` is as large as that. Its own, if there is none."""
    wanted = sizes[name]
    found = bisect.bisect_left(
        range(_LONGEST), wanted, lo=wanted, key=lambda n: dim.evaluate({**sizes, name: n})
    )
    return wanted if found == _LONGEST else found
