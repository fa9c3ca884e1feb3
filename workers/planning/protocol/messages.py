"""What planning is asked, what it asks in turn, and what it answers. All of it can cross to a worker."""

from farm_runtime.records import Record
from passes.analyses import Allowances
from passes.clustering import ClusteringOptions
from passes.shards import Shard
from workers.messages.results import Code, Failure
from workers.planning.plan import Plan
from workers.planning.protocol.given import JobBrief, PinValue


class PlanOrder(Record):
    """One variant to plan."""

    job: JobBrief
    dims: dict[str, int]
    pins: dict[str, PinValue]
    clustering: ClusteringOptions
    allowances: Allowances
    device: str
    """The target's driver, which goes into the names of reproducers."""
    has_kernels: bool = False
    """The target gets the farm's own kernels."""
    loads_fallback: bool
    """Make sure that onnxruntime takes each step that falls back."""
    dump: bool = False


class WantedShard(Record):
    shard: Shard
    ops: tuple[str, ...]
    can_expand: bool
    """It is one op that has a standard function body."""


class WantedShards(Record):
    """Planning goes on once it has the outcome of any of these."""

    shards: tuple[WantedShard, ...]
    outside: int
    """How many nodes the cut left to onnxruntime."""


class WantedContents(Record):
    """Planning goes on once it has these tensors, which are no weights."""

    numbers: tuple[int, ...]


class Outcome(Record):
    """What became of a shard. In `farm plan`, one that a build would compile has neither."""

    code: Code | None = None
    failure: Failure | None = None
    handles_empty: bool = False
    """Its code is right for inputs with a dim of 0, or it has no dim that could be 0."""

    @classmethod
    def of(cls, code: Code | None, failure: Failure | None, *, handles_empty: bool) -> "Outcome":
        """Planning needs the code's figures, and none of its text."""
        if failure or code is None:
            return cls(failure=failure, handles_empty=handles_empty)
        piece = code.piece.model_copy(update={"zipped_body": b"", "imports": {}})
        return cls(
            code=code.model_copy(update={"piece": piece, "zipped_mlir": b""}), handles_empty=handles_empty
        )


class PlanRequest(Record):
    """All that is known of a variant so far. Any worker can take it from there."""

    name: str
    """The same for each request of one planning."""
    order: PlanOrder
    graph: bytes
    """Compressed with zlib, because it travels with every request."""
    lengths: tuple[int, ...]
    likenesses: dict[int, int]
    contents: dict[int, bytes]
    outcomes: dict[str, Outcome]


class PlanAnswer(Record):
    """With none of these, only the driver can go on: a weight must be read, or an error be explained."""

    contents: WantedContents | None = None
    shards: WantedShards | None = None
    plan: Plan | None = None
