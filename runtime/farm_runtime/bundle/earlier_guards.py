"""What only bundles of formats 1 and 2 hold: guards of indices, since their modules test none.

No build writes these any more. `farm_runtime.earlier_formats` runs them.
"""

import math

from pydantic import Field, NonNegativeInt

from farm_runtime.bundle.step import ProgramStep
from farm_runtime.records import Record


class IndexGuard(Record):
    node: str
    value: int
    limits: tuple[str, ...]
    """Expressions over the symbols: one for each place in the indices' last dim, or one for all."""
    inputs: tuple[str, ...]
    """The names of the inputs that the indices come from."""
    when: tuple[tuple[int, bool], ...] = ()
    """In format 1, for a node in a body: values, and whether each must be above zero for the body to run."""


class SizeTensor(Record):
    """A small tensor whose elements are expressions over the symbols."""

    shape: tuple[int, ...]
    elements: tuple[str, ...]


class IndexGuards(Record):
    indices: tuple[IndexGuard, ...] = ()
    step: ProgramStep | None = None
    """Computes those values that the guards read and that are not given."""
    size_tensors: dict[int, SizeTensor] = {}
    constants: dict[int, int] = {}
    """Parameters, by value."""

    def are_sound(self, inputs: set[int], value_count: int, parameter_count: int) -> bool:
        given = inputs | self.size_tensors.keys() | self.constants.keys()
        known = given.union(self.step.outputs if self.step else ())
        parameters = [*self.constants.values(), *(self.step.parameters if self.step else ())]
        return (
            given.issuperset(self.step.inputs if self.step else ())
            and all(0 <= value < value_count for value in known)
            and all(0 <= parameter < parameter_count for parameter in parameters)
            and all(each.limits and known.issuperset([each.value, *dict(each.when)]) for each in self.indices)
            and all(math.prod(each.shape) == len(each.elements) for each in self.size_tensors.values())
        )


class BodyGuards(Record):
    """The guards of indices that matter only to a call that enters the body."""

    body: int
    by_shape: IndexGuards
    by_contents: IndexGuards


class Table(Record):
    """What a node in a loop indexes with the turn. Its length is `size`, or else that of a value's axis."""

    node: str
    size: int | None = None
    value: int | None = None
    axis: NonNegativeInt = 0


class EarlierGuards(Record):
    by_shape: IndexGuards = Field(default_factory=IndexGuards)
    by_contents: IndexGuards = Field(default_factory=IndexGuards)
    bodies: tuple[BodyGuards, ...] = ()

    def of_indices(self) -> list["EarlierGuards | BodyGuards"]:
        return [self, *self.bodies]

    def are_sound(self, inputs: set[int], value_count: int, parameter_count: int) -> bool:
        return all(
            each.by_shape.are_sound(set(), value_count, parameter_count)
            and each.by_contents.are_sound(inputs, value_count, parameter_count)
            for each in self.of_indices()
        )

    def table_lengths(self) -> dict[str, int]:
        """What later formats state as each input's `table_length`."""
        lengths: dict[str, int] = {}
        for guard in (guard for each in self.of_indices() for guard in each.by_contents.indices):
            if len(guard.inputs) == 1 and all(limit.isdigit() for limit in guard.limits):
                (name,) = guard.inputs
                lengths[name] = min(*map(int, guard.limits), lengths.get(name, 1 << 31))
        return lengths
