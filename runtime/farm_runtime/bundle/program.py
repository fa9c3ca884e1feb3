"""What one variant computes, as steps over numbered values."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

from pydantic import Field

from farm_runtime.bundle.calls import Call, Function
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


class ProgramStep(Record):
    shard: str
    piece: str | None
    """The prefix of its compiled code, or None if it runs on onnxruntime."""
    inputs: tuple[int, ...]
    parameters: tuple[int, ...]
    outputs: tuple[int, ...]
    handles_empty: bool = True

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
    """For a node in a body: values, and whether each must be above zero for the body to run."""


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
    """The steps whose code takes the sides for equal. Where one does broadcast, they run on onnxruntime."""


class Guards(Record):
    """What compiled code takes for granted, and so must be checked before each run."""

    symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis that give each symbol its size."""
    sizes: tuple[SizeGuard, ...] = ()
    nonzero: dict[str, tuple[int, ...]] = {}
    """Dims between clusters, each with the steps that run on onnxruntime when it is 0."""
    by_shape: IndexGuards = Field(default_factory=IndexGuards)
    """They depend only on the symbols, so they are checked once for each set of sizes."""
    by_contents: IndexGuards = Field(default_factory=IndexGuards)


class Segment(Record):
    """Steps in a row that are all compiled, and then one function of the module; or one fallback step."""

    function: str | None
    steps: tuple[ProgramStep, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Program(Record):
    values: tuple[Value, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[ProgramStep, ...]
    guards: Guards
    is_whole: bool
    """All of it is the one function `main`, so the stock runtime can run it."""

    def main_inputs(self) -> list[Port]:
        """Inputs with a default come first, so that a flag file can supply them."""
        return sorted(self.inputs, key=lambda port: port.default is None)

    def segments(self) -> list[Segment]:
        """Part of the bundle's format: stored modules have these functions, with operands in this order."""
        if self.is_whole:
            inputs, outputs = (
                tuple(port.value for port in ports) for ports in (self.main_inputs(), self.outputs)
            )
            return [Segment(function="main", steps=self.steps, inputs=inputs, outputs=outputs)]
        runs: list[Sequence[ProgramStep]] = []
        for is_compiled, steps in itertools.groupby(self.steps, lambda step: step.piece is not None):
            row = tuple(steps)
            runs += [row] if is_compiled else [(step,) for step in row]
        needed = {port.value for port in self.outputs}
        segments = []
        for number, run in reversed(list(enumerate(runs))):
            made = dict.fromkeys(value for step in run for value in step.outputs)
            read = tuple(dict.fromkeys(value for step in run for value in step.inputs if value not in made))
            kept = tuple(value for value in made if value in needed)
            needed.update(read)
            function = None if run[0].piece is None else f"segment{number}"
            segments.append(Segment(function=function, steps=tuple(run), inputs=read, outputs=kept))
        return segments[::-1]

    def functions(self) -> list[Function]:
        return [
            Function(each.function, each.inputs, each.outputs, tuple(step.as_call() for step in each.steps))
            for each in self.segments()
            if each.function
        ]

    def flaw(self, parameter_count: int) -> str | None:
        """What a damaged copy refers to that is not there."""
        made = {port.value for port in self.inputs}
        for number, step in enumerate(self.steps):
            if not made.issuperset(step.inputs):
                return f"step {number} reads a value that nothing makes"
            if not all(0 <= parameter < parameter_count for parameter in step.parameters):
                return f"step {number} reads a parameter that the bundle lacks"
            made.update(step.outputs)
        if not made.issuperset(port.value for port in self.outputs):
            return "nothing makes one of the outputs"
        if not all(0 <= value < len(self.values) for value in made):
            return "a value is not listed"
        if not all(port.default is None or 0 <= port.default < parameter_count for port in self.inputs):
            return "an input's default is a parameter that the bundle lacks"
        if self.is_whole and any(step.piece is None for step in self.steps):
            return "it is marked as wholly compiled, and has a fallback step"
        return None if self._has_sound_guards(parameter_count) else "a guard reads what is not there"

    def _has_sound_guards(self, parameter_count: int) -> bool:
        guards, shapes = self.guards, {port.value: port.shape for port in self.inputs}
        steps = [*(guard.unready for guard in guards.sizes), *guards.nonzero.values()]
        return (
            all(0 <= number < len(self.steps) for numbers in steps for number in numbers)
            and all(
                value in shapes and axis >= 0 and ((shape := shapes[value]) is None or axis < len(shape))
                for value, axis in guards.symbols.values()
            )
            and guards.by_shape.are_sound(set(), len(self.values), parameter_count)
            and guards.by_contents.are_sound(set(shapes), len(self.values), parameter_count)
        )

    def with_parameters(self, renumber: Callable[[int], int]) -> Self:
        def of_step(step: ProgramStep) -> ProgramStep:
            return step.model_copy(update={"parameters": tuple(map(renumber, step.parameters))})

        def of_port(port: Port) -> Port:
            return (
                port if port.default is None else port.model_copy(update={"default": renumber(port.default)})
            )

        def of_guards(guards: IndexGuards) -> IndexGuards:
            constants = {value: renumber(number) for value, number in guards.constants.items()}
            return guards.model_copy(
                update={"step": guards.step and of_step(guards.step), "constants": constants}
            )

        steps = tuple(map(of_step, self.steps))
        guards = self.guards.model_copy(
            update={name: of_guards(getattr(self.guards, name)) for name in ("by_shape", "by_contents")}
        )
        return self.model_copy(
            update={"steps": steps, "guards": guards, "inputs": tuple(map(of_port, self.inputs))}
        )
