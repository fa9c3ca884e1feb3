"""Runs one variant: its compiled segments on IREE, and its fallback steps on onnxruntime."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from farm.bundle.feeds import as_dtype, check_indices, check_sizes
from farm.bundle.files import BundleFiles
from farm.bundle.format import Variant
from farm.bundle.program import Step
from farm.errors import FarmError, InputError
from workers.iree_backend.link import number_uses
from workers.iree_backend.runtime import LoadedModule, is_on_device

if TYPE_CHECKING:
    from workers.reference import Reference

Values = dict[int, Any]


class Executor:
    def __init__(self, files: BundleFiles, variant: Variant) -> None:
        self._files, self.variant, self._program = files, variant, variant.program
        self._segments = self._program.segments()
        self._references: dict[Step, Reference] = {}
        self._lock = threading.Lock()
        last_use = {value: n for n, segment in enumerate(self._segments) for value in segment.inputs}
        kept = {port.value for port in self._program.outputs}
        self._dying = [
            [v for v in s.inputs if last_use[v] == n and v not in kept] for n, s in enumerate(self._segments)
        ]
        self.fallback_seconds = 0.0
        """Spent on onnxruntime, over all runs."""

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        with self._lock:
            values = self._admit(feeds)
            for segment, dying in zip(self._segments, self._dying, strict=True):
                if segment.function and not self._is_untested_empty(segment.steps, segment.inputs, values):
                    values.update(
                        zip(
                            segment.outputs,
                            self._call(segment.function, [], segment.inputs, values),
                            strict=True,
                        )
                    )
                else:
                    for step in segment.steps:
                        self._run_step(step, values)
                for value in dying:
                    del values[value]
            return [self._on_host(port.value, values) for port in self._program.outputs]

    def trace(self, feeds: Mapping[str, Any]) -> Iterator[tuple[int, Step, list[Any]]]:
        """Runs one cluster at a time, and yields each one's number and results."""
        values = self._admit(feeds)
        for number, step in enumerate(self._program.steps):
            self._run_step(step, values)
            yield number, step, [self._on_host(value, values) for value in step.outputs]

    def _admit(self, feeds: Mapping[str, Any]) -> Values:
        guards = self._program.guards
        values = self._defaults | {
            port.value: feeds[port.name] for port in self._program.inputs if port.name in feeds
        }
        sizes = check_sizes(guards, values)
        for guard in guards.indices:
            if guard.value in values:
                check_indices(guard, values[guard.value], sizes)
        if guards.step is not None:
            computed = dict(values)
            self._on_onnxruntime(guards.step, computed)
            for guard in guards.indices:
                if guard.value not in values:
                    check_indices(guard, computed[guard.value], sizes)
        return values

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
        parameters = [files.parameter_bytes(number) for number in range(len(files.index.parameters))]
        try:
            return LoadedModule(self.variant.target.driver, files.module(self.variant), parameters)
        except (RuntimeError, ValueError) as error:
            raise FarmError(
                f"cannot load variant {self.variant}, built for IREE {self.variant.runtime}: {_first_line(error)}"
            ) from None

    @cached_property
    def _uses(self) -> dict[str, dict[tuple[int, ...], int]]:
        return number_uses(step.as_call() for step in self._program.steps if step.piece)

    @staticmethod
    def _is_untested_empty(steps: Sequence[Step], inputs: Sequence[int], values: Values) -> bool:
        return any(0 in values[value].shape for value in inputs) and not all(
            step.handles_empty for step in steps
        )

    def _run_step(self, step: Step, values: Values) -> None:
        if step.piece and not self._is_untested_empty([step], step.inputs, values):
            use = self._uses[step.piece][step.parameters]
            values.update(zip(step.outputs, self._call(step.piece, [use], step.inputs, values), strict=True))
        else:
            start = time.perf_counter()
            self._on_onnxruntime(step, values)
            self.fallback_seconds += time.perf_counter() - start

    def _call(self, function: str, leading: list[int], inputs: Sequence[int], values: Values) -> list[Any]:
        module = self._module
        arguments = [values[v] if is_on_device(values[v]) else module.to_device(values[v]) for v in inputs]
        try:
            return module.call(function, [*leading, *arguments])
        except (ValueError, IndexError) as error:
            raise InputError(f"the compiled code refused these inputs: {_first_line(error)}") from None
        except RuntimeError as error:
            raise FarmError(f"the compiled code failed: {_first_line(error)}") from None

    def _on_onnxruntime(self, step: Step, values: Values) -> None:
        from workers.reference import OnnxRuntimeError

        feeds = {f"x{place}": self._on_host(value, values) for place, value in enumerate(step.inputs)}
        try:
            if step not in self._references:
                self._references[step] = self._reference(step)
            values.update(zip(step.outputs, self._references[step].run(feeds), strict=True))
        except OnnxRuntimeError as error:
            raise InputError(f"onnxruntime refused these inputs: {error}") from None

    def _reference(self, step: Step) -> "Reference":
        """With the weights as initializers, so that onnxruntime packs them once."""
        from workers.reference import Reference

        graph = self._files.shards[step.shard]
        if step.parameters:
            import onnx

            model = onnx.load_from_string(graph)
            del model.graph.input[len(step.inputs) :]
            for place, number in enumerate(step.parameters):
                model.graph.initializer.append(self._files.parameter_tensor(number, f"p{place}"))
            graph = model.SerializeToString()
        # A pool of threads for each of hundreds of small steps would cost more than it gains.
        weight_bytes = sum(self._files.index.parameters[number].length for number in step.parameters)
        return Reference(graph, threads=0 if weight_bytes > 1 << 16 else 1)

    def _on_host(self, value: int, values: Values) -> Any:
        held = values[value]
        if is_on_device(held):
            return self._module.to_host(held, as_dtype(self._program.values[value].dtype))
        return held.copy() if isinstance(held, np.ndarray) and value in self._defaults else held


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0].split("; while ")[0][-300:]
