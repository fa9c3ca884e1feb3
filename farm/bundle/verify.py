"""Compares a whole bundle with onnxruntime on its source model, and finds the first cluster that differs."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from farm.bundle.arrays import read_arrays
from farm.bundle.choice import for_target, no_fit, why_not_here
from farm.bundle.executor import Executor
from farm.bundle.feeds import typed_feeds, why_unfit
from farm.bundle.files import BundleFiles
from farm.bundle.format import Variant
from farm.bundle.samples import DYNAMIC_SIZES, generated_feeds
from farm.bundle.yardstick import SEED, Yardstick
from farm.errors import FarmError, UsageError
from farm.model.source import Source
from farm.report import Agreement
from workers.check.compare import TOLERANCES, difference, largest_error
from workers.records import Record
from workers.reference import OnnxRuntimeError

Feeds = Mapping[str, Any]
Sample = str | os.PathLike[str] | Feeds

_LEAST_TOLERANCE = 1e-3
"""Rounding adds up over a whole model, so it gets more room than one shard."""


class VariantVerification(Record):
    variant: str
    skipped: str | None = None
    """Why it was not run."""
    agreement: Agreement | None = None
    first_differing_cluster: int | None = None
    fallback_share: float = 0.0
    """Of the time of a run, the part spent on onnxruntime."""


class Verification(Record):
    variants: tuple[VariantVerification, ...]

    @property
    def ok(self) -> bool:
        """Something was compared, and all of it agreed."""
        compared = [each.agreement for each in self.variants if each.agreement]
        return bool(compared) and all(agreement.ok for agreement in compared)


def verify_bundle(
    bundle: Path, samples: Sequence[Sample], model: str | None, target: str | None
) -> Verification:
    files = BundleFiles(bundle)
    try:
        source = Source.find(model or files.index.source)
    except UsageError as error:
        raise UsageError(f"{error}; say where the source model is with --model") from None
    return _verify(files, source, samples, for_target(files.index.variants, target))


def verify_for_build(bundle: Path, source: Source, samples: Sequence[Path]) -> list[Agreement | None]:
    """One for each variant: None if it cannot run on this machine."""
    files = BundleFiles(bundle)
    return [each.agreement for each in _verify(files, source, samples, files.index.variants).variants]


def _verify(
    files: BundleFiles, source: Source, samples: Sequence[Sample], variants: Sequence[Variant]
) -> Verification:
    program = variants[0].program
    given = [typed_feeds(program, s if isinstance(s, Mapping) else read_arrays(Path(s))) for s in samples]
    for feeds in given:
        if all(why_unfit(variant.program, feeds) for variant in variants):
            raise no_fit(variants, feeds)
    yardstick = Yardstick(source, [port.name for port in program.inputs if port.default is None])
    return Verification(
        variants=tuple(_verify_variant(files, variant, yardstick, given) for variant in variants)
    )


def _verify_variant(
    files: BundleFiles, variant: Variant, yardstick: Yardstick, given: Sequence[Feeds]
) -> VariantVerification:
    if obstacle := why_not_here(variant):
        return VariantVerification(variant=str(variant), skipped=obstacle)
    executor, largest, share = Executor(files, variant, seed=SEED), 0.0, 0.0
    found = cluster = None
    for feeds, expected in _cases(variant, yardstick, given):
        try:
            actual = executor.run(feeds)
        except FarmError as error:
            found = f"onnxruntime runs inputs that the bundle does not: {error}"
            break
        share = _fallback_share(executor, feeds)
        pairs = [(a, e) for a, e in zip(actual, expected, strict=False) if type(a) is type(e) is np.ndarray]
        largest = max([largest, *(largest_error(*pair) for pair in pairs)])
        optimised = cache(partial(_optimised, yardstick, feeds))
        if found := _first_difference(variant, actual, expected, optimised):
            cluster, place = _first_differing_cluster(executor, yardstick, feeds)
            found = f"{found}; {place}"
            break
    detail = found or f"the largest error is {largest:.2g}"
    if yardstick.is_random:
        detail += "; its random ops were given the same seed on both sides"
    return VariantVerification(
        variant=str(variant),
        agreement=Agreement(ok=not found, largest_error=largest, detail=detail),
        first_differing_cluster=cluster,
        fallback_share=share,
    )


def _optimised(yardstick: Yardstick, feeds: Feeds) -> list[list[Any]]:
    """How far this lies from the plain run shows how much the model amplifies rounding."""
    try:
        return [yardstick.run(feeds, optimise=True)]
    except OnnxRuntimeError:
        return []


def _cases(
    variant: Variant, yardstick: Yardstick, given: Sequence[Feeds]
) -> Iterator[tuple[Feeds, list[Any]]]:
    """The samples that fit the variant or, if none does, the first generated inputs that onnxruntime takes."""
    fitting = [feeds for feeds in given if why_unfit(variant.program, feeds) is None]
    try:
        yield from ((feeds, yardstick.run(feeds)) for feeds in fitting)
    except OnnxRuntimeError as error:
        raise FarmError(f"onnxruntime cannot run the source model on the sample inputs: {error}") from None
    refusal = None
    for size in () if fitting else DYNAMIC_SIZES:
        feeds = generated_feeds(variant.program, size)
        try:
            yield feeds, yardstick.run(feeds)
            return
        except OnnxRuntimeError as error:
            refusal = refusal or error
    if refusal:
        raise FarmError(f"onnxruntime takes none of the generated inputs; give sample inputs: {refusal}")


def _fallback_share(executor: Executor, feeds: Feeds) -> float:
    """Of a second run: the first also loaded the variant."""
    if not executor.fallback.seconds:
        return 0.0
    before, start = executor.fallback.seconds, time.perf_counter()
    executor.run(feeds)
    return (executor.fallback.seconds - before) / (time.perf_counter() - start)


def _first_difference(
    variant: Variant, actual: list[Any], expected: list[Any], otherwise: Callable[[], list[list[Any]]]
) -> str | None:
    if len(actual) != len(expected):
        return f"the bundle has {len(actual)} outputs, and the model {len(expected)}"
    for place, port in enumerate(variant.program.outputs):
        if found := _differs(actual[place], expected[place], lambda: [run[place] for run in otherwise()]):  # noqa: B023
            return f'output "{port.name}" has {found}'
    return None


def _differs(actual: Any, expected: Any, otherwise: Callable[[], list[Any]]) -> str | None:
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        return _differs(np.array([actual[key] for key in expected]), np.array(list(expected.values())), list)
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return next(filter(None, (_differs(a, e, list) for a, e in zip(actual, expected, strict=True))), None)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return None if actual is expected is None else "another structure than onnxruntime's"
    tolerance = TOLERANCES.get(expected.dtype.name)
    tolerance = tolerance and max(2 * tolerance, _LEAST_TOLERANCE)
    return difference(actual, expected, tolerance=tolerance, equally_right=otherwise)


def _first_differing_cluster(
    executor: Executor, yardstick: Yardstick, feeds: Feeds
) -> tuple[int | None, str]:
    program = executor.variant.program
    names = [program.values[value].name for step in program.steps for value in step.outputs]
    try:
        plain, optimised = (yardstick.inner(names, feeds, optimise=optimise) for optimise in (False, True))
    except OnnxRuntimeError as error:
        return None, f"onnxruntime cannot show the values between the clusters: {error}"
    for number, step, results in executor.trace(feeds):
        for value, actual in zip(step.outputs, results, strict=True):
            name = program.values[value].name
            if name in plain and _differs(actual, plain[name], lambda: [optimised[name]]):  # noqa: B023
                kind = f"shard {step.shard[:12]}" if step.piece else "on onnxruntime"
                return number, f'the first to differ is cluster {number} ({kind}), at "{name}"'
    return None, "no cluster differs when they are run one at a time"
