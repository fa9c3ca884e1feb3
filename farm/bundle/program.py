"""What one variant computes, as steps over numbered values."""

import itertools
from collections.abc import Callable, Sequence
from typing import Self

from workers.iree_backend.link import Call, Function
from workers.records import Record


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


class Step(Record):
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
    inputs: tuple[str, ...]
    """The names of the inputs that the indices come from."""


class SizeGuard(Record):
    node: str
    left: str
    right: str
    may_broadcast: bool


class Guards(Record):
    """What compiled code takes for granted, and so must be checked before each run."""

    symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis that give each symbol its size."""
    sizes: tuple[SizeGuard, ...] = ()
    indices: tuple[IndexGuard, ...] = ()
    step: Step | None = None
    """Computes those indices that are not inputs themselves."""


class Segment(Record):
    """Steps in a row that are all compiled, and then one function of the module; or one fallback step."""

    function: str | None
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Program(Record):
    values: tuple[Value, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    guards: Guards
    is_whole: bool
    """All of it is the one function `main`, so the stock runtime can run it."""

    def main_inputs(self) -> list[Port]:
        """Inputs with a default come first, so that a flag file can supply them."""
        return sorted(self.inputs, key=lambda port: port.default is None)

    def segments(self) -> list[Segment]:
        if self.is_whole:
            inputs, outputs = (
                tuple(port.value for port in ports) for ports in (self.main_inputs(), self.outputs)
            )
            return [Segment(function="main", steps=self.steps, inputs=inputs, outputs=outputs)]
        runs: list[Sequence[Step]] = []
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

    def with_parameters(self, renumber: Callable[[int], int]) -> Self:
        def of_step(step: Step) -> Step:
            return step.model_copy(update={"parameters": tuple(map(renumber, step.parameters))})

        def of_port(port: Port) -> Port:
            return (
                port if port.default is None else port.model_copy(update={"default": renumber(port.default)})
            )

        steps = tuple(map(of_step, self.steps))
        guards = self.guards.model_copy(update={"step": self.guards.step and of_step(self.guards.step)})
        return self.model_copy(
            update={"steps": steps, "guards": guards, "inputs": tuple(map(of_port, self.inputs))}
        )
