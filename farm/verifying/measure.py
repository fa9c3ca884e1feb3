"""Runs a bundle's variants beside onnxruntime, and measures how far their results are from its."""

import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.model.source import Source
from farm.reporting.explain import read_cluster_maps
from farm.verifying.accuracy import output_errors
from farm.verifying.arrays import Sample, naming, read_samples
from farm.verifying.figures import Measurement, ModelErrors, OutputErrors, Ruling, Wanted
from farm.verifying.samples import candidate_feeds
from farm.verifying.usual_rule import Feeds, apply_usual_rule
from farm.verifying.yardstick import SEED, Answer, Results, Yardstick
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.program import Program
from farm_runtime.engines.reference import OnnxRuntimeError
from farm_runtime.errors import FarmError
from farm_runtime.serving.choice import no_fit, why_not_here
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.feeds import why_unfit
from farm_runtime.serving.resources import Resources


def measure_variants(
    bundle: Path,
    source: Source,
    reference: Source | None,
    samples: Sequence[Sample],
    wanted: Wanted,
    numbers: Sequence[int],
    threads: int | None = None,
) -> list[Measurement]:
    """One for each of `numbers`, which are places among the bundle's variants.

    Raises FarmError for a sample that fits no variant, and if the usual rule has no answer to go by.
    """
    files = BundleFiles(bundle)
    variants = files.index.variants
    given = _fitting_samples(variants, samples)
    obstacles = {number: why_not_here(variants[number]) for number in numbers}
    runnable = [number for number in numbers if not obstacles[number]]

    def against(model: Source, *, is_source: bool) -> dict[int, ModelErrors]:
        yardstick = _yardstick(model, variants[0].program, threads)
        is_ruled, found = is_source and wanted.usual_rule, {}
        precisions = {each.variant: each.precision for each in read_cluster_maps(bundle)} if is_ruled else {}
        for number in runnable:
            variant = variants[number]
            ruled_as = precisions.get(str(variant), "exact") if is_ruled else None
            try:
                executor = Executor(files, variant, resources=Resources(files, threads, SEED))
                found[number] = _measure(executor, yardstick, given, ruled_as, is_source=is_source)
            except FarmError as error:
                if is_ruled:
                    raise
                found[number] = ModelErrors(failure=str(error))
        return found

    from_source = against(source, is_source=True) if wanted.usual_rule or not reference else {}
    from_reference = against(reference, is_source=False) if reference else {}
    return [
        Measurement(
            variant=str(variants[number]),
            host=socket.gethostname(),
            obstacle=obstacles[number],
            source=from_source.get(number),
            reference=from_reference.get(number),
        )
        for number in numbers
    ]


def right_results(
    model: Source, program: Program, given: Sequence[Feeds], *, is_source: bool
) -> list[Results]:
    """What a variant with this program is held to, for each of the samples."""
    cases = _cases(program, _yardstick(model, program, None), given, is_source=is_source)
    return [answer.results for _, answer in cases]


def _yardstick(model: Source, program: Program, threads: int | None) -> Yardstick:
    names = [port.name for port in program.inputs if port.default is None]
    takes_seed = any(port.is_seed for port in program.inputs)
    return Yardstick(model, names, takes_seed=takes_seed, padding=program.padding, threads=threads)


def _fitting_samples(variants: Sequence[Variant], samples: Sequence[Sample]) -> Sequence[Feeds]:
    given = read_samples(variants[0].program, samples)
    for number, feeds in enumerate(given):
        if all(why_unfit(variant.program, feeds) for variant in variants):
            with naming(samples, number):
                raise no_fit(variants, feeds)
    return given


def _measure(
    executor: Executor,
    yardstick: Yardstick,
    given: Sequence[Feeds],
    ruled_as: Precision | None,
    *,
    is_source: bool,
) -> ModelErrors:
    """`ruled_as` is the variant's precision if the usual rule applies, whose first difference ends the pass."""
    program = executor.variant.program
    fitting = [feeds for feeds in given if why_unfit(program, feeds) is None]
    names = [port.name for port in program.outputs]
    outputs: dict[str, OutputErrors | None] = dict.fromkeys(names)
    branches: dict[str, bool] = {}
    allowances: set[str] = set()
    ruling, share = None, 0.0
    for feeds, answer in _cases(program, yardstick, fitting, is_source=is_source):
        theirs = answer.results
        branches = {name: now or branches.get(name, False) for name, now in answer.branches.items()}
        try:
            ours = dict(zip(names, executor.run(feeds), strict=True))
        except FarmError as error:
            if not ruled_as:
                raise
            ruling = Ruling(difference=f"onnxruntime runs inputs that the bundle does not: {error}")
            break
        share = _fallback_share(executor, feeds)
        for name in ours.keys() & theirs.keys():
            before, now = outputs[name], output_errors(ours[name], theirs[name])
            outputs[name] = before.worst_with(now) if before and now else before or now
        if ruled_as:
            ruling = apply_usual_rule(executor, yardstick, ruled_as, feeds, ours, theirs)
            if ruling.difference:
                break
            allowances.update(ruling.allowances)
            ruling = Ruling(allowances=tuple(sorted(allowances)))
    return ModelErrors(
        outputs=outputs,
        their_outputs=tuple(theirs),
        generated_inputs=not fitting,
        ruling=ruling,
        is_quantised=yardstick.is_quantised,
        is_random=yardstick.is_random,
        branches=branches,
        fallback_share=share,
    )


def _cases(
    program: Program, yardstick: Yardstick, fitting: Sequence[Feeds], *, is_source: bool
) -> Iterator[tuple[Feeds, Answer]]:
    """The samples that fit the variant or, if none does, the first generated inputs that onnxruntime takes."""
    run, role = (yardstick.run, "source") if is_source else (yardstick.run_converted, "reference")
    try:
        yield from ((feeds, run(feeds)) for feeds in fitting)
    except OnnxRuntimeError as error:
        raise FarmError(f"onnxruntime cannot run the {role} model on the sample inputs: {error}") from None
    refusal = None
    for feeds in () if fitting else candidate_feeds(program):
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
