"""Runs one variant: its compiled segments on IREE, and its fallback steps on onnxruntime."""

import mmap
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from farm_runtime.bundle.calls import number_uses
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.program import ProgramStep, Segment
from farm_runtime.engines.iree_module import WORTH_SHARING, LoadedModule, is_on_device
from farm_runtime.errors import FarmError, InputError
from farm_runtime.serving.fallback import Fallback
from farm_runtime.serving.feeds import as_dtype
from farm_runtime.serving.guards import Guard

Values = dict[int, Any]


class Executor:
    """Loads nothing until it runs. Its feeds must have the right names, types and declared dims."""

    def __init__(self, files: BundleFiles, variant: Variant, *, seed: int | None = None) -> None:
        self._files, self.variant, self._program = files, variant, variant.program
        self.fallback = Fallback(files, 0, seed)
        self._guard = Guard(files, self._program, Fallback(files, 1))
        self._defaults_on_device: Values = {}
        self._lock = threading.Lock()

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        with self._lock:
            values, unready = self._admit(feeds)
            for segment, dying in self._schedule:
                if segment.function and _is_fit(segment.steps, segment.inputs, values, unready):
                    self._call(segment.function, [], segment, values)
                else:
                    for step in segment.steps:
                        self._run_step(step, values, unready)
                for value in dying:
                    del values[value]
            return _apart([self._result(port.value, values) for port in self._program.outputs])

    def trace(self, feeds: Mapping[str, Any]) -> Iterator[tuple[int, ProgramStep, list[Any]]]:
        """Runs one cluster at a time, and yields each one's number and results."""
        values, unready = self._admit(feeds)
        for number, step in enumerate(self._program.steps):
            self._run_step(step, values, unready)
            yield number, step, [self._on_host(value, values) for value in step.outputs]

    def _admit(self, feeds: Mapping[str, Any]) -> tuple[Values, frozenset[ProgramStep]]:
        values = self._defaults | {self._inputs[name]: given for name, given in feeds.items()}
        admitted = self._guard.admit(values)
        if admitted.check:
            admitted.check(values)
        return values, admitted.unready

    @cached_property
    def _schedule(self) -> list[tuple[Segment, list[int]]]:
        """Each segment, with the values that nothing reads after it."""
        segments = self._program.segments()
        last_use = {value: n for n, segment in enumerate(segments) for value in segment.inputs}
        kept = {port.value for port in self._program.outputs}
        return [
            (segment, [value for value in segment.inputs if last_use[value] == n and value not in kept])
            for n, segment in enumerate(segments)
        ]

    @cached_property
    def _inputs(self) -> dict[str, int]:
        return {port.name: port.value for port in self._program.inputs}

    @cached_property
    def _given(self) -> frozenset[int]:
        return frozenset(self._inputs.values())

    @cached_property
    def _defaults(self) -> Values:
        """An optional input that is not given is None."""
        return {
            port.value: None if port.default is None else self._files.parameter_array(port.default)
            for port in self._program.inputs
            if port.default is not None or port.type.startswith("optional")
        }

    @cached_property
    def _module(self) -> LoadedModule:
        files = self._files
        with open(files.weights_path, "rb") as file:  # noqa: PTH123
            mapped = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        parameters = [mapped[each.offset : each.offset + each.length] for each in files.index.parameters]
        module = files.module(self.variant)
        try:
            return LoadedModule(self.variant.target.driver, module, parameters)
        except (RuntimeError, ValueError, IndexError) as error:
            raise FarmError(
                f"cannot load variant {self.variant}, built for IREE {self.variant.runtime}: {_first_line(error)}"
            ) from None

    @cached_property
    def _uses(self) -> dict[str, dict[tuple[int, ...], int]]:
        return number_uses(step.as_call() for step in self._program.steps if step.piece)

    def _run_step(self, step: ProgramStep, values: Values, unready: frozenset[ProgramStep]) -> None:
        if step.piece and _is_fit([step], step.inputs, values, unready):
            self._call(step.piece, [self._uses[step.piece][step.parameters]], step, values)
        else:
            results = self.fallback.run(step, [self._on_host(value, values) for value in step.inputs])
            values.update(zip(step.outputs, results, strict=True))

    def _call(self, function: str, leading: list[int], ends: ProgramStep | Segment, values: Values) -> None:
        module = self._module
        try:
            results = module.call(function, [*leading, *(self._on_device(v, values) for v in ends.inputs)])
        except (ValueError, IndexError) as error:
            raise InputError(f"the compiled code refused these inputs: {_first_line(error)}") from None
        except RuntimeError as error:
            raise FarmError(f"the compiled code failed: {_first_line(error)}") from None
        values.update(zip(ends.outputs, results, strict=True))

    def _on_device(self, value: int, values: Values) -> Any:
        held = values[value]
        if is_on_device(held):
            return held
        if value not in self._defaults or held is not self._defaults[value]:
            return self._module.to_device(held)
        if value not in self._defaults_on_device:
            self._defaults_on_device[value] = self._module.to_device(held)
        return self._defaults_on_device[value]

    def _on_host(self, value: int, values: Values) -> Any:
        held = values[value]
        if is_on_device(held):
            return self._module.to_host(held, as_dtype(self._program.values[value].dtype))
        return held

    def _result(self, value: int, values: Values) -> Any:
        """The caller may write to it."""
        held = values[value]
        if is_on_device(held):
            # Compiled code copies the weights that it returns, but not its inputs, and the defaults are kept.
            dtype = as_dtype(self._program.values[value].dtype)
            return self._module.to_host(held, dtype, share=not self._defaults_on_device)
        return held.copy() if isinstance(held, np.ndarray) and value in self._given else held


def _apart(results: list[Any]) -> list[Any]:
    """Copies any result that shares memory with another, as a tensor and its reshaped self may."""
    if len(results) > 1:
        arrays = [(place, each) for place, each in enumerate(results) if isinstance(each, np.ndarray)]
        end = 0
        for start, place in sorted(
            (each.ctypes.data, n) for n, each in arrays if each.nbytes >= WORTH_SHARING
        ):
            if start < end:
                results[place] = results[place].copy()
            end = max(end, start + results[place].nbytes)
    return results


def _is_fit(
    steps: Sequence[ProgramStep], inputs: Sequence[int], values: Values, unready: frozenset[ProgramStep]
) -> bool:
    """Whether their compiled code can be trusted with inputs of these sizes."""
    if unready and not unready.isdisjoint(steps):
        return False
    return all(0 not in values[value].shape for value in inputs) or all(step.handles_empty for step in steps)


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0].split("; while ")[0][-300:]
