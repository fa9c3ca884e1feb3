"""An If, Loop or Scan that was cut inside. Values and steps go by their numbers in the program."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import NonNegativeInt

from farm_runtime.bundle.earlier_guards import Table
from farm_runtime.records import Record

Barred = Mapping[int, str]
"""Bodies whose guards failed, by number. Each has the error for a call that enters it."""


class Body(Record):
    number: int
    """By which guards name it."""
    order: tuple["int | Branch | Loop", ...]
    """Its steps, and the controls between them."""


class BodyEntry(NamedTuple):
    """A body, with the values that its control gives it and takes from it."""

    body: Body
    given: tuple[int, ...]
    results: tuple[int, ...]


class Branch(Record):
    node: str
    condition: int
    bodies: tuple[Body, Body]
    """The first runs if the condition holds."""
    results: tuple[tuple[int, ...], tuple[int, ...]]
    """Of each body."""
    outputs: tuple[int, ...]
    is_plain: bool
    """Compiled code can hold all these values."""

    def operands(self) -> tuple[int, ...]:
        return (self.condition,)

    def entries(self) -> list[BodyEntry]:
        return [BodyEntry(body, (), results) for body, results in zip(self.bodies, self.results, strict=True)]


class Carried(Record):
    """One value that passes from each turn of a loop to the next."""

    first: int
    current: int
    following: int
    last: int


class Rows(Record):
    """A tensor outside a loop, of which each turn has one row."""

    whole: int
    row: int
    dtype: str
    row_shape: tuple[NonNegativeInt, ...]
    """Its length is the rank. The sizes are those to give a result if there is no turn."""
    is_reversed: bool = False


class Loop(Record):
    """It ends at the first of its limits: `most`, `count`, the rows of `scanned`, or a false condition."""

    node: str
    body: Body
    most: int | None = None
    count: int | None = None
    starts: int | None = None
    """The condition for the first turn."""
    goes_on: int | None = None
    """The body's condition for a further turn."""
    counter: int | None = None
    counter_rank: NonNegativeInt = 0
    carried: tuple[Carried, ...] = ()
    scanned: tuple[Rows, ...] = ()
    stacked: tuple[Rows, ...] = ()
    tables: tuple[Table, ...] = ()
    """Only in format 2."""
    is_plain: bool

    @property
    def outputs(self) -> tuple[int, ...]:
        return (*(each.last for each in self.carried), *(each.whole for each in self.stacked))

    def operands(self) -> tuple[int, ...]:
        wholes = (each.whole for each in self.scanned)
        return _present(self.count, self.starts, *(each.first for each in self.carried), *wholes)

    def entries(self) -> list[BodyEntry]:
        given = [self.counter, *(each.current for each in self.carried), *(each.row for each in self.scanned)]
        results = [*(each.following for each in self.carried), *(each.row for each in self.stacked)]
        measured = (table.value for table in self.tables)
        return [BodyEntry(self.body, _present(*given), _present(self.goes_on, *results, *measured))]


Control = Branch | Loop
Order = tuple[int | Control, ...]


def within(order: Order) -> Iterator[int | Control]:
    """All steps and controls, at any depth, in the order in which they are written."""
    for item in order:
        yield item
        for entry in () if isinstance(item, int) else item.entries():
            yield from within(entry.body.order)


def _present(*values: int | None) -> tuple[int, ...]:
    return tuple(value for value in values if value is not None)
