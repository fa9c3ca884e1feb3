"""What a build measures of a job's bundle, and what the figures mean for the job."""

from collections.abc import Iterator, Sequence

from farm.building.job.gates import fallback_gates, latency_gates, require_fit, require_gates
from farm.building.job.order import Made
from farm.manifest import Expect, Job
from farm.reporting.report import VariantReport
from farm.verifying.figures import Measurement, Wanted
from farm.verifying.judge import judge
from farm_runtime.errors import FarmError


def wanted_for(job: Job, *, verify: bool) -> Wanted | None:
    """None if nothing is to be measured. Gates against the source take the place of the usual rule."""
    expect = job.expect
    usual_rule = bool((verify or job.inputs) and (expect.reference or not expect.accuracy_gates))
    if usual_rule or expect.accuracy_gates or job.padding or job.options.precision != "exact":
        return Wanted(usual_rule=usual_rule)
    return None


def judged_variants(job: Job, made: Made) -> tuple[VariantReport, ...]:
    """With the gates that there are figures for."""
    variants, findings = [], made.findings
    for number, variant in enumerate(made.variants):
        variant = variant.model_copy(update={"gates": tuple(fallback_gates(variant, job.expect))})
        if number in findings.errors:
            variant = _judged(variant, findings.errors[number], job.expect)
        if number in findings.timings:
            latency, obstacle = findings.timings[number]
            gates = (*variant.gates, *latency_gates(latency, obstacle, job.expect))
            variant = variant.model_copy(update={"latency": latency, "gates": gates})
        variants.append(variant)
    return tuple(variants)


def timing_warnings(job: Job, made: Made) -> Iterator[str]:
    for number, (latency, obstacle) in made.findings.timings.items():
        if obstacle and not job.expect.latency_gates:
            what = "has no time of onnxruntime" if latency else "was not timed"
            yield f"{job.name}: variant {made.variants[number]} {what}, because {obstacle}"


def require_passing(job: Job, variants: Sequence[VariantReport]) -> None:
    require_fit(variants, job.options)
    require_agreement(variants)
    require_gates(variants)


def _judged(variant: VariantReport, measurement: Measurement, expect: Expect) -> VariantReport:
    found = judge(measurement, expect)
    verified = found.agreement if measurement.source else None
    noted = {"verified": verified, "accuracy": found.accuracy, "gates": variant.gates + found.gates}
    return variant.model_copy(update=noted)


def require_agreement(variants: Sequence[VariantReport]) -> None:
    for variant in variants:
        if (verified := variant.verified) and not (verified.ok or verified.by_gates):
            raise FarmError(f"variant {variant} differs from onnxruntime: {verified.detail}")
