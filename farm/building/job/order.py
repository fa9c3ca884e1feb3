"""What the driver asks of whoever makes a job's bundle, and what it gets back."""

from dataclasses import dataclass, field

from farm.manifest import Job
from farm.model.provenance import Provenance
from farm.output.folder import Receipt
from farm.reporting.report import ClusterMap, DriverTask, ExportReport, Latency, MixSearch, VariantReport
from farm.verifying.figures import Measurement, Wanted
from farm_runtime.records import Record


class Findings(Record):
    """What has been measured of one bundle, by the places of its variants."""

    bundle: str = ""
    """A digest of its code, its weights and its source's graph. With `precision=auto`, of the code of every mix."""
    mixes: dict[int, MixSearch] = {}
    reference: Provenance | None = None
    errors: dict[int, Measurement] = {}
    timings: dict[int, tuple[Latency | None, str]] = {}
    """The text says why the variant, or else onnxruntime, was not timed."""

    def lacks_mix(self, number: int) -> bool:
        return number not in self.mixes or not self.mixes[number].is_final

    def lacks_errors(self, number: int) -> bool:
        return number not in self.errors or bool(self.errors[number].obstacle)

    def lacks_timing(self, number: int) -> bool:
        return number not in self.timings or not self.timings[number][0]


@dataclass(frozen=True)
class JobOrder:
    job: Job
    wanted: Wanted | None = None
    is_timed: bool = False
    has_earlier: bool = False
    """Something lies in the bundle's place."""
    receipt: Receipt | None = None
    """Of that bundle, if it is as a build left it."""
    findings: Findings = field(default_factory=Findings)
    """Need not be measured again, if the bundle proves to be the same."""
    is_last: bool = True
    """If not, the bundle is made here only for what this machine can measure, and again elsewhere."""


@dataclass
class Made:
    """It fills step by step, so that a failed job still reports what it can."""

    variants: tuple[VariantReport, ...] = ()
    """As any build would give them."""
    clusters: tuple[ClusterMap, ...] = ()
    """One for each, if there is an earlier bundle to compare with."""
    warnings: tuple[str, ...] = ()
    reproducers: dict[str, bytes] = field(default_factory=dict)
    dumps: dict[str, bytes] = field(default_factory=dict)
    model: Provenance | None = None
    export: ExportReport | None = None
    contents: str = ""
    """A digest of all that the bundle was made from, weights aside."""
    is_unchanged: bool = False
    findings: Findings = field(default_factory=Findings)
    entries: list[str] = field(default_factory=list)
    """The digests of the cache's keys that it rests on."""
    driver_tasks: tuple[DriverTask, ...] = ()
