"""Runs a shard's code and onnxruntime side by side, in a child process, and gives the verdict."""

import functools
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.iree_module import LoneShard
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.shapes import ShapeAnalysis
from passes.shards import Shard
from workers.check.compare import TOLERANCES, Array, difference, is_float
from workers.check.oracle import element_types
from workers.check.rounding import with_random_rounding
from workers.check.trials import Trial, Trials
from workers.check.values import Style
from workers.host.isolation import Sandbox
from workers.iree_backend.reproducer import run_files
from workers.messages.results import Failure, Verdict

_IN_REFERENCE, _IN_CODE, _PASSED = range(3)
_NOISY_RUNS = 3

Loader = Callable[[Sequence[Array]], LoneShard]
Builder = Callable[[Shard], Loader | Failure]


class Checker:
    """`load` loads the code with the given weights. `build` compiles another shard with the same flags."""

    def __init__(
        self,
        shard: Shard,
        model: ir.Model,
        shapes: ShapeAnalysis,
        load: Loader,
        threads: int,
        build: Builder | None = None,
    ) -> None:
        self._build = build
        self._shard, self._model, self._shapes, self._load, self._threads = (
            shard,
            model,
            shapes,
            load,
            threads,
        )
        # Shared with the child, so that a crash can be laid at the right door, and at the right trial.
        self._stage = mmap.mmap(-1, 1)
        self._started = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def verdict(self, sandbox: Sandbox) -> Verdict:
        ended = sandbox.call(lambda: self._compare().pack())
        if ended.trouble is None:
            return Verdict.unpack(ended.value)
        message = ended.output.strip()[:1000]
        if self._stage[0] == _PASSED:
            return Verdict()
        if ended.trouble not in ("refused", "crashed"):
            return Verdict(failure=Failure(kind=ended.trouble, message=message))
        if self._stage[0] == _IN_REFERENCE:
            return Verdict(unchecked=f"no reference result: {message}")
        replayed = sandbox.call(lambda: self._crash(message).pack())
        failure = Failure(kind="run_failed", message=message)
        return Verdict(failure=failure if replayed.trouble else Failure.unpack(replayed.value))

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(self._shard, self._model, self._shapes, self._threads)

    def _weight_sets(self) -> Iterator[list[Array]]:
        """The second is for when the first tells nothing."""
        styles = (Style.ORDINARY, Style.SMALL) if self._shard.parameters else (Style.ORDINARY,)
        return map(self._trials.weights, styles)

    def _crash(self, message: str) -> Failure:
        """Draws the trials again, up to the one that took the child down."""
        drawn = ((trial, weights) for weights in self._weight_sets() for trial in self._trials.valid(weights))
        trial, weights = next(itertools.islice(drawn, self._started[0] - 1, None))
        files = run_files(trial.inputs, weights, trial.expected)
        return Failure(kind="run_failed", message=f"on {trial}: {message}", reproducer=files)

    def _compare(self) -> Verdict:
        unchecked = ""
        for weights in self._weight_sets():
            load = functools.cache(functools.partial(self._load, weights))
            informative: set[int] = set()
            tried = False
            for trial in self._trials.valid(weights):
                tried = True
                if failure := self._failure(load, trial, weights):
                    return Verdict(failure=failure)
                informative |= {index for index, array in enumerate(trial.expected) if _is_informative(array)}
            if len(informative) == len(self._shard.outputs):
                return Verdict(handles_empty=self._handles_empty(load, weights))
            unchecked = (
                "onnxruntime gave only NaN on the generated inputs"
                if tried
                else f"onnxruntime took none of the generated inputs: {self._trials.refusal}"
            )
        return Verdict(unchecked=unchecked)

    def _handles_empty(self, load: Callable[[], LoneShard], weights: Sequence[Array]) -> bool:
        """Code that fails here is still good for other sizes, so even a crash no longer counts against it."""
        self._stage[0] = _PASSED
        return not any(self._failure(load, trial, weights) for trial in self._trials.empty(weights))

    def _failure(
        self, load: Callable[[], LoneShard], trial: Trial, weights: Sequence[Array]
    ) -> Failure | None:
        before = self._stage[0]
        self._stage[0] = max(before, _IN_CODE)
        self._started[0] += 1
        try:
            actual = load().run(trial.inputs, [array.dtype for array in trial.expected])
        except (RuntimeError, ValueError, IndexError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError(str(error)) from error
            files = run_files(trial.inputs, weights, trial.expected)
            return Failure(kind="run_failed", message=f"on {trial}: {str(error)[:500]}", reproducer=files)
        self._stage[0] = before
        noisy = functools.cache(lambda: self._rounded_otherwise(trial, weights))
        for index, (got, expected) in enumerate(zip(actual, trial.expected, strict=True)):
            found = difference(
                got,
                expected,
                tolerance=max(self._tolerance, TOLERANCES[expected.dtype.name])
                if is_float(expected)
                else None,
                equally_right=lambda index=index: [run[index] for run in noisy()],  # type: ignore[misc]
                # ONNX leaves open what most ops make of a NaN, so only its first maker is held to it,
                # and not if an overflow in onnxruntime made it.
                nan_is_defined=self._shard.nodes == 1 and trial.style is not Style.LARGE,
            )
            if found:
                files = run_files(trial.inputs, weights, trial.expected)
                return Failure(
                    kind="mismatch", message=f"on {trial}, output {index} has {found}", reproducer=files
                )
        return None

    @functools.cached_property
    def _types(self) -> dict[str, ir.DataType]:
        graph = self._model.graph
        types = element_types(self._model, self._shapes)
        # A baked constant is exact, whatever its type.
        return {name: t for name, t in types.items() if name not in graph.initializers or t.is_integer()}

    @functools.cached_property
    def _tolerance(self) -> float:
        """A result is no more precise than the narrowest type that it passed through."""
        return max(TOLERANCES.get(dtype.numpy().name, 0.0) for dtype in self._types.values())

    @functools.cached_property
    def _noisy_reference(self) -> Reference:
        types = {name: int(dtype) for name, dtype in self._types.items()}
        return Reference(
            with_random_rounding(onnx.load_from_string(self._shard.graph), types), threads=self._threads
        )

    def _rounded_otherwise(self, trial: Trial, weights: Sequence[Array]) -> list[list[Array]]:
        feeds = self._trials.feeds(trial.inputs, weights)
        try:
            return [self._noisy_reference.run(feeds) for _ in range(_NOISY_RUNS)]
        except OnnxRuntimeError:
            return []  # With no measure of the noise, the plain tolerance stands.


def _is_informative(array: Array) -> bool:
    return not is_float(array) or not array.size or not np.isnan(array).all()
