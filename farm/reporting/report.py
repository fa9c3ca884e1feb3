"""The fields of `report.json`, and of a bundle's `clusters.json`. docs/reference/report.md describes them."""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal

from farm_runtime.bundle.format import describe_variant
from farm_runtime.bundle.precision import Precision
from farm_runtime.records import Record
from workers.messages.results import Attempt, Candidate, Kernel, Spent

FORMAT = 1

Step = Literal["read", "export", "plan", "link", "search", "copy", "write", "verify", "bench"]
"""Of a job. Each runs on the driver or on a worker."""


class ShardReport(Record):
    digest: str
    nodes: int
    uses: int
    ops: dict[str, int]
    origin: Literal["compiled", "cached", "pending"]
    """`pending` is for `farm plan`: a build would compile it."""
    recompiled_because: str | None = None
    recipe: str
    flags: tuple[str, ...]
    key: dict[str, str]
    attempts: tuple[Attempt, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    check: Literal["passed", "passed_on_host", "unchecked", "partly_checked"]
    """`passed_on_host`: the same MLIR was right when built for a CPU; the target's own code has not run.
    `partly_checked` is only in reports of earlier releases: some path never reached a compared result."""
    checked_on: str | None = None
    """The host that ran the check, in this build or an earlier one."""
    unchecked_reason: str | None = None
    unseen_paths: tuple[str, ...] = ()
    precision: Precision = "exact"
    """What some of its products round their operands to."""
    relative_error: float | None = None
    """Unless it is exact: how far its results were from onnxruntime's in the check, in root mean square."""
    compile_seconds: float
    """Measured when it was compiled, in this build or an earlier one. For a pending shard, an estimate."""
    peak_bytes: int | None = None
    arena_bytes: int | None = None
    """What its tensors would need if they were laid out in one buffer. At least the peak."""
    allocated_bytes: int | None = None
    analyses: tuple[Spent, ...] = ()
    kernels: tuple[Kernel, ...] = ()


class Fallback(Record):
    node: str
    op: str
    reason: str
    reproducer: str | None = None
    """A folder under the job's folder of reproducers."""
    is_cause: bool = True
    """False for a node that falls back only because of its neighbours."""


class LiveTensor(Record):
    name: str
    bytes: int


class Memory(Record):
    """Of activations. Each size is None where it depends on the inputs."""

    estimated_peak_bytes: int | None
    allocated_bytes: int | None
    """The peak by the sizes of IREE's own allocations."""
    live_at_peak: tuple[LiveTensor, ...]
    analyses: tuple[Spent, ...]
    """Spent on ordering the clusters."""


class ClusterReport(Record):
    shard: str | None
    """None for a run of fallback nodes."""
    nodes: int
    after: tuple[int, ...]
    """The clusters whose results it reads."""
    directly_after: tuple[int, ...] | None = None
    """`after`, less the clusters that it already follows by way of another: the edges worth drawing."""


class Agreement(Record):
    """The linked variant against onnxruntime on the source model."""

    ok: bool
    largest_error: float
    detail: str
    relative_error: float | None = None
    """In root mean square, of the float output that is furthest off."""
    by_gates: bool = False
    """`ok` says only that the accuracy gates passed, which took the place of the usual rule."""


class Accuracy(Record):
    """How far the whole variant is from onnxruntime, in the worst of the job's `outputs` and samples."""

    reference: str | None
    """The model that gave the right answers, if not the source."""
    relative_error: float | None = None
    """None if it could not be measured, or if some difference has no size, as a NaN has none."""
    row_cosine: float | None = None
    generated_inputs: bool = False
    host: str
    detail: str


class MixTrial(Record):
    """One mix that was run. Its errors are None if some difference had no size."""

    precisions: tuple[Precision, ...]
    seconds: float
    """Of a call on one core, added up from the times of its clusters."""
    samples: int
    relative_error: float | None
    share: float | None
    """Of what the tightest gate allows, the part that the worst sample took."""
    share_with_margin: float | None


class MixSearch(Record):
    """What `precision=auto` tried, and chose."""

    clusters: tuple[int, ...] = ()
    """Those that have a choice. Each mix has a precision for each."""
    chosen: tuple[Precision, ...] = ()
    trials: tuple[MixTrial, ...] = ()
    samples: int = 0
    seconds: float = 0.0
    host: str = ""
    skipped: str | None = None
    """Why there was no search. The variant is then exact."""
    is_final: bool = True
    """If not, a machine that can run the variant would search."""


class Latency(Record):
    """Of one call. Each time is a median, and each spread its interquartile range."""

    seconds: float
    spread_seconds: float
    onnxruntime_seconds: float | None = None
    onnxruntime_spread_seconds: float | None = None
    threads: int
    cpu: str
    host: str = ""
    input_shapes: dict[str, tuple[int, ...]]
    cluster_seconds: tuple[float, ...] = ()
    """In the order of the variant's `graph`."""


class Gate(Record):
    """One key of a job's `expect`, as judged for one variant."""

    gate: str
    passed: bool
    """False also if it could not be measured."""
    detail: str
    """The figure that was found and the limit, or why there is no figure."""

    def __str__(self) -> str:
        return f"{'passes' if self.passed else 'misses'} {self.gate}: {self.detail}"


def unmeasured(gates: Iterable[str], why: str) -> tuple[Gate, ...]:
    return tuple(
        Gate(gate=gate, passed=False, detail=f"it cannot be measured, because {why}") for gate in gates
    )


class VariantReport(Record):
    target: str
    cpu: str = ""
    dims: dict[str, int]
    pins: dict[str, bool | int | float] = {}
    shared_dims: tuple[str, ...] = ()
    """Those of `dims` for whose other sizes the same code serves."""
    static_because: str | None = None
    """Why it has code of its own, although the job gives one of its dims several sizes."""
    nodes: int
    fallback_nodes: int
    clusters: int
    distinct_clusters: int
    shards: tuple[ShardReport, ...]
    fallbacks: tuple[Fallback, ...]
    graph: tuple[ClusterReport, ...]
    memory: Memory
    verified: Agreement | None = None
    accuracy: Accuracy | None = None
    mix: MixSearch | None = None
    latency: Latency | None = None
    gates: tuple[Gate, ...] = ()
    members: str = ""
    """The name and op of each cluster's nodes, as `pack_members` writes them."""

    def __str__(self) -> str:
        return describe_variant(self.target, self.dims, self.pins)


def pack_members(clusters: Sequence[Sequence[tuple[str, str]]]) -> str:
    """Compressed, because a batch's report would otherwise be mostly the names of nodes."""
    return base64.b64encode(zlib.compress(json.dumps(clusters).encode(), 1)).decode()


def unpack_members(members: str) -> list[tuple[tuple[str, str], ...]]:
    """Empty for a report that has none."""
    try:
        clusters = json.loads(zlib.decompress(base64.b64decode(members)))
        return [tuple((str(name), str(op)) for name, op in nodes) for nodes in clusters]
    except (ValueError, TypeError, zlib.error):
        return []


class DriverTask(Record):
    """A time during which the driver ran a job's bundle."""

    task: Literal["search", "verify", "bench"]
    start: float
    end: float


class ExportReport(Record):
    """How a checkpoint became an ONNX model."""

    exporter: str
    is_traced: bool
    """Its graph is cached without its weights, so a fine-tune needs no export."""
    relative_error: float | None = None
    """Against PyTorch, in the worst output. None if the graph came from the cache."""


class JobReport(Record):
    name: str
    status: Literal["ok", "failed"]
    model: str
    error: str | None = None
    bundle: str | None = None
    unchanged: bool = False
    """The bundle was up to date, and was left alone."""
    narrowed_mode: str | None = None
    """The mode of the bundle's files, such as "600", if the model's own made it narrower than the umask does."""
    start: float
    end: float
    variants: tuple[VariantReport, ...] = ()
    driver_tasks: tuple[DriverTask, ...] = ()
    export: ExportReport | None = None


def why_failed(job: JobReport) -> str:
    """In one line."""
    missed = dict.fromkeys(gate.gate for variant in job.variants for gate in variant.gates if not gate.passed)
    return f"it misses {', '.join(missed)}" if missed else (job.error or "").partition("\n")[0]


class CoreRecord(Record):
    """One task on a worker. Times are seconds since the epoch, by the worker's clock."""

    job: str
    shard: str
    target: str
    recipe: str
    task: Literal["compile", "check", "measure", Step]
    host: str
    slot: str
    threads: int
    start: float
    end: float
    cpu_seconds: float
    peak_memory_bytes: int
    least_workgroups: int | None = None
    most_workgroups: int | None = None
    """How many cores the generated code's narrowest and widest kernels can use."""
    pass_times: dict[str, float]


class HostUsage(Record):
    host: str
    slots: int
    tasks: int
    busy_seconds: float
    cpu_seconds: float
    utilisation: float
    """CPU seconds over slots times the span from the farm's first task to its last."""


class CoreUsage(Record):
    slots: int
    cpu_seconds: float
    utilisation: float
    hosts: tuple[HostUsage, ...]
    records: tuple[CoreRecord, ...]


class DriverUsage(Record):
    cpu_seconds: float = 0
    private_jobs: int = 0
    """Those that it made itself, because they lack `share_weights`."""
    relayed_bytes: int = 0
    """Of the models, samples and bundles that workers could reach only through it."""
    was_limit: bool = False
    """It had more to do than each slot of the Ray cluster, so more machines would not have helped."""


class Report(Record):
    format: int = FORMAT
    version: str
    start: float
    end: float
    compiles: int
    cache_hits: int
    links: int
    pass_times: dict[str, float]
    """Seconds by pass, added up over the driver and all workers."""
    compiler_times: dict[str, float]
    """The `iree_compile` pass, divided among IREE's own."""
    core_usage: CoreUsage
    driver: DriverUsage = DriverUsage.model_construct()
    jobs: tuple[JobReport, ...]

    @property
    def ok(self) -> bool:
        return all(job.status == "ok" for job in self.jobs)


class NodeGroup(Record):
    """Nodes that are in one place for one reason."""

    cluster: int
    shard: str | None
    why: str
    nodes: tuple[tuple[str, str], ...]
    """Name and op."""
    places: tuple[int, ...] = ()
    """Each node's place in the shard, by which kernels name it."""


class ClusterMap(Record):
    variant: str = ""
    groups: tuple[NodeGroup, ...]
    keys: dict[str, dict[str, str]]
    """The ingredients of each shard's key."""
    kernels: dict[str, tuple[Kernel, ...]] = {}
    """Of each shard."""
    precision: Precision = "exact"
    """The coarsest of its shards'."""


class ClusterMaps(Record):
    format: int = FORMAT
    variants: tuple[ClusterMap, ...]
