"""Runs mixes of a job's precisions on its samples, side by side.

All mixes share one loaded copy of the weights in each precision, so one more costs a link and no memory to speak of.
"""

import math
import socket
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor as Pool
from dataclasses import dataclass
from pathlib import Path

from farm.manifest import Expect
from farm.mixing.choices import Choices
from farm.mixing.margin import Draw, draw_of, load_of
from farm.mixing.search import Load, Mix, Times, fastest_mix, seconds_of
from farm.reporting.report import MixSearch, MixTrial
from farm.verifying.judge import judged_outputs
from farm.verifying.usual_rule import Feeds
from farm.verifying.yardstick import SEED, Results
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.precision import Precision
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.resources import Resources
from workers import backend
from workers.messages.linking import LinkRequest

_PROBED_SPREAD = 0.15**2
"""A block's own run takes samples until its squared error is known this well, or there are the most."""
_MOST_PROBED = 8
_TIMED_ROUNDS = range(2, 20)
_SECONDS_OF_TIMING = 1.0

_Draws = dict[str, Draw]
"""Of one sample, by output."""


class TrialFiles(BundleFiles):
    """A bundle with a variant for each precision, to which the modules of mixes are added."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.linked: dict[str | None, bytes] = {}

    def module(self, variant: Variant) -> bytes:
        return self.linked.get(variant.module) or super().module(variant)


@dataclass(frozen=True)
class Entrant:
    """One of the job's variants."""

    choices: Choices
    variants: Mapping[Precision, Variant]
    samples: Sequence[int]
    """Those that fit it."""


