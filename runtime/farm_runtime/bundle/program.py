"""What one variant computes, as steps over numbered values."""

from collections.abc import Callable
from typing import Self

from farm_runtime.bundle.control import Branch, Order, within
from farm_runtime.bundle.earlier_guards import EarlierGuards
from farm_runtime.bundle.padding import Padding
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.records import Record


class ProgramValue(Record):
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


class Guards(EarlierGuards):
    """What compiled code takes for granted, and so must be checked before each run."""

    symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis that give each symbol its size."""
    sizes: tuple[SizeGuard, ...] = ()
    nonzero: dict[str, tuple[int, ...]] = {}
    """Dims between clusters, each with the steps that run on onnxruntime when it is 0."""
    watched: tuple[int, ...] = ()
    """Steps that do not handle empty tensors, and whose sizes are decided during the run."""


class Program(Record):
    values: tuple[ProgramValue, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[ProgramStep, ...]
    guards: Guards
    is_whole: bool
    """All of it is the one function `main`, so the stock runtime can run it."""
    order: Order | None = None
    """The steps outside any body, and the controls between them. None if there is no control."""
    padding: Padding | None = None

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
            and guards.are_sound(set(shapes), len(self.values), parameter_count)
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
