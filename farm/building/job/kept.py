"""What a build notes beside a bundle, so that the next need neither read the model nor run the bundle."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from farm.building.job.order import Findings
from farm.compiling import keys
from farm.manifest import Job
from farm.model.provenance import Provenance
from farm.output.folder import FINDINGS
from farm.output.store import Output
from farm.reporting.report import VariantReport
from farm.stores.address import Address, StoreError
from farm.verifying.figures import Wanted
from farm_runtime.records import Record
from workers.host.file_digest import file_digest


class Kept(Record):
    format: int = 1
    receipt: str
    """A digest of the receipt of the bundle that this tells of."""
    settings: str
    """A digest of the job, less its samples and gates, and of all the code that builds it."""
    model: Provenance
    entries: tuple[str, ...]
    variants: tuple[VariantReport, ...]
    warnings: tuple[str, ...]
    basis: str | None
    """A digest of all that the findings depend on, besides the bundle and the reference."""
    findings: Findings

    @classmethod
    def beside(cls, output: Output, job: str) -> "Kept | None":
        with contextlib.suppress(ValueError, TypeError):
            return cls.unpack(output.read_note(job, FINDINGS))
        return None


def basis_of(job: Job, wanted: Wanted) -> str | None:
    """None if a sample has no digest. Its findings are then not kept."""
    try:
        samples = [_digest_of(sample) for sample in job.inputs]
    except (OSError, TypeError, StoreError):
        return None
    expect = job.expect
    # Measured errors depend on no gate, but a mix does.
    gates = (
        expect.model_dump(include={*expect.accuracy_gates, "outputs"})
        if job.options.precision == "auto"
        else {}
    )
    return keys.digest(repr([samples, wanted, expect.reference, gates, keys.measurer()]))


def _digest_of(sample: Path | str | Mapping[str, object]) -> str:
    if isinstance(sample, Path):
        return file_digest(sample)
    if isinstance(sample, str):
        if not ((found := Address(sample).metadata()) and found.tag):
            raise FileNotFoundError(sample)
        return f"{sample} {found.size} {found.tag}"
    from farm.verifying.arrays import packed_arrays

    return hashlib.sha256(packed_arrays(sample)).hexdigest()
