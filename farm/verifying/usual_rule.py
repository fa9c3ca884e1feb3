"""Holds a variant to its source model when no gate says how, and finds the first cluster that differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from farm.verifying.comparison import Comparison
from farm.verifying.figures import Ruling
from farm.verifying.yardstick import Results, Yardstick
from farm_runtime.bundle.precision import Precision
from farm_runtime.engines.reference import OnnxRuntimeError
from farm_runtime.serving.executor import Executor

Feeds = Mapping[str, Any]

_AMPLIFIED = ", which is within how far onnxruntime differs from itself on this model"
_NARROWED = ", as the rounding of its {} products explains"
_SATURATED = "; its int8 products fall back to onnxruntime, whose sums saturate on this CPU"


def apply_usual_rule(
    executor: Executor,
    yardstick: Yardstick,
    precision: Precision,
    feeds: Feeds,
    actual: Results,
    expected: Results,
) -> Ruling:
    if actual.keys() != expected.keys():
        return Ruling(
            difference=f"its outputs are {', '.join(actual)}, and the model's {', '.join(expected)}"
        )
    equally_right = partial(yardstick.rounded_otherwise, precision=precision)
    comparison = Comparison(expected, equally_right(feeds))
    if not (found := _difference(comparison, actual)):
        allowance = _AMPLIFIED if precision == "exact" else _NARROWED.format(precision)
        return Ruling(allowances=(allowance,) * comparison.is_amplified)
    # Int8 products that fall back are onnxruntime's own, so they give what it gives, saturated or not.
    saturated = yardstick.saturating(feeds) if executor.fallback.seconds else None
    if saturated and not _difference(Comparison(saturated, ()), actual):
        return Ruling(allowances=(_SATURATED,))
    cluster, place = _first_differing_cluster(executor, yardstick, feeds, equally_right)
    return Ruling(difference=f"{found}; {place}", first_differing_cluster=cluster)


def _difference(comparison: Comparison, actual: Results) -> str | None:
    differences = [(name, comparison.difference(name, result)) for name, result in actual.items()]
    return next((f'output "{name}" has {how}' for name, how in differences if how), None)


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
