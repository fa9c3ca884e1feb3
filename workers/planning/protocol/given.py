"""What planning is given: a model whose tensors stay with their owner, and what the job says of it."""

from contextlib import AbstractContextManager
from typing import Protocol

from farm_runtime.errors import UsageError
from farm_runtime.records import Record

MAX_NODES = 1_000_000
MAX_NESTING = 24
LEARNT_ATTRIBUTES = ("value_floats", "value_strings", "pool_strings", "pool_int64s")
"""They hold weights: a Constant's list that is no tensor, and the vocabulary of a TfIdfVectorizer."""
MOST_SCALAR_BYTES = 16

PinValue = bool | int | float


class ModelOutline(Protocol):
    """A model's graph, in which each tensor of numbers is external data whose location is its number."""

    @property
    def name(self) -> str: ...

    @property
    def graph(self) -> bytes: ...

    def length(self, number: int) -> int:
        """In bytes."""

    def likeness(self, number: int) -> int:
        """Equal for two scalars if and only if their bytes are."""

    def content(self, number: int, *, is_weight: bool) -> bytes:
        """A tensor that is no weight decides a shape, or is a scalar that becomes part of the code."""

    def gathering(self) -> AbstractContextManager[None]:
        """Around a step that reads many contents, and whose choice of them does not hang on their values."""

    def damaged(self, cause: str) -> UsageError:
        """The error for a graph that cannot be parsed."""


class JobBrief(Record):
    """The part of a job that binding its inputs needs."""

    name: str
    input_shapes: dict[str, tuple[int | str, ...]] = {}
    padding: str | None = None
    place: str = ""
    places_of_dims: dict[str, str] = {}

    def where(self, dim_name: str | None = None) -> str:
        """Where the user wrote this dim, pin or `shapes` entry, or else the job: "jobs.yaml:4" or "--dim"."""
        return self.place if dim_name is None else self.places_of_dims.get(dim_name, self.place)
