"""Runs a bundle's steps on onnxruntime."""

import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.program import ProgramStep
from farm_runtime.errors import FarmError, InputError
from farm_runtime.serving.randomness import SEEDS, may_be_random, seed_random_ops

if TYPE_CHECKING:
    from farm_runtime.engines.reference import Reference

_WORTH_THREADS = 1 << 16
"""Bytes of weights. A pool of threads for each of hundreds of small steps would cost more than it gains."""


class Fallback:
    """With a `seed`, every random op starts from it in every run."""

    def __init__(self, files: BundleFiles, seed: int | None = None) -> None:
        self._files, self._seed = files, seed
        self._loaded: dict[ProgramStep, Reference] = {}
        self.seconds = 0.0
        """Over all runs, loading aside."""

    def run(self, step: ProgramStep, inputs: Sequence[Any]) -> list[Any]:
        from farm_runtime.engines.reference import OnnxRuntimeError

        try:
            reference = self._loaded.get(step) or self._load(step)
        except OnnxRuntimeError as error:
            raise FarmError(f"onnxruntime cannot load shard {step.shard[:12]}: {error}") from None
        start = time.perf_counter()
        try:
            return reference.run({f"x{place}": array for place, array in enumerate(inputs)})
        except OnnxRuntimeError as error:
            raise InputError(f"onnxruntime refused these inputs: {error}") from None
        finally:
            self.seconds += time.perf_counter() - start

    def _load(self, step: ProgramStep) -> "Reference":
        """With the weights as initializers, so that onnxruntime packs them once."""
        from farm_runtime.engines.reference import Reference

        graph, is_random = self._files.shard(step.shard), False
        if step.parameters or may_be_random(graph):
            import onnx

            model = onnx.load_from_string(graph)
            del model.graph.input[len(step.inputs) :]
            for place, number in enumerate(step.parameters):
                model.graph.initializer.append(self._files.parameter_tensor(number, f"p{place}"))
            # onnxruntime seeds an op by its place in the graph, so two steps would draw the same numbers.
            is_random = seed_random_ops(model, self._next_seed)
            graph = model.SerializeToString()
        weight_bytes = sum(self._files.index.parameters[number].length for number in step.parameters)
        reference = Reference(graph, threads=0 if weight_bytes > _WORTH_THREADS else 1)
        if not is_random or self._seed is None:
            self._loaded[step] = reference
        return reference

    def _next_seed(self) -> int:
        return secrets.randbelow(SEEDS) if self._seed is None else self._seed
