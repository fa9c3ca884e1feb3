"""Compares a whole bundle with onnxruntime on its source model, and finds the first cluster that differs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from farm.manifest import Expect
from farm.model.source import Source
from farm.reporting.explain import read_cluster_maps
from farm.reporting.report import Agreement, Gate, unmeasured
from farm.verifying.accuracy import Accuracy
from farm.verifying.arrays import Sample, naming, read_samples
from farm.verifying.comparison import Comparison
from farm.verifying.samples import candidate_feeds
from farm.verifying.source_model import find_source
from farm.verifying.yardstick import SEED, Answer, Results, Yardstick
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.engines.reference import OnnxRuntimeError
from farm_runtime.errors import FarmError
from farm_runtime.records import Record
from farm_runtime.serving.choice import for_target, no_fit, why_not_here
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.feeds import why_unfit

Feeds = Mapping[str, Any]

_AMPLIFIED = ", which is within how far onnxruntime differs from itself on this model"
_SATURATED = "; its int8 products fall back to onnxruntime, whose sums saturate on this CPU"


class VariantVerification(Record):
    variant: str
    skipped: str | None = None
    """Why it was not run."""
    agreement: Agreement | None = None
    first_differing_cluster: int | None = None
    fallback_share: float = 0.0
    """Of the time of a run, the part spent on onnxruntime."""
    untaken_branches: tuple[str, ...] = ()
    """The source model's If branches, and Loop and Scan bodies, that none of the inputs took."""
    gates: tuple[Gate, ...] = ()
    """One for each accuracy that was asked for."""


class Verification(Record):
    variants: tuple[VariantVerification, ...]

    @property
    def ok(self) -> bool:
        """Something was compared, all of it agreed, and no gate was missed or left unmeasured."""
        compared = [each.agreement for each in self.variants if each.agreement]
        gates = [gate for each in self.variants for gate in each.gates]
        return bool(compared) and all(each.ok for each in compared) and all(gate.passed for gate in gates)


def verify_bundle(
    bundle: Path, samples: Sequence[Sample], model: str | None, target: str | None, expect: Expect
) -> Verification:
    files = BundleFiles(bundle)
    source = Source.find(expect.reference) if expect.reference else find_source(files, model)
    return _verify(files, source, samples, for_target(files.index.variants, target), expect)


def verify_for_build(
    bundle: Path, source: Source, samples: Sequence[Sample], expect: Expect
) -> Sequence[VariantVerification]:
    files = BundleFiles(bundle)
    return _verify(files, source, samples, files.index.variants, expect).variants


def _verify(
    files: BundleFiles, source: Source, samples: Sequence[Sample], variants: Sequence[Variant], expect: Expect
) -> Verification:
    program = variants[0].program
    given = read_samples(program, samples)
    for number, feeds in enumerate(given):
        if all(why_unfit(variant.program, feeds) for variant in variants):
            with naming(samples, number):
                raise no_fit(variants, feeds)
    yardstick = Yardstick(
        source,
        [port.name for port in program.inputs if port.default is None],
        takes_seed=any(port.is_seed for port in program.inputs),
    )
    if expect.accuracy_gates:
        judged = (_judge_variant(files, variant, yardstick, given, expect) for variant in variants)
        return Verification(variants=tuple(judged))
    narrowed = {each.variant for each in read_cluster_maps(files.path) if each.precision == "bf16"}
    return Verification(
        variants=tuple(
            _verify_variant(files, variant, yardstick, given, narrows=str(variant) in narrowed)
            for variant in variants
        )
    )


def _judge_variant(
    files: BundleFiles, variant: Variant, yardstick: Yardstick, given: Sequence[Feeds], expect: Expect
) -> VariantVerification:
    """By the user's own figures, with no allowance for a model that amplifies rounding."""
    accuracy, branches, share = Accuracy(expect), _Branches(), 0.0
    if obstacle := why_not_here(variant):
        return _unjudged(variant, expect, f"this machine cannot run the variant: {obstacle}")
    executor = Executor(files, variant, seed=SEED)
    try:
        for feeds, answer in _cases(variant, yardstick, given, is_source=not expect.reference):
            branches.note(answer)
            accuracy.add(_results(executor, feeds), answer.results)
            share = _fallback_share(executor, feeds)
    except FarmError as error:
        return _unjudged(variant, expect, str(error))
    gates = accuracy.gates()
    return VariantVerification(
        variant=str(variant),
        agreement=Agreement(
            ok=all(gate.passed for gate in gates),
            largest_error=accuracy.largest_error,
            relative_error=accuracy.relative_error,
            detail=f"the largest error is {accuracy.largest_error:.2g}{branches.remark()}",
        ),
        fallback_share=share,
        untaken_branches=branches.untaken(),
        gates=gates,
    )


def _unjudged(variant: Variant, expect: Expect, why: str) -> VariantVerification:
    return VariantVerification(
        variant=str(variant), skipped=why, gates=unmeasured(expect.accuracy_gates, why)
    )


class _Branches:
    """Which of the model's branches any run has taken."""

    def __init__(self) -> None:
        self._taken: dict[str, bool] = {}

    def note(self, answer: Answer) -> None:
        self._taken = {name: now or self._taken.get(name, False) for name, now in answer.branches.items()}

    def untaken(self) -> tuple[str, ...]:
        return tuple(name for name, is_taken in self._taken.items() if not is_taken)

    def remark(self) -> str:
        count = len(self.untaken())
        return f"; the inputs did not take {count:,} of the model's {len(self._taken):,} branches" * (
            count > 0
        )


