"""Splits a model file into its graph and the places of its tensors, without reading the large ones.

In the skeleton each tensor of numbers is external data whose location is its number. So two fine-tunes of one
model have the same skeleton, byte for byte, however each stores its weights.
"""

import contextlib
import hashlib
from dataclasses import dataclass
from functools import cached_property

from farm.model.lifting import Lifter
from farm.model.other_formats import not_a_model
from farm.model.provenance import Provenance
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.model.storage import Stored, content_of
from farm.model.wire import WireError, bytes_field, fields
from farm_runtime.errors import UsageError
from workers.planning.protocol.given import LEARNT_ATTRIBUTES, MOST_SCALAR_BYTES


@dataclass(frozen=True)
class Skeleton:
    """It is the `ModelOutline` of planning that happens on the driver."""

    source: Source
    graph: bytes
    header: bytes
    """The model with no functions, and of its graph only the name, description, ports and weights' names."""
    weights: tuple[Stored, ...]
    """Every tensor that was taken out of the graph, whether or not it proves to be a weight."""
    provenance: Provenance
    """Its stamps were taken before the files were read."""
    may_hold_weights: bool
    """In the graph itself, as a tree model's attributes do. Then no worker may get it."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    @cached_property
    def likenesses(self) -> dict[int, int]:
        """For each tensor that may be a scalar, the number of the first with the same bytes."""
        first: dict[bytes, int] = {}
        small = (n for n, tensor in enumerate(self.weights) if tensor.length <= MOST_SCALAR_BYTES)
        return {n: first.setdefault(content_of(self.weights[n]), n) for n in small}

    @property
    def name(self) -> str:
        return self.source.name

    def length(self, number: int) -> int:
        return self.weights[number].length

    def likeness(self, number: int) -> int:
        return self.likenesses[number]

    def content(self, number: int, *, is_weight: bool) -> bytes:
        return content_of(self.weights[number])

    def gathering(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def damaged(self, cause: str) -> UsageError:
        return not_a_model(self.source, cause)


def read_skeleton(source: Source, *, for_build: bool = False) -> Skeleton:
    """Only a build relies on the stamps, and so pays for those that show every change."""
    lifter = Lifter(source, source.stamp if for_build else Stamp.of)
    try:
        graph = lifter.read()
    except WireError as error:
        raise not_a_model(source, str(error)) from None
    except OSError as error:
        raise UsageError(f"{source.name}: cannot read {error.filename}: {error.strerror}") from None
    beside = (
        graph[part.start : part.end] for part in fields(graph, 0, len(graph)) if part.number not in (7, 25)
    )
    return Skeleton(
        source=source,
        graph=graph,
        header=b"".join([*beside, bytes_field(7, b"".join(lifter.main_fields))]),
        weights=tuple(lifter.weights),
        provenance=_provenance(source, lifter),
        may_hold_weights=lifter.holds_tensors or _has_learnt_lists(graph),
    )


def _provenance(source: Source, lifter: Lifter) -> Provenance:
    if source.on_hub:
        return Provenance(name=source.lasting_name)
    files = {place: lifter.stamps[path] for place, path in ({"": source.path} | lifter.data_files).items()}
    return Provenance(name=source.lasting_name, files=files, is_settled=lifter.is_settled)


def _has_learnt_lists(graph: bytes) -> bool:
    """A node of the domain for trees and linear models, or one with an attribute that was learnt."""
    names = (bytes_field(1, name.encode()) for name in LEARNT_ATTRIBUTES)
    return any(field in graph for field in (bytes_field(7, b"ai.onnx.ml"), *names))
