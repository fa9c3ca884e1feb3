"""Gives sizes to dims that a plan left dynamic. Its steps and their code stay as they are."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from farm_runtime.bundle.program import Port, SizeGuard
from passes.shapes.binding import size_of_dim, substituted
from workers.messages.results import Figures
from workers.planning.plan import Peak, Plan, StepNotes, nonzero_dims
from workers.planning.sizing.footprint import peak_of


class UnfitSizesError(Exception):
    """The plan's code cannot take these sizes, or would leave a step to onnxruntime at them."""


class Binding:
    def __init__(self, plan: Plan, dims: Mapping[str, int]) -> None:
        """Raises UnfitSizesError."""
        inputs = tuple(_input(each, dims) for each in plan.program.inputs)
        shapes = {each.value: each.shape for each in inputs if each.shape}
        places = (plan.input_symbols | plan.program.guards.symbols).items()
        given = {name: shapes[value][axis] for name, (value, axis) in places if value in shapes}
        self._sizes = {name: size for name, size in given.items() if isinstance(size, int)}
        self._bound = cache(partial(substituted, sizes=self._sizes))
        try:
            self._plan = self._rebuilt(plan, inputs)
        except ZeroDivisionError:
            raise UnfitSizesError("the model divides by a size that is 0") from None

    def sizes_in(self, step: StepNotes) -> dict[str, int]:
        """Of those symbols of the step's shard that now have one."""
        return {own: self._sizes[name] for own, name in step.symbols.items() if name in self._sizes}

    def plan(self, figures: Sequence[Figures | None]) -> Plan:
        """`figures` has each step's own at these sizes, or None for one that has no code."""
        peak = self._plan.peak
        if peak.footprint is None:
            return self._plan
        found = peak_of(peak.footprint, figures).model_copy(update={"spending": peak.spending})
        return self._plan.model_copy(update={"peak": found})

    def _rebuilt(self, plan: Plan, inputs: tuple[Port, ...]) -> Plan:
        """The guards of sizes stay as they are, so that all sizes have one module."""
        program = plan.program
        for guard in program.guards.sizes:
            self._require(guard)
        outputs, notes = tuple(map(self._output, program.outputs)), tuple(map(self._notes, plan.notes))
        # A session runs the groups of a padded batch at other sizes than these.
        nonzero = program.guards.nonzero if program.padding else nonzero_dims(program.steps, notes)
        guards = program.guards.model_copy(update={"nonzero": nonzero})
        program = program.model_copy(update={"inputs": inputs, "outputs": outputs, "guards": guards})
        return plan.model_copy(update={"program": program, "notes": notes, "peak": self._peak(plan.peak)})

    def _size(self, size: int | str | None) -> int | str | None:
        if not isinstance(size, str):
            return size
        number = _number(bound := self._bound(size))
        if number is not None and number < 0:
            raise UnfitSizesError(f"a tensor would have the size {number}")
        return bound if number is None else number

    def _output(self, end: Port) -> Port:
        return end.model_copy(update={"shape": end.shape and tuple(map(self._size, end.shape))})

    def _notes(self, step: StepNotes) -> StepNotes:
        dims = list(map(self._size, step.dims_that_may_be_zero))
        if 0 in dims:
            raise UnfitSizesError(f'an input of the cluster of node "{step.nodes[0].name}" is empty')
        still_open = tuple(dim for dim in dims if isinstance(dim, str))
        return step.model_copy(update={"dims_that_may_be_zero": still_open})

    def _require(self, guard: SizeGuard) -> None:
        left, right = (_number(self._bound(side)) for side in (guard.left, guard.right))
        if None not in (left, right) and left != right:
            rule = guard.rule or f"{guard.left} must equal {guard.right}"
            raise UnfitSizesError(f'at node "{guard.node}", {rule}')

    def _peak(self, peak: Peak) -> Peak:
        if peak.footprint is None:
            return peak
        sizes = {name: self._size(size) for name, size in peak.footprint.sizes.items()}
        return peak.model_copy(update={"footprint": peak.footprint.model_copy(update={"sizes": sizes})})


def _input(end: Port, dims: Mapping[str, int]) -> Port:
    def bound(dim: int | str | None) -> int | str | None:
        size = size_of_dim(dim, dims) if isinstance(dim, str) else None
        return dim if size is None else size

    return end.model_copy(update={"shape": end.shape and tuple(map(bound, end.shape))})


def _number(expression: str) -> int | None:
    return int(expression) if expression.removeprefix("-").isdigit() else None
