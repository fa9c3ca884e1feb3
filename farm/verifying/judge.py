"""Turns a variant's figures into verdicts and sentences. It needs neither numpy nor onnxruntime."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath

from farm.manifest import Expect
from farm.reporting.report import Accuracy, Agreement, Gate, unmeasured
from farm.reporting.text import beside, share
from farm.verifying.figures import Measurement, ModelErrors, OutputErrors
from farm_runtime.errors import FarmError, did_you_mean
from farm_runtime.records import Record

_SOURCE = "the source model"
_QUANTISED = (
    "; the source model is itself quantised, and what that cost shows only with its original as the reference"
)
_GATES = {
    "tolerance": ("tolerance", max, "needs a tolerance of"),
    "max_relative_error": ("relative_error", max, "has a relative error of"),
    "min_cosine": ("cosine", min, "has a cosine similarity of"),
    "min_row_cosine": ("row_cosine", min, "has a row with a cosine similarity of"),
}
"""Each gate's figure, what picks the worst of several, and how it is told."""

_Outputs = Mapping[str, OutputErrors]


class VariantVerification(Record):
    variant: str
    skipped: str | None = None
    """Why it was not run."""
    agreement: Agreement | None = None
    """By the usual rule if that was applied, and else by the gates."""
    accuracy: Accuracy
    first_differing_cluster: int | None = None
    fallback_share: float = 0.0
    """Of the time of a run, the part spent on onnxruntime."""
    untaken_branches: tuple[str, ...] = ()
    """The source model's If branches, and Loop and Scan bodies, that none of the inputs took."""
    gates: tuple[Gate, ...] = ()
    """One for each accuracy that was asked for."""


def judge(measurement: Measurement, expect: Expect) -> VariantVerification:
    """Gates make no allowance for a model that amplifies rounding."""
    peer = _peer(expect)
    errors = measurement.reference if expect.reference else measurement.source
    accuracy = partial(Accuracy, reference=expect.reference, host=measurement.host)
    ruled = _by_usual_rule(measurement.source, has_reference=bool(expect.reference))
    try:
        if errors is None:
            raise FarmError(f"this machine cannot run the variant: {measurement.obstacle}")
        outputs = _chosen(errors, expect)
    except FarmError as why:
        return VariantVerification(
            variant=measurement.variant,
            skipped=str(why) if expect.accuracy_gates else measurement.obstacle,
            agreement=ruled,
            accuracy=accuracy(detail=f"the error was not measured, because {why}"),
            gates=unmeasured(expect.accuracy_gates, str(why)),
        )
    gates = tuple(_gate(gate, getattr(expect, gate), outputs, peer) for gate in expect.accuracy_gates)
    detail = _told(errors, outputs, peer, has_reference=bool(expect.reference))
    by_gates = _agreement(outputs, detail, ok=all(gate.passed for gate in gates), by_gates=True)
    differs, has_size = errors.ruling and errors.ruling.difference, not any(_mismatches(outputs, peer))
    return VariantVerification(
        variant=measurement.variant,
        agreement=ruled or (by_gates if gates else None),
        accuracy=accuracy(
            relative_error=_worst(outputs, "relative_error") if has_size else None,
            row_cosine=min(each.row_cosine for each in outputs.values()) if has_size else None,
            generated_inputs=errors.generated_inputs,
            detail=detail,
        ),
        first_differing_cluster=errors.ruling.first_differing_cluster if errors.ruling else None,
        fallback_share=errors.fallback_share,
        untaken_branches=() if differs else _untaken(errors),
        gates=gates,
    )


def judged_outputs(ours: Collection[str], theirs: Collection[str], expect: Expect) -> list[str]:
    """Raises FarmError for one that either side lacks."""
    chosen = []
    for pattern in expect.outputs or ["*"]:
        if not (names := [pattern] if pattern in ours else fnmatch.filter(ours, pattern)):
            raise FarmError(f'the bundle has no output "{pattern}"{did_you_mean(pattern, ours)}')
        chosen += names
    for name in chosen:
        if name not in theirs:
            raise FarmError(f'{_peer(expect)} has no output "{name}"{did_you_mean(name, theirs)}')
    return chosen


def _peer(expect: Expect) -> str:
    return PurePosixPath(expect.reference).name if expect.reference else _SOURCE


def _chosen(errors: ModelErrors, expect: Expect) -> _Outputs:
    if errors.failure:
        raise FarmError(errors.failure)
    names = judged_outputs(errors.outputs, errors.their_outputs, expect)
    return {name: each for name in names if (each := errors.outputs[name])}


def _gate(gate: str, limit: float, outputs: _Outputs, peer: str) -> Gate:
    """A difference that has no size misses every gate."""
    field, worst, verb = _GATES[gate]
    passed, found = False, next(_mismatches(outputs, peer), None)
    if not found:
        figure, name = worst((getattr(each, field), name) for name, each in outputs.items())
        passed = worst(figure, limit) == limit
        found = f'output "{name}" {verb} {beside(figure, limit, 6 if worst is min else 3)} against {peer}'
    return Gate(gate=gate, passed=passed, detail=f"{found}, and the limit is {limit:.15g}")


def _by_usual_rule(errors: ModelErrors | None, *, has_reference: bool) -> Agreement | None:
    if not (errors and errors.ruling):
        return None
    outputs = {name: each for name, each in errors.outputs.items() if each}
    detail = errors.ruling.difference or _told(errors, outputs, _SOURCE, has_reference=has_reference)
    return _agreement(outputs, detail, ok=not errors.ruling.difference, by_gates=False)


def _agreement(outputs: _Outputs, detail: str, *, ok: bool, by_gates: bool) -> Agreement:
    largest, relative = _worst(outputs, "largest_error"), _worst(outputs, "relative_error")
    return Agreement(ok=ok, by_gates=by_gates, largest_error=largest, relative_error=relative, detail=detail)


def _told(errors: ModelErrors, outputs: _Outputs, peer: str, *, has_reference: bool) -> str:
    """What was compared with what, on which inputs, and how far apart they are."""
    relative, name = max(((each.relative_error, name) for name, each in outputs.items()), default=(0.0, ""))
    parts = [
        f"against {peer}, on {'generated inputs' if errors.generated_inputs else 'the samples'},",
        f" the relative error is {share(relative)}",
        f' in output "{name}"' * (len(errors.outputs) > 1 and relative > 0),
        f" and the largest error is {_worst(outputs, 'largest_error'):.2g}",
        *(errors.ruling.allowances if errors.ruling else ()),
        *(f"; but {how}" for how in list(_mismatches(outputs, peer))[:1]),
        "; its random ops were given the same noise on both sides" * errors.is_random,
        _QUANTISED * (errors.is_quantised and not has_reference),
    ]
    if untaken := len(_untaken(errors)):
        parts.append(
            f"; the inputs did not take {untaken:,} of the model's {len(errors.branches):,} branches"
        )
    return "".join(parts)


def _mismatches(outputs: _Outputs, peer: str) -> Iterator[str]:
    if not outputs:
        yield "no output holds a tensor to compare"
    yield from (
        f'output "{name}" has {each.mismatch} {peer}' for name, each in outputs.items() if each.mismatch
    )


def _worst(outputs: _Outputs, field: str) -> float:
    return max((getattr(each, field) for each in outputs.values()), default=0.0)


def _untaken(errors: ModelErrors) -> tuple[str, ...]:
    return tuple(name for name, is_taken in errors.branches.items() if not is_taken)
