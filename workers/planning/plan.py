"""What planning decides for one variant: its steps in order, and what they take for granted.

Values and constants go by number. Sizes that depend on the inputs are printed expressions.
"""

from typing import Annotated, NamedTuple

from pydantic import AfterValidator, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema

from farm_runtime.bundle.control import Order
from farm_runtime.bundle.program import SizeGuard
from farm_runtime.records import Record
from workers.messages.results import Spent


class Constant(Record):
    """A parameter's tensor: one of the skeleton's weights, or else `data`."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    weight: int | None = None
    data: bytes = b""


class Terminal(Record):
    """One of the model's own inputs or outputs."""

    value: int
    type: str
    shape: tuple[int | str | None, ...] | None
    default: int | None = None
    is_conditional: bool = False
    pinned: bool | int | float | None = None
    is_default_pinned: bool = False
    is_seed: bool = False
    table_length: int | None = None


class ShardCall(Record):
    shard: str
    inputs: tuple[int, ...]
    constants: tuple[int, ...]
    outputs: tuple[int, ...]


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


class PlannedStep(Record):
    call: ShardCall
    is_compiled: bool
    nodes: Annotated[tuple[PlacedNode, ...], GetPydanticSchema(_as_rows)]
    """In the shard's order."""
    after: tuple[int, ...] = ()
    directly_after: tuple[int, ...] = ()
    """Those of `after` that it does not already follow by way of another."""
    dims_that_may_be_zero: tuple[str, ...] = ()
    may_be_empty_unforeseen: bool = False
    """One of its inputs has a dim that the run decides, and that may be 0."""
    symbols: dict[str, str] = {}
    """For each symbol of its shard, the variant's name for that size."""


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


class VariantPlan(Record):
    values: tuple[tuple[str, str], ...]
    """Each one's name, and NumPy's name for its element type."""
    constants: tuple[Constant, ...]
    inputs: tuple[Terminal, ...]
    outputs: tuple[Terminal, ...]
    steps: tuple[PlannedStep, ...]
    shards: dict[str, bytes]
    """Their graphs, by digest."""
    is_all_compiled: bool
    """No node falls back, and compiled code can take every input and output."""
    symbols: dict[str, tuple[int, int]] = {}
    """The input value and axis that give each symbol its size."""
    input_symbols: dict[str, tuple[int, int]] = {}
    """The same for every dynamic dim of an input, whether or not an assumption names it."""
    sizes: tuple[SizeGuard, ...] = ()
    order: Order | None = None
    peak: Peak | None = None
    reproducers: dict[str, bytes] = {}
    """By path, under the job's folder of reproducers."""
