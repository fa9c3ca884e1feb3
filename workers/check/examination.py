"""Runs a shard's code on each trial, and compares its results with onnxruntime's."""

import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from farm_runtime.bundle.precision import Precision
from farm_runtime.engines.iree_module import LoneShard
from farm_runtime.engines.reference import OnnxRuntimeError
from workers.check.compare import Array, Compared, difference, is_float, relative_error, replayable
from workers.check.drawing.trials import Trial
from workers.check.drawing.values import Style
from workers.check.reading.paths import Path
from workers.check.reading.sizes import Sizes
from workers.check.reference.editing import all_nodes
from workers.check.reference.exact_products import may_round_input
from workers.check.reference.following import Follower
from workers.check.reference.rounding import Rerounded
from workers.check.schedule import Schedule
from workers.iree_backend.compile.reproducer import run_files
from workers.messages.results import Failure, FailureKind, Narrowing, Verdict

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

    Code with bfloat16 products may stray as far as that explains. Code with int8 products gets no allowance.
    """

    def __init__(
        self, schedule: Callable[[], Schedule], load: Loader, progress: Array, narrowing: Narrowing
    ) -> None:
        self._narrowing = narrowing
        self._allowed: Precision = "exact" if narrowing.witnesses else narrowing.precision
        self._errors: dict[int, tuple[int, float]] = {}
        """For each output, its size and its error in the largest trial. That of one element says little."""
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
        self._progress[0], self._errors = CheckStage.IN_REFERENCE, {}
        for trial in self._schedule.trials_at(sizes):
            if failure := self._failure(trial):
                return Verdict(failure=failure.model_copy(update={"reproducer": {}}))
        return Verdict(unchecked=self._schedule.unchecked, narrowing_error=self._error)

    def crash(self, message: str) -> Failure:
        """Draws the trials again, up to the one that took the child down."""
        trial = next(itertools.islice(self._schedule.trials(), self._progress[1] - 1, None))
        return _failed("run_failed", trial, f": {message}")

    @property
    def _error(self) -> float | None:
        return max((error for _, error in self._errors.values()), default=None)

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return self._new_schedule()

    @functools.cached_property
    def _follower(self) -> Follower:
        source = self._schedule.source
        return Follower(source.graph, source.types, self._narrowing, self._schedule.threads)

    @functools.cached_property
    def _rounds_inputs(self) -> bool:
        return any(map(may_round_input, all_nodes(onnx.load_from_string(self._schedule.shard.graph).graph)))

    def _failure(self, trial: Trial) -> Failure | None:
        before, witnesses = self.stage, self._narrowing.witnesses
        types = [*(array.dtype for array in trial.expected), *(np.dtype(each.dtype) for each in witnesses)]
        self._progress[:] = max(before, CheckStage.IN_CODE), self._progress[1] + 1
        try:
            actual = self._code(trial.weights).run(trial.inputs, types)
        except (RuntimeError, ValueError, IndexError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError(str(error)) from error
            if not _IREE_STATUS.search(str(error)):
                raise
            return _failed("run_failed", trial, f": {str(error)[:500]}")
        self._progress[0] = before
        if witnesses:
            feeds, compared = self._follower.compared(trial.inputs, trial.weights, actual)
        else:
            feeds = self._schedule.source.feeds(trial.inputs, trial.weights)
            compared = [Compared(f"output {n}", n, got, trial.expected[n]) for n, got in enumerate(actual)]
        noisy = replayable(self._rounded_otherwise(trial, feeds))
        for each in compared:
            if found := self._difference(trial, each, noisy):
                return _failed("mismatch", trial, f", {each.name} has {found}")
        for place, (got, expected) in enumerate(zip(actual, trial.expected, strict=False)):
            if self._narrowing.precision != "exact" and trial.style is Style.ORDINARY and is_float(got):
                self._errors[place] = max(
                    self._errors.get(place, (0, 0.0)), (got.size, relative_error(got, expected))
                )
        return None

    def _difference(
        self, trial: Trial, each: Compared, noisy: Callable[[], Iterable[list[Array]]]
    ) -> str | None:
        return difference(
            each.actual,
            each.expected,
            tolerance=self._schedule.tolerance(each.expected),
            equally_right=lambda: (run[each.place] for run in noisy()),
            on_the_whole=(self._allowed != "exact" or self._rounds_inputs) and is_float(each.expected),
            # ONNX leaves open what most ops make of a NaN, so only its first maker is held to it,
            # and not if an overflow in onnxruntime made it.
            nan_is_defined=self._schedule.shard.nodes == 1 and trial.style is not Style.LARGE,
        )

    def _code(self, weights: Sequence[Array]) -> LoneShard:
        if self._loaded is None or self._loaded[0] is not weights:
            self._loaded = None
            self._loaded = weights, self._load(weights)
        return self._loaded[1]

    def _rounded_otherwise(self, trial: Trial, feeds: Mapping[str, Array]) -> Iterator[list[Array]]:
        schedule, is_exact = self._schedule, trial.style is Style.EXACT
        with contextlib.suppress(
            OnnxRuntimeError
        ):  # With no measure of the noise, the plain tolerance stands.
            if is_exact not in self._rerounded:
                self._rerounded[is_exact] = Rerounded(
                    self._follower.model
                    if self._narrowing.witnesses
                    else onnx.load_from_string(schedule.source.graph),
                    schedule.source.types,
                    steady=schedule.source.steady if is_exact else (),
                    precision=self._allowed,
                    threads=schedule.threads,
                )
            model = self._rerounded[is_exact]
            yield from (model.run(feeds, lean) for lean in model.leans)


def _failed(kind: FailureKind, trial: Trial, how: str) -> Failure:
    files = run_files(trial.inputs, trial.weights, trial.expected)
    return Failure(kind=kind, message=f"on {trial}{how}", reproducer=files)
