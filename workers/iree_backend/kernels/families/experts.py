"""The products of a mixture of experts.

Other products pack their weights at load. These are most of a model, and a call needs few of them, so they are read
where they lie: a vector runs along a row of weights, and its lanes are summed at the end.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from onnx_ir import DataType

from workers.iree_backend.kernels.cpus import Cpu
from workers.iree_backend.kernels.families.kernel import Grid, InRowBlocks, Sealed, loads
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, leftover, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, listed, reinterpret, shuffle

_SHARE_BYTES = 256 << 10
"""Of weights for one workgroup. They stay in the cache while the expert's tokens go by."""
_PREFETCH_BYTES = 4096
_STRIP, _SLAB, _ROUTES = 8, 768, 192
"""A strip of columns is unpacked a slab of their depth at a time, and that serves so many routes."""


@dataclass(frozen=True)
class Stack:
    """The form of one matrix for each expert. It has a row of `depth` weights for each column of the result."""

    columns: int
    depth: int
    bits: int
    """32 for floats."""
    block: int
    """How many weights share a scale. With 0, a row does."""

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def blocks(self) -> int:
        return self.depth // self.block if self.block else 1

    def field(self, byte: Callable[[Index], Value], place: Index) -> Value:
        """One of the numbers that are packed in some bytes, as a float."""
        bit = place * self.bits
        packed = byte(bit // 8).to(DataType.UINT64)
        return ((packed >> leftover(bit, 8)) & (1 << self.bits) - 1).to(INT32).to(FLOAT)

    def zero_point(self, byte: Callable[[Index], Value], expert: Index, column: Index, block: Index) -> Value:
        """Their last axis is filled up to whole bytes."""
        row, place = (expert * self.columns + column, block) if self.block else (expert, column)
        length = -(-(self.blocks if self.block else self.columns) * self.bits // 8)
        return self.field(lambda at: byte(row * length + at), place)


@dataclass(frozen=True)
class Reaches:
    """A reach is the part of a row that one vector of words holds.

    The last steps back to end with the row, so no load needs a mask. What it repeats meets zeros.
    """

    stack: Stack
    lanes: int

    @classmethod
    def of(cls, stack: Stack, cpu: Cpu) -> "Reaches":
        if not (words := stack.depth // stack.per_word):
            raise UnfitError("a row of weights is shorter than a word")
        return cls(stack, min(cpu.lanes, 1 << words.bit_length() - 1))

    @property
    def length(self) -> int:
        return self.lanes * self.stack.per_word

    @property
    def count(self) -> int:
        return -(-self.stack.depth // self.length)

    def start(self, number: Index) -> Index:
        first, depth = number * self.length, self.stack.depth
        return lesser(first, depth - self.length) if depth % self.length else first

    def blocks(self, start: Index) -> tuple[Index, list[int]]:
        """The first block of the reach that starts here, and how far each lane's is from it."""
        size = self.stack.block or self.stack.depth
        return start // size, [lane * self.stack.per_word // size for lane in range(self.lanes)]


@dataclass(eq=False, kw_only=True)
class Staging(Sealed, InRowBlocks):
    """Writes a product's input reach by reach: what meets the first field of each word, then the second..."""

    family = "rows"

    source: Term
    reaches: Reaches
    activation: Callable[..., Value]
    operands_each: int
    """How many neighbours in the source the activation takes."""

    def operands(self) -> Sequence[Term]:
        return [self.source]

    def write(self, frame: Frame) -> None:
        reaches, each, per_word = self.reaches, self.operands_each, self.reaches.stack.per_word
        order = [word * per_word + field for field in range(per_word) for word in range(reaches.lanes)]
        (result,) = map(self.place, self.results)
        for row in self.own_rows(frame):
            for number in frame.code.range(0, reaches.count):
                start, place = reaches.start(number), number * reaches.length
                x = Evaluation(frame, row, span=Span(start * each, reaches.length * each)).vector(self.source)
                y = self.activation(*(shuffle(x, x, [at * each + n for at in order]) for n in range(each)))
                is_new = listed(frame.code, order, INT32) >= frame.code.number(place - start).to(INT32)
                frame.address(result, row, place).store(is_new.choose(y, 0))


@dataclass(eq=False, kw_only=True)
class ExpertProduct(Sealed):
    """Its rows are routes. A workgroup takes some columns of one expert, for all the routes to that.

    `weights` and `scales` have the rows of all experts along their first axis. `bias` has the experts there.
    """

    family = "product"

    staged: View
    routes_each: int
    """How many routes share a row of `staged`."""
    order: View
    groups: View
    reaches: Reaches
    weights: Term
    scales: Term | None
    zero_points: Term | None
    bias: Term

    def operands(self) -> Sequence[Term]:
        optional = filter(None, (self.scales, self.zero_points))
        return [*loads(self.staged, self.order, self.groups), self.weights, self.bias, *optional]

    @property
    def tile(self) -> tuple[int, int]:
        """Its rows, and its columns, which divide the result's."""
        rows, columns = next(tile for tile in self.cpu.tiles if tile[1] in (2, 4))
        return rows, math.gcd(columns, self.reaches.stack.columns)

    def columns_in(self, size: int) -> int:
        """Of whole tiles, that take so many bytes."""
        stack, width = self.reaches.stack, self.tile[1]
        return -(-size * 8 // (stack.depth * stack.bits * width)) * width

    def grid(self) -> Grid:
        return -(-self.reaches.stack.columns // self.columns_in(_SHARE_BYTES)), self.groups.shape[0]

    def write(self, frame: Frame) -> None:
        _Share(self, frame).write()


class _Share:
    """One workgroup's. For one route it unpacks weights in registers, and for more into scratch, strip by strip."""

    def __init__(self, kernel: ExpertProduct, frame: Frame) -> None:
        self.kernel, self.frame, self.code, self.reaches = kernel, frame, frame.code, kernel.reaches
        self.stack, (self.tallest, self.width) = kernel.reaches.stack, kernel.tile
        (across, group, _), share = frame.workgroup, kernel.columns_in(_SHARE_BYTES)
        self.expert, self.first, self.count = (
            frame.address(kernel.groups, group, n).load() for n in range(3)
        )
        self.start, self.stop = across * share, lesser(across * share + share, self.stack.columns)
        self.zero = frame.code.constant(0, FLOAT, self.reaches.lanes)

    def write(self) -> None:
        code, count = self.code, self.reaches.count
        with code.when(self.count.equals(1)):
            routes, (row,) = self._routes([0])
            for column in code.range(self.start, self.stop, self.width):
                self._finish(routes, column, self._alone(row, column))
        slab = -(-count // -(-count * self.reaches.length // _SLAB))
        pitch = slab * self.reaches.length
        strip = code.scratch(FLOAT, _STRIP * pitch)
        for done in code.range(0, (self.count > 1).choose(self.count, 0), _ROUTES):
            for first in code.range(0, count, slab):
                for column in code.range(self.start, self.stop, _STRIP):
                    columns, reaches = lesser(self.stop - column, _STRIP), lesser(count - first, slab)
                    for at in code.range(0, columns):
                        for number in code.range(0, reaches):
                            place = strip + (at * pitch + number * self.reaches.length)
                            self._unpack(column + at, first + number, place)
                    for routes, rows in self._tiles(done, lesser(done + _ROUTES, self.count)):
                        rows = [row + first * self.reaches.length for row in rows]
                        for at in code.range(0, columns, self.width):
                            weights = [strip + (at + n) * pitch for n in range(self.width)]
                            totals = self._together(rows, weights, reaches * self.reaches.length)
                            self._finish(routes, column + at, totals, code.number(first) > 0)

    def _routes(self, places: Iterable[Index]) -> tuple[list[Value], list[Pointer]]:
        """With their inputs."""
        frame, kernel = self.frame, self.kernel
        routes = [frame.address(kernel.order, self.first + place).load() for place in places]
        return routes, [frame.address(kernel.staged, route // kernel.routes_each) for route in routes]

    def _tiles(self, start: Index, stop: Index) -> Iterator[tuple[list[Value], list[Pointer]]]:
        """Each has an even height, so the last may repeat a route."""
        for top in self.code.range(start, stop, self.tallest):
            rows = self.code.number(lesser(stop - top, self.tallest))
            for height in range(2, self.tallest + 2, 2):
                with self.code.when((rows > height - 2) & (rows <= height)):
                    yield self._routes(top + lesser(row, rows - 1) for row in range(height))

    def _alone(self, row: Pointer, column: Index) -> list[Value]:
        lanes, totals = self.reaches.lanes, [self.zero] * self.width
        for number in self.code.range(0, self.reaches.count, carried=totals):
            start, here = self.reaches.start(number), row + number * self.reaches.length
            for at in range(self.width):
                scale = self._scale(column + at, start)
                total = self.zero if scale else totals[at]
                for field, weights in enumerate(self._fields(column + at, start)):
                    total = fma((here + field * lanes).load(lanes), weights, total)
                totals[at] = fma(total, scale, totals[at]) if scale else total
        return totals

    def _unpack(self, column: Index, number: Index, place: Pointer) -> None:
        scale = self._scale(column, start := self.reaches.start(number))
        for field, weights in enumerate(self._fields(column, start)):
            (place + field * weights.lanes).store(weights * scale if scale else weights)

    def _together(self, rows: Sequence[Pointer], weights: Sequence[Pointer], depth: Index) -> list[Value]:
        lanes, totals = self.reaches.lanes, [self.zero] * (len(rows) * len(weights))
        for at in self.code.range(0, depth, lanes, totals):
            vectors = [(each + at).load(lanes) for each in weights]
            pairs = ((x, vector) for row in rows for x in [(row + at).load(lanes)] for vector in vectors)
            totals[:] = [fma(*pair, total) for pair, total in zip(pairs, totals, strict=True)]
        return totals

    def _finish(
        self, routes: Sequence[Value], column: Index, totals: Sequence[Value], goes_on: Value | None = None
    ) -> None:
        """If it `goes_on`, the sums join those of earlier slabs. All are read first, as a route may be repeated."""
        kernel, width = self.kernel, self.width
        (result,) = map(kernel.place, kernel.results)
        bias = Evaluation(self.frame, self.expert, span=Span(column, width)).vector(kernel.bias)
        places = [self.frame.address(result, route, column) for route in routes]
        earlier = [goes_on.choose(place.load(width), bias) if goes_on else bias for place in places]
        for row, place in enumerate(places):
            place.store(earlier[row] + _lane_sums(totals[row * width : (row + 1) * width]))

    def _fields(self, column: Index, start: Index) -> Iterator[Value]:
        """A reach's weights before they are scaled."""
        kernel, lanes, bits = self.kernel, self.reaches.lanes, self.stack.bits
        row = self.expert * self.stack.columns + column
        span = Span(start * bits // 8, 4 * lanes) if kernel.scales else Span(start, lanes)
        for view in kernel.weights.views():
            self.frame.address(view, row + kernel.columns_in(_PREFETCH_BYTES), span.start).prefetch()
        loaded = Evaluation(self.frame, row, span=span).vector(kernel.weights)
        if kernel.scales is None:
            yield loaded
            return
        words, zero = reinterpret(loaded, INT32), self._zero_point(column, start)
        for byte, bit in itertools.product(range(0, 32, 8), range(0, 8, bits)):
            # In the float whose lowest bit counts 2^-bit, the field counts ones. So it needs no conversion.
            exponent = (127 + 23 - bit) << 23
            biased = ((words >> byte) & ((1 << bits) - 1 << bit) | exponent).bits_as(FLOAT)
            yield biased - (zero + 2.0 ** (23 - bit))

    def _scale(self, column: Index, start: Index) -> Value | None:
        if self.kernel.scales is None:
            return None
        (first, lanes), row = self.reaches.blocks(start), self.expert * self.stack.columns + column
        own = Evaluation(self.frame, row, span=Span(first, lanes[-1] + 1)).vector(self.kernel.scales)
        return shuffle(own, own, lanes)

    def _zero_point(self, column: Index, start: Index) -> Value:
        given, (first, lanes) = self.kernel.zero_points, self.reaches.blocks(start)
        zeros = self.zero.like(1 << self.stack.bits - 1)
        if given is not None:
            byte = partial(self.frame.element, given)
            for block in range(lanes[-1] + 1):
                own = self.stack.zero_point(byte, self.expert, column, first + block)
                zeros = (listed(self.code, lanes, INT32) >= block).choose(own, zeros)
        return zeros


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """One lane for each of the vectors, whose count is a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(one, other, range(2 * one.lanes)) for one, other in pairs]
    (joined,) = vectors
    while joined.lanes > count:
        even, odd = (shuffle(joined, joined, range(first, joined.lanes, 2)) for first in (0, 1))
        joined = even + odd
    return joined
