"""What a worker sends back. `Compiled`, `Verdict` and `AtSize` are also what the cache holds."""

import errno
import traceback
import zlib
from pathlib import PurePath
from typing import Literal, NamedTuple

from pydantic import Field

from farm_runtime.bundle.precision import Precision
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

FailureKind = Literal[
    "refused",
    "crashed",
    "mismatch",
    "run_failed",
    "timed_out",
    "out_of_memory",
    "interrupted",
    "internal",
    "unchecked",
]
Owner = Literal["compiler", "machine", "farm", "check"]

_KINDS: dict[FailureKind, tuple[Owner, str]] = {
    "refused": ("compiler", "IREE refused it"),
    "crashed": ("compiler", "IREE's compiler crashed"),
    "mismatch": ("compiler", "IREE's code gave a mismatch"),
    "run_failed": ("compiler", "IREE's code failed to run"),
    "timed_out": ("machine", "it timed out"),
    "out_of_memory": ("machine", "it ran out of memory"),
    "interrupted": ("machine", "it was interrupted"),
    "internal": ("farm", "it met a bug in compile-farm"),
    "unchecked": ("check", "its code could not be compared with onnxruntime"),
}


class SetupError(UsageError):
    """The user's compiler or flags can compile nothing. No shard is to blame, so this is never a `Failure`."""


def describe_bug(error: BaseException) -> str:
    """One line, with the place that a bug report needs."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {PurePath(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}{place}"


class Failure(Record):
    kind: FailureKind
    message: str
    in_lowering: bool = False
    """It came before any optimisation, so other flags would not help."""
    culprit: int | None = None
    """The node that the compiler's message points at, by its place in the shard."""
    reproducer: dict[str, bytes] = {}
    """Files, by name, that fail the same way without the farm."""
    may_be_the_gpus: bool = False
    """The code failed on a GPU, whose driver may be to blame."""

    @classmethod
    def of_exception(cls, error: Exception, *, in_lowering: bool = False) -> "Failure":
        """For one that the farm's own code raised. It is never a verdict."""
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        kind: FailureKind = "out_of_memory" if is_memory else "internal"
        return cls(kind=kind, message=describe_bug(error), in_lowering=in_lowering)

    @property
    def owner(self) -> Owner:
        return "machine" if self.may_be_the_gpus else _KINDS[self.kind][0]

    @property
    def is_verdict(self) -> bool:
        """Whether it would happen again on any machine. Only then may it be cached."""
        return self.owner == "compiler"

    def describe(self) -> str:
        doubt = " on this GPU, perhaps through its driver's fault" if self.may_be_the_gpus else ""
        return f"{_KINDS[self.kind][1]}{doubt}: {self.message}"


class PackedWeight(Record):
    """A buffer that a piece's initialiser makes from parameters alone, so that other code may share it."""

    packing: str
    """Equal for two of them only if equal parameters give equal bytes."""
    parameters: tuple[int, ...]


class Complaint(NamedTuple):
    """What it means if one of a piece's tests of elements fails."""

    node: str
    """Its name in the shard, and its op."""
    what: str
    """Such as "index". Empty for a divisor."""
    input: int
    """The place of the shard's input that has these elements, or -1."""


def zipped(text: str) -> bytes:
    """For the texts of code. The driver passes them on and stores them, and would pay for every byte."""
    return zlib.compress(text.encode(), 1)


class Piece(Record):
    """A shard's finished code, ready to be linked any number of times with any weights."""

    prefix: str
    """Starts every symbol in `body`."""
    zipped_body: bytes
    imports: dict[str, str]
    key_layout: tuple[int, ...]
    """The parameters whose keys the code reads for each use, in the order in which it reads them."""
    packed: tuple[PackedWeight, ...] = ()
    homes: tuple[int | None, ...] | None = None
    """Where each result lies: in the piece's allocation n, in its input ~n, or (None) outside the arena.

    None if its memory comes from the device, and not from the arena.
    """
    complaints: tuple[Complaint, ...] = ()
    """If there are any, it has one result more than its shard: the report of its tests."""
    witnesses: int = 0
    """How many results it has for the check alone. They follow the shard's own, and come before the report."""

    @property
    def body(self) -> str:
        """Operations of IREE's VM dialect."""
        return zlib.decompress(self.zipped_body).decode()


class Spent(Record):
    analysis: str
    allowance: int | None
    spent: int
    capped: bool


class Inferred(Record):
    """What the worker worked out about a shard from its boundary facts alone."""

    output_types: tuple[int | None, ...]
    output_shapes: tuple[tuple[str | None, ...] | None, ...]
    """Expressions over the inputs' symbols; None for what these do not decide."""
    peak_bytes: int | None
    """Of the tensors made in the shard. None if a size is dynamic."""
    arena_bytes: int | None
    live_at_peak: tuple[tuple[int, int], ...]
    """The place in the shard of each live tensor's producer, and the tensor's size."""
    spending: tuple[Spent, ...]


class Kernel(Record):
    name: str
    workgroups: int | None
    """How many cores it can keep busy. None if that depends on the inputs."""
    nodes: tuple[int, ...] = ()
    """The places in the shard of the nodes that it computes."""


class Witness(Record):
    """A result of int8 code that only the check reads: the integers that it rounded the input of products to."""

    nodes: tuple[str, ...]
    """The products, by their names in the shard."""
    depth: int
    dtype: str
    own_weights: tuple[int, ...]
    """The places of their weights, which may have any factors if all have the same.

    Empty if one of them also multiplies another input. They must then have the plain factors.
    """


