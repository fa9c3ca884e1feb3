"""Decides which trials a shard gets. That depends on onnxruntime's answers alone, never on the code's."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from passes.shapes import ShapeAnalysis
from passes.shards import Shard
from workers.check.compare import TOLERANCES, Array, difference, is_float
from workers.check.drawing.trials import Trial, Trials
from workers.check.drawing.values import Style
from workers.check.probing.coverage import Coverage
from workers.check.probing.forcing import Probe
from workers.check.reading.paths import Path
from workers.check.reading.sizes import Sizes

_SEEKING = (Style.ZEROS, *(Style.ORDINARY, Style.TIES, Style.LARGE) * 2)
"""Further draws for a path that is still unseen, which cost far less than the compile that they may spare."""
_MOST_PINNED = 8


class Schedule:
    def __init__(
        self,
        shard: Shard,
        model: ir.Model,
        shapes: ShapeAnalysis,
        paths: Sequence[Path],
        threads: int,
        wanted: Sequence[Sizes] = (),
        uncut: Sequence[str] = (),
    ) -> None:
        self.shard, self._model, self.threads = shard, model, threads
        self.source = Trials(shard, model, shapes, threads, wanted, uncut)
        self.coverage = Coverage(self.source.graph, paths, self.source.types, threads)
        self.unchecked: str | None = None
        """After the last trial: why they do not amount to a check."""
        self._weights: Sequence[Array] = ()
        self._weights_by_style: dict[Style, Sequence[Array]] = {}
        self._branching: dict[bytes, Mapping[str, Array]] = {}
        """Scalar inputs that led into a branch."""

    def trials(self) -> Iterator[Trial]:
        for weights in self._weight_sets():
            self._weights = weights
            yield from self._judged(self._with(weights))
            if not self.unchecked:
                if self.source.steady:
                    yield from self.source.drawn([Style.EXACT], self.source.weights(Style.EXACT))
                return

    def trials_at(self, sizes: Sizes) -> Iterator[Trial]:
        """Few, since `trials` has tried the values. They do not depend on the sizes that were asked for earlier."""
        for style in (Style.ORDINARY, Style.SMALL):
            yield from self._judged(self.source.at(sizes, style, self._lasting_weights(style)))
            if not self.unchecked:
                if self.source.steady:
                    yield from self.source.at(sizes, Style.EXACT, self._lasting_weights(Style.EXACT))
                return

    def _judged(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """After the last of them, sets `unchecked`."""
        informative: set[int] = set()
        tried = False
        for trial in trials:
            tried = True
            yield trial
            informative |= {index for index, array in enumerate(trial.expected) if _is_informative(array)}
        if len(informative) == len(self.shard.outputs):
            self.unchecked = None
        elif tried:
            self.unchecked = "onnxruntime gave only NaN on the generated inputs"
        else:
            self.unchecked = f"onnxruntime took none of the generated inputs: {self.source.refusal}"

    @property
    def refused_at(self) -> int | None:
        names = re.findall(r"Name:'(\w+)'", self.unchecked or "")
        return next((place for place, node in enumerate(self._model.graph) if node.name in names[:1]), None)

    def _lasting_weights(self, style: Style) -> Sequence[Array]:
        if style not in self._weights_by_style:
            self.source.start_afresh()
            self._weights_by_style[style] = self.source.weights(style)
        return self._weights_by_style[style]

    def empty_trials(self) -> Iterable[Trial | None]:
        return self.source.empty(self._weights)

    def tolerance(self, expected: Array) -> float | None:
        return max(self._narrowest, TOLERANCES[expected.dtype.name]) if is_float(expected) else None

    @functools.cached_property
    def _narrowest(self) -> float:
        """A result is no more precise than the narrowest type that it passed through. A baked constant is exact."""
        graph = self._model.graph
        baked = {name for each in (graph, *graph.subgraphs()) for name in each.initializers}
        types = (dtype for name, dtype in self.source.types.items() if name not in baked)
        return max((TOLERANCES.get(dtype.numpy().name, 0.0) for dtype in types), default=0.0)

    def _weight_sets(self) -> Iterator[list[Array]]:
        """The second is for when the first tells nothing."""
        styles = (Style.ORDINARY, Style.SMALL) if self.shard.parameters else (Style.ORDINARY,)
        return map(self.source.weights, styles)

    def _with(self, weights: Sequence[Array]) -> Iterator[Trial]:
        yield from self._usual(weights)
        if self.coverage.unseen:
            yield from filter(self._shows_more, self.source.drawn([Style.MASKED], weights))
        seeking = self.source.drawn(_SEEKING, weights)
        while self._is_worth_seeking() and (trial := next(seeking, None)):
            yield from filter(self._shows_more, [trial])
        # A branch that one draw happened on gets every style and size too.
        for scalars in list(self._branching.values())[:_MOST_PINNED]:
            self.source.pinned = scalars
            yield from self._observed(self.source.valid(weights))
        self.source.pinned = {}

    def _is_worth_seeking(self) -> bool:
        return not all(
            path.is_constant or path in self.coverage.left_to_probe for path in self.coverage.unseen
        )

    def _usual(self, weights: Sequence[Array]) -> Iterator[Trial]:
        yield from self._observed(self.source.valid(weights))
        yield from self._observed(self.source.at_boundaries(weights))

    def _observed(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        for trial in trials:
            self._shows_more(trial)
            yield trial

    def _shows_more(self, trial: Trial) -> bool:
        def differ(results: Sequence[Array]) -> bool:
            return any(
                difference(other, expected, tolerance=self.tolerance(expected), nan_is_defined=False)
                for other, expected in zip(results, trial.expected, strict=True)
            )

        seen = self.coverage.observe(self.source.feeds(trial.inputs, trial.weights), trial.taken, differ)
        if any(path.op == "If" for path in seen) and (scalars := self.source.scalars(trial)):
            self._branching.setdefault(b"".join(array.tobytes() for array in scalars.values()), scalars)
        return bool(seen)


class ForcedSchedule(Schedule):
    """For a probe: the usual trials, once for each path that it forces."""

    def __init__(
        self, probe: Probe, model: ir.Model, shapes: ShapeAnalysis, paths: Sequence[Path], threads: int
    ) -> None:
        super().__init__(probe.shard, model, shapes, paths, threads)
        self._probe = probe

    def trials(self) -> Iterator[Trial]:
        for weights in self._weight_sets():
            for path in list(self.coverage.unseen):
                for setting in self._probe.settings(path):
                    if path in self.coverage.unseen:
                        self.source.pinned = setting
                        yield from self._usual(weights)
            if not self.coverage.unseen:
                return

    def empty_trials(self) -> Iterable[Trial | None]:
        return ()


def _is_informative(array: Array) -> bool:
    return not is_float(array) or not array.size or not np.isnan(array).all()
