"""Runs a shard's code on each trial, and compares its results with onnxruntime's."""

import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx

from farm_runtime.engines.iree_module import LoneShard
from farm_runtime.engines.reference import OnnxRuntimeError
from workers.check.compare import Array, difference, is_float, relative_error, replayable
from workers.check.drawing.trials import Trial
from workers.check.drawing.values import Style
from workers.check.reading.paths import Path
from workers.check.reading.sizes import Sizes
from workers.check.reference.editing import all_nodes
from workers.check.reference.exact_products import may_round_input
from workers.check.reference.rounding import Rerounded
from workers.check.schedule import Schedule
from workers.iree_backend.compile.reproducer import run_files
from workers.messages.results import Failure, FailureKind, Verdict

Loader = Callable[[Sequence[Array]], LoneShard]

_IREE_STATUS = re.compile(
    r"\b(ABORTED|ALREADY_EXISTS|CANCELLED|DATA_LOSS|DEADLINE_EXCEEDED|FAILED_PRECONDITION|INCOMPATIBLE|INTERNAL"
    r"|INVALID_ARGUMENT|NOT_FOUND|OUT_OF_RANGE|PERMISSION_DENIED|UNAVAILABLE|UNIMPLEMENTED|UNKNOWN)\b"
)
"""IREE's runtime raises Python's own exception types, so only its status tells its errors from the farm's."""


class CheckStage(enum.IntEnum):
    IN_REFERENCE = 0
    IN_CODE = 1
    PASSED = 2
    """Only empty tensors are left to try. Code that fails on those is still good for other sizes."""


class Examination:
    """`progress` holds the stage and the number of trials begun, where they outlive a crash.

    If the code `narrows`, its products take bfloat16 operands, and it may stray as far as that explains.
    """

    def __init__(
        self, schedule: Callable[[], Schedule], load: Loader, progress: Array, *, narrows: bool
    ) -> None:
        self._narrows = narrows
        self._error: float | None = None
        self._new_schedule, self._load, self._progress = schedule, load, progress
        self._loaded: tuple[Sequence[Array], LoneShard] | None = None
        self._rerounded: dict[bool, Rerounded] = {}

    @property
    def stage(self) -> CheckStage:
        return CheckStage(self._progress[0])

    def verdict(self, note_unseen: Callable[[Sequence[Path]], None]) -> Verdict:
        schedule = self._schedule
        for trial in schedule.trials():
            if failure := self._failure(trial):
                return Verdict(failure=failure)
        note_unseen(schedule.coverage.unseen)
        if schedule.unchecked:
            return Verdict(unchecked=schedule.unchecked, refused_at=schedule.refused_at)
        self._progress[0] = CheckStage.PASSED
        handles_empty = all(trial and not self._failure(trial) for trial in schedule.empty_trials())
        return Verdict(handles_empty=handles_empty, narrowing_error=self._error)

    def verdict_at(self, sizes: Sizes) -> Verdict:
        """A failure has no reproducer: these sizes get static code instead."""
        self._progress[0], self._error = CheckStage.IN_REFERENCE, None
        for trial in self._schedule.trials_at(sizes):
            if failure := self._failure(trial):
                return Verdict(failure=failure.model_copy(update={"reproducer": {}}))
        return Verdict(unchecked=self._schedule.unchecked, narrowing_error=self._error)

    def crash(self, message: str) -> Failure:
        """Draws the trials again, up to the one that took the child down."""
        trial = next(itertools.islice(self._schedule.trials(), self._progress[1] - 1, None))
        return _failed("run_failed", trial, f": {message}")

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return self._new_schedule()

    @functools.cached_property
    def _rounds_inputs(self) -> bool:
        return any(map(may_round_input, all_nodes(onnx.load_from_string(self._schedule.shard.graph).graph)))

    def _failure(self, trial: Trial) -> Failure | None:
        before = self.stage
        self._progress[:] = max(before, CheckStage.IN_CODE), self._progress[1] + 1
        try:
            actual = self._code(trial.weights).run(trial.inputs, [array.dtype for array in trial.expected])
        except (RuntimeError, ValueError, IndexError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError(str(error)) from error
            if not _IREE_STATUS.search(str(error)):
                raise
            return _failed("run_failed", trial, f": {str(error)[:500]}")
        self._progress[0] = before
        noisy = replayable(self._rounded_otherwise(trial))
        for index, got in enumerate(actual):
            if found := self._difference(trial, index, got, noisy):
                return _failed("mismatch", trial, f", output {index} has {found}")
            if self._narrows and trial.style is Style.ORDINARY and is_float(got):
                self._error = max(self._error or 0.0, relative_error(got, trial.expected[index]))
        return None

    def _difference(
        self, trial: Trial, index: int, got: Array, noisy: Callable[[], Iterable[list[Array]]]
    ) -> str | None:
        expected = trial.expected[index]
        return difference(
            got,
            expected,
            tolerance=self._schedule.tolerance(expected),
            equally_right=lambda: (run[index] for run in noisy()),
            on_the_whole=(self._narrows or self._rounds_inputs) and is_float(expected),
            # ONNX leaves open what most ops make of a NaN, so only its first maker is held to it,
            # and not if an overflow in onnxruntime made it.
            nan_is_defined=self._schedule.shard.nodes == 1 and trial.style is not Style.LARGE,
        )

    def _code(self, weights: Sequence[Array]) -> LoneShard:
        if self._loaded is None or self._loaded[0] is not weights:
            self._loaded = None
            self._loaded = weights, self._load(weights)
        return self._loaded[1]

    def _rounded_otherwise(self, trial: Trial) -> Iterator[list[Array]]:
        schedule, is_exact = self._schedule, trial.style is Style.EXACT
        with contextlib.suppress(
            OnnxRuntimeError
        ):  # With no measure of the noise, the plain tolerance stands.
            if is_exact not in self._rerounded:
                self._rerounded[is_exact] = Rerounded(
                    onnx.load_from_string(schedule.source.graph),
                    schedule.source.types,
                    steady=schedule.source.steady if is_exact else (),
                    narrows=self._narrows,
                    threads=schedule.threads,
                )
            model, feeds = self._rerounded[is_exact], schedule.source.feeds(trial.inputs, trial.weights)
            yield from (model.run(feeds, lean) for lean in model.leans)


def _failed(kind: FailureKind, trial: Trial, how: str) -> Failure:
    files = run_files(trial.inputs, trial.weights, trial.expected)
    return Failure(kind=kind, message=f"on {trial}{how}", reproducer=files)