def _results(executor: Executor, feeds: Feeds) -> Results:
    return dict(
        zip((port.name for port in executor.variant.program.outputs), executor.run(feeds), strict=True)
    )


def _verify_variant(
    files: BundleFiles, variant: Variant, yardstick: Yardstick, given: Sequence[Feeds], *, narrows: bool
) -> VariantVerification:
    if obstacle := why_not_here(variant):
        return VariantVerification(variant=str(variant), skipped=obstacle)
    executor, largest, share = Executor(files, variant, seed=SEED), 0.0, 0.0
    found, cluster, relative = None, None, 0.0
    equally_right = partial(yardstick.rounded_otherwise, narrows=narrows)
    remarks: dict[str, None] = {}
    branches = _Branches()
    for feeds, answer in _cases(variant, yardstick, given):
        branches.note(answer)
        try:
            actual = _results(executor, feeds)
        except FarmError as error:
            found = f"onnxruntime runs inputs that the bundle does not: {error}"
            break
        share = _fallback_share(executor, feeds)
        if actual.keys() != answer.results.keys():
            found = f"its outputs are {', '.join(actual)}, and the model's {', '.join(answer.results)}"
            break
        comparison = Comparison(answer.results, equally_right(feeds))
        found = _difference(comparison, actual)
        if found and share and (saturated := _as_saturated(yardstick, feeds, actual)):
            comparison, found = saturated, None
            remarks[_SATURATED] = None
        largest, relative = max(largest, comparison.largest_error), max(relative, comparison.relative_error)
        if found:
            cluster, place = _first_differing_cluster(executor, yardstick, feeds, equally_right)
            found = f"{found}; {place}"
            break
        if comparison.is_amplified and not narrows:
            remarks = {_AMPLIFIED: None, **remarks}
    detail = found or f"the largest error is {largest:.2g}{''.join(remarks)}"
    if narrows and not found:
        detail += f"; with bfloat16 products the results are off by {relative:.2%}, as that rounding explains"
    if yardstick.is_random:
        detail += "; its random ops were given the same noise on both sides"
    if not found:
        detail += branches.remark()
    return VariantVerification(
        variant=str(variant),
        agreement=Agreement(ok=not found, largest_error=largest, relative_error=relative, detail=detail),
        first_differing_cluster=cluster,
        fallback_share=share,
        untaken_branches=() if found else branches.untaken(),
    )


def _difference(comparison: Comparison, actual: Results) -> str | None:
    differences = [(name, comparison.difference(name, result)) for name, result in actual.items()]
    return next((f'output "{name}" has {how}' for name, how in differences if how), None)


def _as_saturated(yardstick: Yardstick, feeds: Feeds, actual: Results) -> Comparison | None:
    """Int8 products that fall back are onnxruntime's own, so they give what it gives, saturated or not."""
    if (expected := yardstick.saturating(feeds)) is None:
        return None
    comparison = Comparison(expected, ())
    return None if _difference(comparison, actual) else comparison


def _cases(
    variant: Variant, yardstick: Yardstick, given: Sequence[Feeds], *, is_source: bool = True
) -> Iterator[tuple[Feeds, Answer]]:
    """The samples that fit the variant or, if none does, the first generated inputs that onnxruntime takes."""
    run, role = (yardstick.run, "source") if is_source else (yardstick.run_converted, "reference")
    fitting = [feeds for feeds in given if why_unfit(variant.program, feeds) is None]
    try:
        yield from ((feeds, run(feeds)) for feeds in fitting)
    except OnnxRuntimeError as error:
        raise FarmError(f"onnxruntime cannot run the {role} model on the sample inputs: {error}") from None
    refusal = None
    for feeds in () if fitting else candidate_feeds(variant.program):
        try:
            yield feeds, run(feeds)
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


def _first_differing_cluster(
    executor: Executor,
    yardstick: Yardstick,
    feeds: Feeds,
    equally_right: Callable[[Feeds, Sequence[str]], Iterator[Results]],
) -> tuple[int | None, str]:
    program = executor.variant.program
    names = [program.values[value].name for step in program.steps for value in step.outputs]
    try:
        expected = yardstick.run(feeds, names).results
    except OnnxRuntimeError as error:
        return None, f"onnxruntime cannot show the values between the clusters: {error}"
    comparison = Comparison(expected, equally_right(feeds, names))
    outermost = set(program.in_order())
    for number, step, inputs, results in executor.trace(feeds):
        made = [program.values[value].name for value in step.outputs]
        judge, known = comparison, expected
        if number not in outermost and step.piece:
            # onnxruntime shows no value inside a body, so it is given the cluster alone.
            known = dict(zip(made, executor.fallback.run(step, inputs), strict=True))
            judge = Comparison(known, ())
        for name, actual in zip(made, results, strict=True):
            if name in known and judge.difference(name, actual):
                kind = f"shard {step.shard[:12]}" if step.piece else "on onnxruntime"
                return number, f'the first to differ is cluster {number} ({kind}), at "{name}"'
    return None, "no cluster differs when they are run one at a time"
