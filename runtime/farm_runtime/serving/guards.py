"""Checks what compiled code takes for granted: that sizes agree, and that indices are in range."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.program import IndexGuard, IndexGuards, Program, ProgramStep, SizeGuard
from farm_runtime.errors import InputError
from farm_runtime.serving.fallback import Fallback
from farm_runtime.serving.feeds import as_dtype
from passes.shapes import Expr

_parse = lru_cache(4096)(Expr.parse)
_REMEMBERED = 1024


@dataclass(frozen=True)
class _Bound:
    """Index guards at one set of sizes."""

    guards: IndexGuards
    given: dict[int, Any]
    limits: list[list[int]]


class Guard:
    def __init__(self, files: BundleFiles, program: Program, fallback: Fallback) -> None:
        self._files, self._program, self._fallback = files, program, fallback
        self._places = list(program.guards.symbols.values())
        self._admitted: dict[tuple[int, ...], tuple[_Bound, frozenset[ProgramStep]]] = {}

    def admit(self, inputs: Mapping[int, Any]) -> frozenset[ProgramStep]:
        """Raises InputError, or returns the steps whose code is not fit for these sizes.

        For sizes that were seen before, only the inputs' contents are checked.
        """
        sizes = tuple([inputs[value].shape[axis] for value, axis in self._places])
        if sizes not in self._admitted:
            if len(self._admitted) == _REMEMBERED:
                self._admitted.clear()
            self._admitted[sizes] = self._admit_sizes(
                dict(zip(self._program.guards.symbols, sizes, strict=True))
            )
        bound, unready = self._admitted[sizes]
        self._check(bound, inputs)
        return unready

    def _admit_sizes(self, sizes: Mapping[str, int]) -> tuple[_Bound, frozenset[ProgramStep]]:
        guards = self._program.guards
        unready: set[ProgramStep] = set()
        for guard in guards.sizes:
            if misfit := size_misfit(guard, sizes):
                raise InputError(misfit)
            if guard.unready and len(set(_sides(guard, sizes))) > 1:
                unready.update(self._program.steps[number] for number in guard.unready)
        try:
            for dim, numbers in guards.nonzero.items():
                if not _parse(dim).evaluate(sizes):
                    unready.update(self._program.steps[number] for number in numbers)
            self._check(self._bind(guards.by_shape, sizes), {})
            return self._bind(guards.by_contents, sizes), frozenset(unready)
        except ZeroDivisionError:
            raise InputError(f"the model divides by a size that is 0, with {_listed(sizes)}") from None
        except InputError as error:
            raise InputError(f"with {_listed(sizes)}, {error}" if sizes else str(error)) from None

    def _bind(self, guards: IndexGuards, sizes: Mapping[str, int]) -> _Bound:
        given = {value: self._files.parameter_array(number) for value, number in guards.constants.items()}
        for value, tensor in guards.size_tensors.items():
            elements = [_parse(element).evaluate(sizes) for element in tensor.elements]
            dtype = as_dtype(self._program.values[value].dtype)
            given[value] = np.array(elements, np.int64).astype(dtype).reshape(tensor.shape)
        limits = [[_parse(limit).evaluate(sizes) for limit in guard.limits] for guard in guards.indices]
        return _Bound(guards, given, limits)

    def _check(self, bound: _Bound, inputs: Mapping[int, Any]) -> None:
        """Given indices come first, so that a caller hears of an input and not of what it leads to."""
        values, step = {**bound.given, **inputs}, bound.guards.step
        later = []
        for guard, limits in zip(bound.guards.indices, bound.limits, strict=True):
            if guard.value in values and all(value in values for value, _ in guard.when):
                _check_indices(guard, values, limits)
            else:
                later.append((guard, limits))
        if step is not None:
            values.update(
                zip(step.outputs, self._fallback.run(step, [values[v] for v in step.inputs]), strict=True)
            )
        for guard, limits in later:
            _check_indices(guard, values, limits)


def size_misfit(guard: SizeGuard, sizes: Mapping[str, int]) -> str | None:
    left, right = _sides(guard, sizes)
    if left == right or (guard.may_broadcast and 1 in (left, right)):
        return None
    symbols = (*_parse(guard.left).symbols(), *_parse(guard.right).symbols())
    involved = {symbol.name: sizes[symbol.name] for symbol in symbols}
    return (
        f'node "{guard.node}" cannot take {_listed(involved)}: expected {guard.left} to equal {guard.right},'
        f" but they are {left} and {right}"
    )


def _sides(guard: SizeGuard, sizes: Mapping[str, int]) -> tuple[int, int]:
    try:
        return _parse(guard.left).evaluate(sizes), _parse(guard.right).evaluate(sizes)
    except ZeroDivisionError:
        return 0, 0  # Only with an empty input, and those are not left to unchecked code.


def _check_indices(guard: IndexGuard, values: Mapping[int, Any], limits: list[int]) -> None:
    indices, least = values[guard.value], min(limits)
    if not indices.size or (-least <= indices.min() and indices.max() < least):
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


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
