"""`farm verify`: measures a stored bundle, and judges it."""

from collections.abc import Sequence
from pathlib import Path

from farm.checkpoints.finding import find_onnx
from farm.manifest import Expect
from farm.verifying.arrays import Sample
from farm.verifying.figures import Wanted
from farm.verifying.judge import VariantVerification, judge
from farm.verifying.measure import measure_variants
from farm.verifying.source_model import find_source
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.records import Record
from farm_runtime.serving.choice import for_target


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
    reference = find_onnx(expect.reference) if expect.reference else None
    source = reference or find_source(files, model)  # With a reference, the source is not read.
    numbers = list(map(files.index.variants.index, for_target(files.index.variants, target)))
    wanted = Wanted(usual_rule=not expect.accuracy_gates)
    measurements = measure_variants(bundle, source, reference, samples, wanted, numbers)
    return Verification(variants=tuple(judge(each, expect) for each in measurements))
