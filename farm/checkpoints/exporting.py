"""Runs the exporter on a checkpoint, in a process of its own and within limits."""

import contextlib
import importlib.metadata
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cache import Key
from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.graph import DecoderWeights, ExportedGraph, ExportedSource
from farm.model.provenance import Provenance
from farm.model.source import Source
from farm_runtime.errors import FarmError, UsageError
from farm_runtime.records import Record
from workers.host.lifetime import guarded_folder
from workers.version import Sources, installed

if TYPE_CHECKING:
    from workers.host.isolation import Sandbox

REQUEST, ANSWER, CHECKPOINT = "request", "answer", "checkpoint"
"""In the folder where the exporter runs."""
_PACKAGES = ("torch", "transformers", "onnxscript", "onnxruntime-genai", "onnx-ir")
_EXPORTER = Sources(("farm.checkpoints",))
_BYTES_OF_IMPORTS, _BYTES_PER_WEIGHT = 3 << 29, 16


class MissingExtraError(UsageError):
    """Another machine may have it."""


class ExportMemoryError(FarmError):
    """It may succeed with a machine to itself."""


class ExportRequest(Record):
    decoder_weights: DecoderWeights = "float32"
    trust_code: bool = False


class ExportAnswer(Record):
    refusal: str | None = None
    graphs: tuple[ExportedGraph, ...] = ()
    """The checkpoint's own, and then those of the forms in which transformers would save it again."""
    relative_error: float = 0
    """Against PyTorch, in the worst output."""


class Exporting:
    """The folder of the model that it gives lasts until `discard`, or else as long as that model."""

    def __init__(self, source: Source, request: ExportRequest) -> None:
        self.checkpoint, self._request, held = Checkpoint(source), request, contextlib.ExitStack()
        self._folder = Path(held.enter_context(guarded_folder()))
        self._remove = weakref.finalize(self, held.close)
        self._provenance = Provenance.of_checkpoint(source)

    def discard(self) -> None:
        self._remove()

    def key(self, identity: str | None = None) -> Key:
        try:
            ingredients = {package: installed(package) for package in _PACKAGES}
        except importlib.metadata.PackageNotFoundError as error:
            raise MissingExtraError(
                f"{self.checkpoint.name}: a checkpoint is exported with PyTorch, and {error.name} is not installed;"
                " install compile-farm with its extra `export`, as in `pip install '.[export]'`"
            ) from None
        ingredients["checkpoint"] = identity or self.checkpoint.identity
        ingredients["decoder_weights"] = self._request.decoder_weights
        if self._request.trust_code and self.checkpoint.own_code:
            ingredients["code"] = "its own"
        return Key("export", ingredients | {"exporter": _EXPORTER.digest})

    @property
    def likely_bytes(self) -> int:
        """Of the exporter's memory."""
        return _BYTES_OF_IMPORTS + _BYTES_PER_WEIGHT * sum(t.size for t in self.checkpoint.tensors.values())

    def run(self, sandbox: "Sandbox") -> ExportAnswer:
        folder, name = self._folder, self.checkpoint.name
        if not (folder / CHECKPOINT).exists():
            self.checkpoint.lay_out(folder / CHECKPOINT)
        (folder / REQUEST).write_bytes(self._request.pack())
        ended = sandbox.execute([sys.executable, "-P", "-m", "farm.checkpoints.pytorch"], str(folder))
        if ended.trouble:
            kind = ExportMemoryError if ended.trouble == "out_of_memory" else FarmError
            raise kind(f"{name}: its export failed: {ended.output.strip().rpartition(chr(10))[2]}")
        answer = ExportAnswer.unpack((folder / ANSWER).read_bytes())
        if answer.refusal:
            raise UsageError(f"{name}: {answer.refusal.replace(str(folder / CHECKPOINT), name)}")
        return answer

    def source(self, graph: ExportedGraph) -> ExportedSource:
        source = ExportedSource.in_folder(self._folder, graph, self.checkpoint)
        return replace(source, provenance=self._provenance, discard=self.discard)
