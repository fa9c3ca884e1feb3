"""What a node can need of its operands. Compiled code takes all of it for granted, so guards must test it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import ONE, ZERO, Expr, Symbol, extremum, product

Size = Expr | int


@dataclass(frozen=True)
class SizeAgreement:
    """Two expressions of sizes that must be equal."""

    left: Expr
    right: Expr
    may_broadcast: bool = False
    """If they differ and one is 1, the call may be valid, but only onnxruntime can take it."""
    rule: str = ""
    """In words, where the sides would tell a user little."""

    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys((*self.left.symbols(), *self.right.symbols())))

    @property
    def never_holds(self) -> bool:
        return bool((self.left - self.right).constant)


@dataclass(frozen=True)
class Indices:
    """An integer operand whose elements pick something, and so must lie in a range."""

    place: int
    ranges: tuple[tuple[Expr, Expr], ...]
    """The least value and the first that is too large: one pair for each place in the last dim, or one for all."""
    what: str = "index"
    exempt: int | None = None
    """A value that is allowed although it is out of range."""
    only_first: bool = False
    """It concerns no element but the first."""
    are_written: bool = False
    """The result is undefined where two of them are equal."""


@dataclass(frozen=True)
class Divisor:
    """An integer operand with no element that is 0."""

    place: int


Need = SizeAgreement | Indices | Divisor
Needs = Iterator[Need]


def equal(left: Size, right: Size, rule: str = "") -> Needs:
    yield SizeAgreement(Expr.of(left), Expr.of(right), rule=rule)


def at_most(size: Size, most: Size, rule: str) -> Needs:
    return equal(excess(size, most), ZERO, rule)


def multiple(size: Expr, of: int, what: str) -> Needs:
    return equal(size % of, ZERO, f"{what} must be a multiple of {of}")


def single(shape: Sequence[Expr], what: str) -> Needs:
    return equal(product(shape), ONE, f"{what} must be one number")


def singles(view: NodeView, *places: int) -> Needs:
    for place in places:
        yield from single(view[place], f"input {place}")


def fits(shape: Sequence[Expr], wanted: Iterable[Size | None]) -> Needs:
    """An operand's dims, from the first. None takes any size, and an operand that is left out has no dims."""
    for dim, size in zip(shape, wanted, strict=False):
        if size is not None:
            yield from equal(dim, size)


def exactly(view: NodeView, place: int, wanted: Sequence[Size | None]) -> Needs:
    """As `fits`, with no further dims."""
    if view.has(place) and len(view[place]) != len(wanted):
        raise MisfitError(f"operand {place} has the wrong rank")
    return fits(view[place], wanted)


def broadcasts(one: Sequence[Expr], other: Sequence[Expr]) -> Needs:
    for left, right in zip(reversed(one), reversed(other), strict=False):
        if ONE not in (left, right):
            yield SizeAgreement(left, right, may_broadcast=True)


def stretches(shape: Sequence[Expr], to: Sequence[Expr]) -> Needs:
    """A broadcast in which only the first operand may grow."""
    for dim, size in zip(reversed(shape), reversed(to), strict=False):
        if dim != ONE:
            yield SizeAgreement(dim, size, may_broadcast=size != ONE)


def usually_zero(size: Expr, rule: str) -> Needs:
    """Calls in which it is not may be valid, but only onnxruntime can take them."""
    yield SizeAgreement(ONE, ONE + size, may_broadcast=True, rule=rule)


def picks(place: int, *sizes: Expr, are_written: bool = False) -> Needs:
    """Indices that count from the end if they are negative."""
    yield Indices(place, tuple((-size, size) for size in sizes), are_written=are_written)


def below(place: int, limit: Expr, what: str = "index") -> Needs:
    yield Indices(place, ((ZERO, limit),), what)


def excess(size: Size, over: Size) -> Expr:
    return extremum("max", [Expr.of(size) - over, 0])


def any_of(shape: Iterable[Expr]) -> Expr:
    """1 if a tensor of this shape has elements, and else 0."""
    return extremum("min", [*shape, ONE])