class Narrowing(Record):
    """How a shard's code departs from the arithmetic of its graph."""

    precision: Precision = "exact"
    weights: dict[int, int] = {}
    """The parameters that it takes in 8 bits, by their places, each with the axis of its depth."""
    witnesses: tuple[Witness, ...] = ()


class Code(Record):
    piece: Piece
    inferred: Inferred
    allocated_bytes: int | None
    """What IREE allocates for one call, results included. None if that depends on the inputs."""
    kernels: tuple[Kernel, ...]
    zipped_mlir: bytes
    seconds: float
    """What making it took, and so what each reuse saves."""
    narrowing: Narrowing = Field(default_factory=Narrowing)
    tunable: dict[str, tuple[str, ...]] = {}
    """By signature, the kernels that tuning can choose for, and the names of their other choices."""

    @property
    def mlir(self) -> str:
        """What the compiler was given, for the reproducer of a later check."""
        return zlib.decompress(self.zipped_mlir).decode()

    @property
    def precision(self) -> Precision:
        return self.narrowing.precision


class Compiled(Record):
    """The compiler's answer: one of the two."""

    code: Code | None = None
    failure: Failure | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether it would come out the same on any machine, at any time. Only then is it cached."""
        return self.failure is None or self.failure.is_verdict


class UnseenPath(Record):
    node: int
    """The place in the shard of the node that is, or that holds, the If, Loop, Scan or Where."""
    what: str
    """Such as "the else branch of If"."""


class Verdict(Record):
    """The check's answer. With neither a failure nor a reason, the code passed."""

    failure: Failure | None = None
    unchecked: str | None = None
    """Why nothing could be compared."""
    refused_at: int | None = None
    """The place in the shard of the node at which onnxruntime refused the last inputs."""
    cannot_run: bool = False
    """It is unchecked because this worker's CPU or GPU cannot run the code."""
    node: str | None = None
    """The host on which the check ran."""
    handles_empty: bool = False
    """The code was also right with each dynamic dim at 0."""
    unseen: tuple[UnseenPath, ...] = ()
    """Paths that never reached a compared result. All else agreed, and it would be the same again."""
    narrowing_error: float | None = None
    """For code that narrows: its error on ordinary inputs over the size of its results, in root mean square."""

    @property
    def is_repeatable(self) -> bool:
        return self.failure.is_verdict if self.failure else not self.unchecked

    @property
    def objection(self) -> Failure | None:
        """Why the code must not be used: it is wrong, or some of it was never compared."""
        if self.failure or self.cannot_run:
            return self.failure
        if self.unchecked:
            return Failure(kind="unchecked", message=self.unchecked, culprit=self.refused_at)
        if self.unseen:
            message = f"{self.unseen[0].what} never reached a result"
            return Failure(kind="unchecked", message=message, culprit=self.unseen[0].node)
        return None


class Figures(Record):
    """Of one call of a shard's code, as in `Inferred` and `Code`."""

    peak_bytes: int | None
    arena_bytes: int | None = None
    live_at_peak: tuple[tuple[int, int], ...]
    allocated_bytes: int | None
    kernels: tuple[Kernel, ...]

    @classmethod
    def of(cls, code: Code) -> "Figures":
        return cls(
            peak_bytes=code.inferred.peak_bytes,
            arena_bytes=code.inferred.arena_bytes,
            live_at_peak=code.inferred.live_at_peak,
            allocated_bytes=code.allocated_bytes,
            kernels=code.kernels,
        )


class AtSize(Record):
    """What is known of code for dynamic dims, at one set of sizes for them."""

    figures: Figures | None = None
    verdict: Verdict | None = None
    """None if the check is off. It is `unchecked` if the shard cannot take these sizes."""

    @property
    def failure(self) -> Failure | None:
        return self.verdict.failure if self.verdict else None

    @property
    def is_repeatable(self) -> bool:
        return self.failure.is_verdict if self.failure else not (self.verdict and self.verdict.cannot_run)


class Attempt(Record):
    """A set of flags that did not work."""

    recipe: str
    kind: str
    message: str


class Candidate(Record):
    recipe: str
    flags: tuple[str, ...]
    latency: float | None = None
    """Seconds for one call, if it was timed."""


class Usage(Record):
    host: str
    threads: int
    start: float
    end: float
    cpu_seconds: float
    peak_memory_bytes: int


class Result(Record):
    compiled: Compiled | None = None
    verdict: Verdict | None = None
    latencies: tuple[float | None, ...] = ()
    """Seconds for one call of each rival, or None where it could not be run."""
    kernel_seconds: tuple[dict[str, float] | None, ...] = ()
    """The same for each rival's tunable kernels, by signature."""
    at_sizes: tuple[AtSize, ...] = ()
    answer: bytes | None = None
    """Of a task that plans or links: a packed record, which the driver opens only if it has to."""
    pass_times: dict[str, float] = {}
    compiler_times: dict[str, float] = {}
    dumps: tuple[tuple[str, str], ...] = ()
    usage: Usage | None = None
    error: str | None = None
    """Why this worker cannot do the work at all: another version, say, or a full disk."""
    bad_setup: str | None = None
    """Why the job's compiler or flags can compile nothing there."""