class Trials:
    def __init__(
        self,
        files: TrialFiles,
        entrants: Sequence[Entrant],
        cases: Mapping[int, tuple[Feeds, Results]],
        expect: Expect,
        pool: Pool,
    ) -> None:
        """The entrants are alike, and get one mix. `cases` has each sample with its right results."""
        self._files, self._entrants, self._cases, self._expect, self._pool = (
            files,
            entrants,
            cases,
            expect,
            pool,
        )
        self._resources = Resources(files, 1, SEED)  # With one thread, a call computes on its caller's.
        self._samples = sorted({sample for each in entrants for sample in each.samples})
        self._draws: dict[Mix, dict[int, _Draws]] = defaultdict(dict)
        self._probed: list[int] = []

    def search(self) -> MixSearch:
        start = time.monotonic()
        times, rest = self._times()
        chosen = fastest_mix(times, lambda mixes: self._loads(mixes, self._samples), self._probe)
        return MixSearch(
            chosen=chosen,
            trials=tuple(self._trial(mix, rest + seconds_of(times, mix)) for mix in self._draws),
            samples=len(self._samples),
            seconds=time.monotonic() - start,
            host=socket.gethostname(),
        )

    def _loads(self, mixes: Sequence[Mix], samples: Sequence[int]) -> list[Load]:
        wanted = [
            (mix, entrant, own)
            for mix in mixes
            for entrant in self._entrants
            if (own := [n for n in samples if n in entrant.samples and n not in self._draws[mix]])
        ]
        executors = self._pool.map(lambda each: self._executor(*each[:2]), wanted)
        runs = [(mix, n, each) for (mix, _, own), each in zip(wanted, executors, strict=True) for n in own]
        for (mix, sample, _), draws in zip(
            runs, self._pool.map(lambda run: self._run(*run[1:]), runs), strict=True
        ):
            known = self._draws[mix].setdefault(sample, {})
            for name, draw in draws.items():  # A sample counts once, by the variant that is furthest off.
                known[name] = draw._replace(errors=draw.errors.worst_with(known.get(name, draw).errors))
        return [load_of(self._outputs(mix, samples), self._expect) for mix in mixes]

    def _probe(self, mixes: Sequence[Mix]) -> list[Load]:
        """By the samples that were hardest for the first mix, and no more of them than it takes."""
        if not self._probed:
            first, weights = next(iter(self._draws)), defaultdict[str, float](float)
            by_load = sorted(self._samples, key=lambda sample: -self._loads([first], [sample])[0].worst)
            for sample in by_load[:_MOST_PROBED]:
                self._probed.append(sample)
                for name, (draw,) in self._outputs(first, [sample]).items():
                    weights[name] += 1 / draw.spread
                if min(weights.values(), default=0) * _PROBED_SPREAD >= 1:
                    break
        return self._loads(mixes, self._probed)

    def _outputs(self, mix: Mix, samples: Sequence[int]) -> dict[str, list[Draw]]:
        outputs = defaultdict(list)
        for sample in samples:
            for name, draw in self._draws[mix][sample].items():
                outputs[name].append(draw)
        return outputs

    def _executor(self, mix: Mix, entrant: Entrant) -> Executor:
        choices, variants = entrant.choices, entrant.variants
        program = choices.program({precision: each.program for precision, each in variants.items()}, mix)
        variant = next((each for each in variants.values() if each.program == program), None)
        if variant is None:
            target = variants["exact"].target
            pieces = {c.piece.prefix: c.piece for plan in choices.plans.values() for c in plan.codes.values()}
            name = f"{variants['exact']} {mix}"
            if name not in self._files.linked:
                self._files.linked[name] = backend.link(
                    LinkRequest(program=program, pieces=pieces, target=target)
                )
            variant = variants["exact"].model_copy(update={"program": program, "module": name})
        return Executor(self._files, variant, resources=self._resources)

    def _run(self, sample: int, executor: Executor) -> _Draws:
        feeds, theirs = self._cases[sample]
        names = [port.name for port in executor.variant.program.outputs]
        ours = dict(zip(names, executor.run(feeds), strict=True))
        judged = judged_outputs(names, theirs, self._expect)
        return {name: draw for name in judged if (draw := draw_of(ours[name], theirs[name]))}

    def _times(self) -> tuple[Times, float]:
        """Those of the blocks, and of all other steps: on one core, for the first sample of each target."""
        firsts = {each.variants["exact"].target.name: each for each in reversed(self._entrants)}.values()
        timed = [self._step_times(each) for each in firsts]
        times = [
            {
                precision: sum(
                    own[precision][list(each.choices.blocks)[place]]
                    for each, own in zip(firsts, timed, strict=True)
                )
                / len(timed)
                for precision in precisions
            }
            for place, precisions in enumerate(self._entrants[0].choices.blocks.values())
        ]
        whole = sum(sum(own["exact"].values()) for own in timed) / len(timed)
        return times, whole - sum(block["exact"] for block in times)

    def _step_times(self, entrant: Entrant) -> dict[Precision, dict[int, float]]:
        """Each run of a step counts as the best run of its code at its sizes, so other work disturbs it little."""
        feeds, _ = self._cases[entrant.samples[0]]
        offered = dict.fromkeys(each for block in entrant.choices.blocks.values() for each in block)
        executors = {
            each: Executor(self._files, entrant.variants[each], resources=self._resources) for each in offered
        }
        best: dict[Hashable, float] = defaultdict(lambda: math.inf)
        runs: dict[Precision, list[tuple[int, Hashable]]] = {}
        for executor in executors.values():
            executor.load()
        start = time.perf_counter()
        for done in range(_TIMED_ROUNDS.stop):
            if done >= _TIMED_ROUNDS.start and time.perf_counter() - start > _SECONDS_OF_TIMING:
                break
            for precision, executor in executors.items():
                runs[precision], before = [], time.perf_counter()
                for number, step, inputs, _ in executor.trace(feeds):
                    kind: Hashable = (
                        step.shard,
                        step.piece,
                        *(getattr(each, "shape", None) for each in inputs),
                    )
                    best[kind] = min(best[kind], time.perf_counter() - before)
                    runs[precision].append((number, kind))
                    before = time.perf_counter()
        times: dict[Precision, dict[int, float]] = {precision: defaultdict(float) for precision in runs}
        for precision, own in runs.items():
            for number, kind in own:
                times[precision][number] += best[kind]
        return times

    def _trial(self, mix: Mix, seconds: float) -> MixTrial:
        outputs = self._outputs(mix, list(self._draws[mix]))
        load, errors = (
            load_of(outputs, self._expect),
            [draw.errors for own in outputs.values() for draw in own],
        )
        has_size = math.isfinite(load.bound)
        return MixTrial(
            precisions=mix,
            seconds=seconds,
            samples=len(self._draws[mix]),
            relative_error=max(each.relative_error for each in errors) if has_size else None,
            share=math.sqrt(load.worst) if has_size else None,
            share_with_margin=math.sqrt(load.bound) if has_size else None,
        )
