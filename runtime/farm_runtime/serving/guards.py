"""Tests a call's sizes against a program's guards, and finds the steps that must run on onnxruntime for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm_runtime.bundle.control import Barred
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.program import Program, SizeGuard
from farm_runtime.bundle.sizes import division_by_zero, evaluate, listed, symbols_of
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.earlier_formats.index_guards import Check, StoredIndexGuards
from farm_runtime.errors import InputError
from farm_runtime.serving.fallback import FallbackRunner


@dataclass(frozen=True, eq=False)
class Admitted:
    """What is known of all calls whose feeds have one set of names and shapes."""

    unready: frozenset[ProgramStep]
    """The steps whose code is not fit for them."""
    check: Check | None
    """Raises InputError for wrong contents, or returns the bodies that they bar. None if no guard reads them."""
    reads: frozenset[int]
    """The inputs that it needs as arrays."""
    barred: Barred = field(default_factory=dict)
    """By the sizes alone."""


class Guard:
    def __init__(self, files: BundleFiles, program: Program, fallback: FallbackRunner) -> None:
        self._program, self._indices = program, StoredIndexGuards(files, program, fallback)

    def admit(self, inputs: Mapping[int, Any]) -> Admitted:
        """Reads only the inputs' shapes. Raises InputError for sizes that the model cannot take."""
        guards, steps = self._program.guards, self._program.steps
        sizes = {name: inputs[value].shape[axis] for name, (value, axis) in guards.symbols.items()}
        unready: set[ProgramStep] = set()
        barred: dict[int, str] = {}
        for guard in guards.sizes:
            if misfit := size_misfit(guard, sizes):
                if guard.body is None:
                    raise InputError(misfit)
                barred.setdefault(guard.body, misfit)
            elif guard.unready and ((sides := _sides(guard, sizes)) is None or sides[0] != sides[1]):
                unready.update(steps[number] for number in guard.unready)
        for dim, numbers in guards.nonzero.items():
            if self._is_zero(dim, numbers, sizes):
                unready.update(steps[number] for number in numbers)
        check = self._indices.admit(sizes, barred)
        return Admitted(frozenset(unready), check, self._indices.reads.intersection(inputs), barred)

    def _is_zero(self, dim: str, steps: Sequence[int], sizes: Mapping[str, int]) -> bool:
        try:
            return not evaluate(dim, sizes)
        except ZeroDivisionError:
            if set(steps).isdisjoint(self._program.in_order()):
                return True  # If their body runs, onnxruntime refuses them.
            raise division_by_zero(sizes) from None


def size_misfit(guard: SizeGuard, sizes: Mapping[str, int]) -> str | None:
    left, right = _sides(guard, sizes) or (0, 0)
    if left == right or (guard.may_broadcast and 1 in (left, right)):
        return None
    involved = {name: sizes[name] for side in (guard.left, guard.right) for name in symbols_of(side)}
    rule = guard.rule or f"expected {guard.left} to equal {guard.right}, but they are {left} and {right}"
    return f'node "{guard.node}" cannot take {listed(involved)}: {rule}'


def _sides(guard: SizeGuard, sizes: Mapping[str, int]) -> tuple[int, int] | None:
    """None if one would divide by 0."""
    try:
        return evaluate(guard.left, sizes), evaluate(guard.right, sizes)
    except ZeroDivisionError:
        return None
