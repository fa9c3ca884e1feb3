"""What a build measures of a job's bundle, and what the figures mean for the job."""

from collections.abc import Sequence
from pathlib import Path

from farm.manifest import Expect, Job
from farm.model.source import Source
from farm.reporting.report import VariantReport
from farm.verifying.figures import Measurement, Wanted
from farm.verifying.judge import judge
from farm_runtime.errors import FarmError


def wanted_for(job: Job, *, verify: bool) -> Wanted | None:
    """None if nothing is to be measured. Gates against the source take the place of the usual rule."""
    expect = job.expect
    usual_rule = bool((verify or job.inputs) and (expect.reference or not expect.accuracy_gates))
    if usual_rule or expect.accuracy_gates or job.options.precision != "exact":
        return Wanted(usual_rule=usual_rule)
    return None


def measure_job(
    job: Job, bundle: Path, source: Source, wanted: Wanted, numbers: Sequence[int]
) -> list[Measurement]:
    from farm.verifying.measure import measure_variants

    name = job.expect.reference
    reference = Source.find(name, trust_code=job.options.trust_code) if name else None
    return measure_variants(bundle, source, reference, job.inputs, wanted, numbers)


def judged(variant: VariantReport, measurement: Measurement, expect: Expect) -> VariantReport:
    found = judge(measurement, expect)
    verified = found.agreement if measurement.source else None
    noted = {"verified": verified, "accuracy": found.accuracy, "gates": variant.gates + found.gates}
    return variant.model_copy(update=noted)


def require_agreement(variants: Sequence[VariantReport]) -> None:
    for variant in variants:
        if (verified := variant.verified) and not (verified.ok or verified.by_gates):
            raise FarmError(f"variant {variant} differs from onnxruntime: {verified.detail}")
