"""Tests the indices of a call to a bundle of format 1 or 2, whose modules test none."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from farm_runtime.bundle.control import Barred, Loop
from farm_runtime.bundle.earlier_guards import BodyGuards, EarlierGuards, IndexGuard, IndexGuards
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.protos import as_dtype
from farm_runtime.bundle.sizes import division_by_zero, evaluate, listed
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.errors import InputError

Step = Callable[[Sequence[Any]], list[Any]]
Check = Callable[[Mapping[int, Any]], Barred | None]
_UNSIGNED = {np.dtype(np.int64): np.dtype(np.uint64), np.dtype(np.int32): np.dtype(np.uint32)}


class StepRunner(Protocol):
    def run(self, step: ProgramStep, inputs: Sequence[Any], /) -> list[Any]: ...


class StoredIndexGuards:
    def __init__(self, files: BundleFiles, program: Program, fallback: StepRunner) -> None:
        self._files, self._program, self._fallback = files, program, fallback
        self._steps: dict[ProgramStep, Step] = {}
        self.reads = frozenset(
            value for each in program.guards.of_indices() for value in _reads(each.by_contents)
        )
        """The values that a check needs as arrays."""

    def admit(self, sizes: Mapping[str, int], barred: dict[int, str]) -> Check | None:
        """Checks those that the sizes decide, adds to the `barred` bodies, and returns the check of the rest."""
        guards = self._program.guards
        check, in_bodies = self._admit_indices(guards, sizes), {}
        for each in guards.bodies:
            try:
                if each.body not in barred and (own := self._admit_indices(each, sizes)):
                    in_bodies[each.body] = own
            except InputError as error:
                barred[each.body] = str(error)
        return partial(_check_all, check, in_bodies) if in_bodies else check

    def _admit_indices(self, guards: EarlierGuards | BodyGuards, sizes: Mapping[str, int]) -> Check | None:
        try:
            if check := self._bind(guards.by_shape, sizes):
                check({})
            return self._bind(guards.by_contents, sizes)
        except ZeroDivisionError:
            raise division_by_zero(sizes) from None
        except InputError as error:
            raise InputError(f"with {listed(sizes)}, {error}" if sizes else str(error)) from None

    def _bind(self, guards: IndexGuards, sizes: Mapping[str, int]) -> Check | None:
        if not guards.indices and guards.step is None:
            return None
        known = {value: self._files.parameter_array(number) for value, number in guards.constants.items()}
        for value, tensor in guards.size_tensors.items():
            elements = [evaluate(element, sizes) for element in tensor.elements]
            dtype = as_dtype(self._program.values[value].dtype)
            known[value] = np.array(elements, np.int64).astype(dtype).reshape(tensor.shape)
        made = set(guards.step.outputs if guards.step else ())
        # Given indices come first, so that a caller hears of an input and not of what it leads to.
        first: list[Callable[[Mapping[int, Any]], None]] = []
        later = first.copy()
        for guard in guards.indices:
            limits = [evaluate(limit, sizes) for limit in guard.limits]
            is_given = made.isdisjoint([guard.value, *(value for value, _ in guard.when)])
            (first if is_given else later).append(partial(_check_indices, guard, limits, min(limits)))
        step, compute = guards.step, guards.step and self._step(guards.step)

        def check(inputs: Mapping[int, Any]) -> None:
            values = {**known, **inputs}
            for each in first:
                each(values)
            if step and compute:
                values.update(zip(step.outputs, compute([values[v] for v in step.inputs]), strict=True))
            for each in later:
                each(values)

        return check

    def _step(self, step: ProgramStep) -> Step:
        if step not in self._steps:
            from farm_runtime.earlier_formats.graph import Graph, UnknownOpError  # No later bundle needs it.

            try:
                graph = Graph(self._files.shard(step.shard))
            except UnknownOpError:
                self._steps[step] = partial(self._fallback.run, step)
            else:
                parameters = list(map(self._files.parameter_array, step.parameters))
                self._steps[step] = lambda inputs: graph.run([*inputs, *parameters])
        return self._steps[step]


def require_in_tables(loop: Loop, turn: int, values: Mapping[int, Any]) -> None:
    for table in loop.tables:
        size = table.size if table.value is None else values[table.value].shape[table.axis]
        if turn >= (size or 0):
            raise InputError(
                f'node "{loop.node}" gives node "{table.node}" the index {turn}, which is out of range for'
                f" its table of {size}"
            )


def _check_all(always: Check | None, in_bodies: Mapping[int, Check], inputs: Mapping[int, Any]) -> Barred:
    if always:
        always(inputs)
    barred = {}
    for body, check in in_bodies.items():
        try:
            check(inputs)
        except InputError as error:
            barred[body] = str(error)
    return barred


def _reads(guards: IndexGuards) -> frozenset[int]:
    conditions = (value for guard in guards.indices for value, _ in guard.when)
    indices = (guard.value for guard in guards.indices)
    return frozenset([*indices, *conditions, *(guards.step.inputs if guards.step else ())])


def _check_indices(guard: IndexGuard, limits: list[int], least: int, values: Mapping[int, Any]) -> None:
    indices = values[guard.value]
    if not indices.size:
        return
    # Without a sign a negative index is huge, so one pass settles the usual case.
    if (unsigned := _UNSIGNED.get(indices.dtype)) is not None:
        bits = indices.view(unsigned)
        if bits.item(bits.argmax()) < min(least, 1 << 31):
            return
    if any(bool((values[value] > 0).all()) != wanted for value, wanted in guard.when):
        return
    bounds = np.array(limits)
    wrong = (indices >= bounds) | (indices < -bounds)
    if wrong.any():
        index, limit = (np.broadcast_to(array, wrong.shape)[wrong][0] for array in (indices, bounds))
        source = (
            "input " + " and ".join(f'"{name}"' for name in guard.inputs) if guard.inputs else "the model"
        )
        raise InputError(
            f'{source} gives node "{guard.node}" the index {index}, which is out of range for its table of'
            f" {limit}" + (f": expected {-limit} to {limit - 1}" if limit else "")
        )
