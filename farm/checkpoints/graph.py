"""An exported graph without its weights, and the ONNX model that it makes together with a checkpoint."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.tensor_files import NUMPY_TYPES
from farm.model.provenance import Provenance
from farm.model.source import Source
from farm.model.storage import Held, Rearranged, Stored, content_of
from farm.model.tensors import MOST_HELD_BYTES
from farm.model.unsaved import DATA_FILE, MODEL_FILE
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

DecoderWeights = Literal["float32", "int4"]


class Trace(Record):
    """How a weight is made from a checkpoint's tensors."""

    runs: tuple[tuple[str, int, int], ...]
    """To be joined. Each is a tensor's name, its first element, and a count of elements."""
    transposed_width: int = 0
    """If not 0, they are read as rows of this width, and the weight is their transpose."""
    added: float = 0

    def stored_in(self, checkpoint: Checkpoint) -> Stored:
        runs = [(checkpoint.tensors[name], start, count) for name, start, count in self.runs]
        parts = tuple((tensor.part(start, count), NUMPY_TYPES[tensor.dtype]) for tensor, start, count in runs)
        dtype = NUMPY_TYPES[runs[0][0].kind]
        is_plain = len(parts) == 1 and parts[0][1] == dtype and not (self.transposed_width or self.added)
        stored = parts[0][0] if is_plain else Rearranged(parts, dtype, self.transposed_width, self.added)
        return Held(content_of(stored)) if stored.length <= MOST_HELD_BYTES else stored


class ExportedGraph(Record):
    """Kept in the cache, and in a bundle for `farm verify`."""

    checkpoint: str
    """The identity of those that it serves."""
    decoder_weights: DecoderWeights
    exporter: str
    warnings: tuple[str, ...] = ()
    model: bytes = b""
    """ONNX, with all its weights in one file of external data. Empty if some weight could not be traced."""
    traces: dict[int, Trace] = {}
    """By the offset of the weight in that file."""


@dataclass(frozen=True, kw_only=True)
class ExportedSource(Source):
    graph: ExportedGraph
    provenance: Provenance = field(compare=False)
    """Of the checkpoint."""
    weights: Mapping[int, Stored] = field(compare=False)
    _writing: threading.Lock = field(default_factory=threading.Lock, compare=False)

    @classmethod
    def in_folder(cls, folder: Path, graph: ExportedGraph, checkpoint: Checkpoint) -> "ExportedSource":
        """If the graph is not traced, the exporter must have left the whole model in the folder."""
        if graph.model:
            (folder / MODEL_FILE).write_bytes(graph.model)
        return cls(
            checkpoint.name,
            folder / MODEL_FILE,
            readers=checkpoint.source.readers,
            provenance=Provenance(name=checkpoint.source.lasting_name),
            graph=graph,
            weights={offset: trace.stored_in(checkpoint) for offset, trace in graph.traces.items()},
        )

    @property
    def lasting_name(self) -> str:
        return self.provenance.name

    def traced(self, offset: int) -> Stored | None:
        return self.weights.get(offset)

    def data_file(self, location: str) -> Path:
        """Only onnxruntime needs the traced weights in a file, so it is written when it is asked for."""
        if location != DATA_FILE:
            raise UsageError(f"{self.name}: its exported graph is damaged; delete the cache, and build again")
        path = self.path.with_name(DATA_FILE)
        with self._writing:
            if not path.exists():
                with path.open("wb") as file:
                    for offset, weight in self.weights.items():
                        file.seek(offset)
                        file.writelines(weight.chunks())
        return path
