"""A variant's plan: the bundle's own program, with what only the build needs beside it.

The planner writes it, the driver adds what became of each shard, and the cache keeps it. Values and constants go
by number. Sizes that depend on the inputs are printed expressions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema

from farm_runtime.bundle.program import Program
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.records import Record
from workers.messages.results import Attempt, Candidate, Code, Spent, Verdict


class Constant(Record):
    """A parameter's tensor: one of the skeleton's weights, or else `data`."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    weight: int | None = None
    data: bytes = b""
    narrowed_axis: Literal[-2, -1] | None = None
    """The bundle stores it in 8 bits, for a product whose depth is this axis."""
    gains: "Constant | None" = None
    """Then: those of the norm that makes the product's other operand, if there is one."""


class PlacedNode(NamedTuple):
    name: str
    op: str
    why: str
    is_cause: bool = False
    """It falls back for a reason of its own, and not because of its neighbours."""
    reproducer: str | None = None


def _as_rows(_: object, schema_of: GetCoreSchemaHandler) -> CoreSchema:
    """Plain tuples are checked and packed several times as fast as records, and a plan has one for each node."""
    rows = tuple[tuple[str, str, str, bool, str | None], ...]
    return schema_of.generate_schema(
        Annotated[rows, AfterValidator(lambda each: tuple(map(PlacedNode._make, each)))]
    )


class StepNotes(Record):
    """What the build knows of one step of the program, and the bundle need not."""

    nodes: Annotated[tuple[PlacedNode, ...], GetPydanticSchema(_as_rows)]
    """In the shard's order."""
    after: tuple[int, ...] = ()
    directly_after: tuple[int, ...] = ()
    """Those of `after` that it does not already follow by way of another."""
    dims_that_may_be_zero: tuple[str, ...] = ()
    symbols: dict[str, str] = {}
    """For each symbol of its shard, the variant's name for that size."""
    convolves: bool = False


class StepTensors(Record):
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    inside: tuple[str, ...]
    """The first result of each of its nodes, if it is compiled."""


class Footprint(Record):
    """The tensors between a variant's steps, by name."""

    sizes: dict[str, int | str | None]
    """In bytes."""
    kept: tuple[str, ...]
    """Those that stay live to the end."""
    steps: tuple[StepTensors, ...]


class Peak(Record):
    """Of activations. Each size is None where it depends on the inputs."""

    estimated_bytes: int | None = None
    allocated_bytes: int | None = None
    largest: tuple[tuple[str, int], ...] = ()
    spending: tuple[Spent, ...] = ()
    footprint: Footprint | None = None
    """If some input is dynamic: what gives these figures once it has a size."""


class FirstCut(Record):
    """How a graph was cut, before the compiler had its say."""

    shards: int
    """The distinct ones."""
    outside: int
    """How many nodes fall back."""
    has_unforeseen_sizes: bool
    """Some shard's results have a size that its inputs' do not give."""
    has_dynamic_images: bool
    """Some shard with convolutions takes an image whose height or width is dynamic."""


class StoredBuild(Record):
    """What a worker needs to check dynamic code at further sizes."""

    code_key: dict[str, str]
    subject: bytes
    """A packed `Subject`, which a build with nothing to check need not open."""


class ShardHistory(Record):
    """How a shard's code was chosen and checked. Each key is given by its ingredients."""

    code_key: dict[str, str]
    verdict_keys: tuple[dict[str, str], ...]
    recipe: str
    flags: tuple[str, ...]
    uses_kernels: bool
    is_second_best: bool
    verdict: Verdict | None
    is_verdict_of_host: bool
    estimated_seconds: float
    attempts: tuple[Attempt, ...]
    candidates: tuple[Candidate, ...]
    builds: tuple[StoredBuild, ...] = ()
    """For a dynamic shard: its own, and then that of the CPU which stood in for the target, if one did."""


class Plan(Record):
    program: Program
    """In `farm plan`, a step that is yet to be compiled has an empty `piece`."""
    notes: tuple[StepNotes, ...]
    """One for each of its steps."""
    constants: tuple[Constant, ...]
    """Its parameters are indices into these."""
    shards: dict[str, bytes]
    """Their graphs, by digest."""
    input_symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis of every dynamic dim of an input, whether or not a guard names it."""
    peak: Peak = Field(default_factory=Peak)
    reproducers: dict[str, bytes] = {}
    """By path, under the job's folder of reproducers."""
    read: tuple[int, ...] = ()
    compared: tuple[int, ...] = ()
    """The model's tensors on whose values, and on whose being equal, it rests."""
    may_be_cached: bool = True
    """It holds no weight, and any later build would plan the same."""

    # The driver adds the rest.
    first_cut: FirstCut | None = None
    """None if it gave no shard."""
    histories: dict[str, ShardHistory] = {}
    """By the digest of each compiled shard."""
    codes: Mapping[str, Code] = Field(default={}, exclude=True)
    """Likewise, but for those that are yet to be compiled. The cache has each under a key of its own."""
    dumps: Mapping[str, Sequence[tuple[str, str]]] = Field(default={}, exclude=True)
    """File names and texts, for the driver and for each shard."""

    def steps(self) -> Iterator[tuple[ProgramStep, StepNotes]]:
        return zip(self.program.steps, self.notes, strict=True)

    def compiled_shards(self) -> dict[str, StepNotes]:
        """The notes of one use of each, by its digest."""
        return {step.shard: notes for step, notes in self.steps() if step.is_compiled}


def nonzero_dims(steps: Iterable[ProgramStep], notes: Iterable[StepNotes]) -> dict[str, tuple[int, ...]]:
    """Each dim that may be 0, with the steps whose code cannot take that."""
    found: dict[str, list[int]] = {}
    for number, (step, own) in enumerate(zip(steps, notes, strict=True)):
        for dim in () if step.handles_empty else own.dims_that_may_be_zero:
            found.setdefault(dim, []).append(number)
    return {dim: tuple(numbers) for dim, numbers in found.items()}
