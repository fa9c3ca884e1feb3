"""Operations across the lanes of a vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from workers.iree_backend.mlir.elements import FLOAT, INT32, Element, bytes_of, literal, type_of
from workers.iree_backend.mlir.listing import Listing
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value, constant


@dataclass(frozen=True)
class Span:
    """The elements of a row that one vector holds. Lanes that `mask` switches off touch no memory."""

    start: Index
    lanes: int
    mask: Value | None = None

    def filled(self, vector: Value, lanes: int, filler: float) -> Value:
        """The span's elements, then `filler` up to a whole vector."""
        if self.mask is not None:
            return self.mask.choose(vector, filler)
        if self.lanes == lanes:
            return vector
        rest = constant(vector.block, filler, vector.element, 1)
        return shuffle(vector, rest, [min(lane, self.lanes) for lane in range(lanes)])


def listed(block: Listing, numbers: Sequence[float], element: Element) -> Value:
    """A constant with one of `numbers` in each lane."""
    text, lanes = ", ".join(literal(number, element) for number in numbers), len(numbers)
    name = block.hoisted(f"arith.constant dense<[{text}]> : {type_of(element, lanes)}")
    return Value(block, name, element, lanes)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask. `count` must fit in 32 bits."""
    count = count.to(INT32)
    return listed(count.block, range(lanes), INT32) < count


def looked_up(table: Sequence[float], place: Value) -> Value:
    numbers = listed(place.block, table, FLOAT)
    return numbers.made(f"llvm.extractelement {numbers}[{place} : {place.type}] : {numbers.type}", lanes=0)


def shuffle(one: Value, other: Value, lanes: Sequence[int]) -> Value:
    """The lanes of `other` are numbered after those of `one`."""
    return one.made(
        f"vector.shuffle {one}, {other} {list(lanes)} : {one.type}, {other.type}", lanes=len(lanes)
    )


def woven(vectors: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on."""
    lanes, whole = vectors[0].lanes, _joined(vectors)
    return shuffle(whole, whole, [at for lane in range(lanes) for at in range(lane, whole.lanes, lanes)])


def unwoven(vector: Value, count: int) -> list[Value]:
    return [shuffle(vector, vector, range(first, vector.lanes, count)) for first in range(count)]


def over_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Folds a vector in halves, down to a scalar. Its length is a power of two."""
    while half := vector.lanes // 2:
        vector = combine(*(shuffle(vector, vector, range(at, at + half)) for at in (0, half)))
    return vector.made(f"vector.extract {vector}[0] : {type_of(vector.element)} from {vector.type}", lanes=0)


def each_folded(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane n has vector n, folded. Their length is a power of two."""
    count, lanes = len(vectors), vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*(shuffle(*pair, range(at, 2 * lanes, 2)) for at in (0, 1))) for pair in pairs]
    return shuffle(whole := _joined(vectors), whole, range(count))


def _joined(vectors: Sequence[Value]) -> Value:
    return reduce(lambda a, b: shuffle(a, b, range(a.lanes + b.lanes)), vectors)


def reinterpret(vector: Value, element: Element) -> Value:
    """Not `vector.bitcast`, which IREE merges with a later sign extension, and then loses the sign."""
    lanes = vector.lanes * bytes_of(vector.element) // bytes_of(element)
    return vector.made(f"llvm.bitcast {vector} : {vector.type} to {type_of(element, lanes)}", element, lanes)
