"""What one variant computes, as steps over numbered values."""

import math
from collections.abc import Callable
from typing import Self

from pydantic import Field

from farm_runtime.bundle.calls import Call
from farm_runtime.bundle.control import Branch, Order, within
from farm_runtime.records import Record


class Value(Record):
    name: str
    dtype: str
    """NumPy's name for the element type; "object" for strings; empty for what is no tensor."""


class Port(Record):
    """One of the model's own inputs or outputs."""

    value: int
    name: str
    type: str
    """As onnxruntime writes it: "tensor(float)"."""
    shape: tuple[int | str | None, ...] | None
    default: int | None = None
    """The parameter that stands in for an input that is not given."""
    is_conditional: bool = False
    """Only a branch reads it, so the names of its dims bind it only there, through that branch's guards."""
    pinned: bool | int | float | None = None
    """The only value that the variant takes for it."""
    is_default_pinned: bool = False
    is_seed: bool = False
    """It is no input of the model's own. Random ops draw from it, and a call that gives none gets a fresh one."""
    table_length: int | None = None
    """Of the shortest table that its elements index. Inputs that are made up stay below it."""


class ProgramStep(Record):
    shard: str
    piece: str | None
    """The prefix of its compiled code, or None if it runs on onnxruntime."""
    inputs: tuple[int, ...]
    parameters: tuple[int, ...]
    outputs: tuple[int, ...]
    handles_empty: bool = True

    @property
    def is_compiled(self) -> bool:
        return self.piece is not None

    def as_call(self) -> Call:
        assert self.piece is not None
        return Call(self.piece, self.parameters, self.inputs, self.outputs)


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


class SizeGuard(Record):
    node: str
    left: str
    right: str
    may_broadcast: bool
    """The sides also agree if either is 1."""
    unready: tuple[int, ...] = ()
    """The steps that need it. If a side broadcasts, or would divide by 0, they run on onnxruntime."""
    body: int | None = None
    """It matters only to a call that enters this body."""
    rule: str = ""
    """In words, where the sides would tell a user little."""


class BodyGuards(Record):
    """The guards of indices that matter only to a call that enters the body."""

    body: int
    by_shape: IndexGuards
    by_contents: IndexGuards


class Guards(Record):
    """What compiled code takes for granted, and so must be checked before each run."""

    symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis that give each symbol its size."""
    sizes: tuple[SizeGuard, ...] = ()
    nonzero: dict[str, tuple[int, ...]] = {}
    """Dims between clusters, each with the steps that run on onnxruntime when it is 0."""
    by_shape: IndexGuards = Field(default_factory=IndexGuards)
    """Formats 1 and 2 have this and the next two, since their modules test no index."""
    by_contents: IndexGuards = Field(default_factory=IndexGuards)
    bodies: tuple[BodyGuards, ...] = ()
    watched: tuple[int, ...] = ()
    """Steps that do not handle empty tensors, and whose sizes are decided during the run."""

    def of_indices(self) -> list["Guards | BodyGuards"]:
        return [self, *self.bodies]


class Program(Record):
    values: tuple[Value, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[ProgramStep, ...]
    guards: Guards
    is_whole: bool
    """All of it is the one function `main`, so the stock runtime can run it."""
    order: Order | None = None
    """The steps outside any body, and the controls between them. None if there is no control."""

    def in_order(self) -> Order:
        return tuple(range(len(self.steps))) if self.order is None else self.order

    def pins(self) -> dict[str, bool | int | float]:
        return {port.name: port.pinned for port in self.inputs if port.pinned is not None}

    def main_inputs(self) -> list[Port]:
        """Inputs with a default come first, so that a flag file can supply them."""
        return sorted(self.inputs, key=lambda port: port.default is None)

    def flaw(self, parameter_count: int) -> str | None:
        """What a damaged copy refers to that is not there."""
        items = list(within(self.in_order()))
        if [item for item in items if isinstance(item, int)] != list(range(len(self.steps))):
            return "its order does not list each step once"
        for number, step in enumerate(self.steps):
            if not all(0 <= parameter < parameter_count for parameter in step.parameters):
                return f"step {number} reads a parameter that the bundle lacks"
        made = {port.value for port in self.inputs}
        if flaw := self._flaw_in(self.in_order(), made):
            return flaw
        if not made.issuperset(port.value for port in self.outputs):
            return "nothing makes one of the outputs"
        if not all(port.default is None or 0 <= port.default < parameter_count for port in self.inputs):
            return "an input's default is a parameter that the bundle lacks"
        if self.is_whole and any(step.piece is None for step in self.steps):
            return "it is marked as wholly compiled, and has a fallback step"
        if self.is_whole and not all(isinstance(item, int) or item.is_plain for item in items):
            return "it is marked as wholly compiled, and has a control that is not"
        return None if self._has_sound_guards(parameter_count) else "a guard reads what is not there"

    def _flaw_in(self, order: Order, made: set[int]) -> str | None:
        """Adds to `made` what the items make."""
        for item in order:
            if isinstance(item, int):
                if not made.issuperset(self.steps[item].inputs):
                    return f"step {item} reads a value that nothing makes"
                made.update(self.steps[item].outputs)
                continue
            for body, given, results in item.entries():
                inside = {*made, *given}
                if flaw := self._flaw_in(body.order, inside):
                    return flaw
                is_short = isinstance(item, Branch) and len(results) != len(item.outputs)
                if is_short or not (inside.issuperset(results) and made.issuperset(item.operands())):
                    return f'node "{item.node}" reads a value that nothing makes'
            made.update(item.outputs)
        return None if all(0 <= value < len(self.values) for value in made) else "a value is not listed"

    def _has_sound_guards(self, parameter_count: int) -> bool:
        guards, shapes = self.guards, {port.value: port.shape for port in self.inputs}
        steps = [*(guard.unready for guard in guards.sizes), *guards.nonzero.values(), guards.watched]
        return (
            all(0 <= number < len(self.steps) for numbers in steps for number in numbers)
            and all(
                value in shapes and axis >= 0 and ((shape := shapes[value]) is None or axis < len(shape))
                for value, axis in guards.symbols.values()
            )
            and all(
                each.by_shape.are_sound(set(), len(self.values), parameter_count)
                and each.by_contents.are_sound(set(shapes), len(self.values), parameter_count)
                for each in guards.of_indices()
            )
        )

    def with_parameters(self, renumber: Callable[[int], int]) -> Self:
        def of_step(step: ProgramStep) -> ProgramStep:
            return step.model_copy(update={"parameters": tuple(map(renumber, step.parameters))})

        def of_port(port: Port) -> Port:
            return (
                port if port.default is None else port.model_copy(update={"default": renumber(port.default)})
            )

        steps, inputs = tuple(map(of_step, self.steps)), tuple(map(of_port, self.inputs))
        return self.model_copy(update={"steps": steps, "inputs": inputs})
