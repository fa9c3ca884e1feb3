"""Exports a checkpoint: its decoy if each weight can be traced, and else itself. The result must agree with PyTorch."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.exporting import ExportAnswer, ExportRequest
from farm.checkpoints.graph import ExportedGraph, ExportedSource, Trace
from farm.checkpoints.pytorch.decoders import build_decoder, logits_of
from farm.checkpoints.pytorch.examples import examples_for
from farm.checkpoints.pytorch.exporters import by_torch, by_transformers, export_forward
from farm.checkpoints.pytorch.network import Network
from farm.checkpoints.pytorch.saved_again import forms_of
from farm.checkpoints.sentences import EMBEDDING
from farm.checkpoints.tensor_files import NUMPY_TYPES
from farm.checkpoints.tracing import BareModel, UntracedError, write_decoy
from farm.model.unsaved import DATA_FILE, MODEL_FILE
from farm_runtime.engines.reference import Reference
from farm_runtime.errors import UsageError
from workers.version import installed

_BUILDER = "onnxruntime-genai"
_FROM_FORWARD = {"torch": by_torch, "transformers": by_transformers}
_MOST_ERROR = {"float32": 1e-3, "int4": 0.75}
"""In root mean square, over that of PyTorch's output. Unrelated outputs would have 1.4."""
_DECODED_TOKENS = 48


class _DisagreementError(Exception):
    pass


@dataclass
class Export:
    checkpoint: Checkpoint
    request: ExportRequest
    folder: Path
    """An untraced model is left here."""

    def run(self) -> ExportAnswer:
        with _refusing("PyTorch cannot load and run it"):
            self._ask_pytorch()
        exporters = [_BUILDER] * self._real.is_decoder + list(_FROM_FORWARD) * (self._weights == "float32")
        failures: list[str] = []
        for exporter in exporters:
            try:
                with _refusing(f"{exporter}'s exporter fails"), tempfile.TemporaryDirectory() as scratch:
                    return self._by(exporter, Path(scratch).absolute(), failures)
            except UsageError as error:
                failures.append(str(error))
        raise UsageError(
            f"it cannot be exported. {'. '.join(failures)}. Export it yourself, and build that file"
        )

    @property
    def _weights(self) -> str:
        return self.request.decoder_weights if self._real.is_decoder else "float32"

    def _ask_pytorch(self) -> None:
        """What the checkpoint lacks becomes NaN, which shows the outputs that would be random."""
        self._real = real = self._load(self.checkpoint)
        self._examples = examples_for(real, self.checkpoint, trust_code=self.request.trust_code)
        made_up = sorted(real.lacking & dict(real.named_parameters()).keys())
        for name in made_up:
            real.get_parameter(name).fill_(math.nan)
        outputs = real(**self._examples[0]) if made_up else {}
        real.left_out = [name for name, each in outputs.items() if each.isnan().any()]
        self._lacks = f"it has no tensor {made_up[0].removeprefix('model.')}" if made_up else ""
        if outputs and next(iter(outputs)) in real.left_out:
            raise UsageError(f"{self._lacks}, which {type(real.model).__name__} needs; save the whole model")
        self._right = [{name: each.numpy() for name, each in real(**call).items()} for call in self._examples]

    def _load(self, checkpoint: Checkpoint) -> Network:
        return Network(checkpoint, trust_code=self.request.trust_code)

    def _by(self, exporter: str, scratch: Path, failures: list[str]) -> ExportAnswer:
        warnings = [f"its output {name} is left out, since {self._lacks}" for name in self._real.left_out]
        if strange := [each.kind for each in self.checkpoint.modules if not each.is_known]:
            warnings.append(
                f"it has no output {EMBEDDING}, since the farm cannot export its module {strange[0]}"
            )
        if self._real.is_decoder and failures:
            warnings.append(f"it has no cache, so each call reads the whole text; {failures[0]}")
        graph = ExportedGraph(
            checkpoint=self.checkpoint.identity,
            decoder_weights=self.request.decoder_weights,
            exporter=f"{exporter} {installed(exporter)}",
            warnings=tuple(warnings),
        )
        if self._may_be_traced():
            with contextlib.suppress(UntracedError, _DisagreementError):
                return self._of_decoy(exporter, graph, scratch / "decoy")
            shutil.rmtree(scratch / "decoy")
        model = self._graph(exporter, self._real, scratch / "real")
        ir.save(model, self.folder / MODEL_FILE, external_data=DATA_FILE)
        return ExportAnswer(graphs=(graph,), relative_error=self._error(exporter, model))

    def _may_be_traced(self) -> bool:
        checkpoint = self.checkpoint
        is_plain = all(tensor.dtype in NUMPY_TYPES for tensor in checkpoint.tensors.values())
        # Code from another repository may change, and no key would show it.
        is_pinned = not (self.request.trust_code and any("--" in each for each in checkpoint.own_code))
        is_quantised = self._weights != "float32" or "quantization_config" in checkpoint.config
        return is_plain and is_pinned and not is_quantised

    def _of_decoy(self, exporter: str, graph: ExportedGraph, scratch: Path) -> ExportAnswer:
        """No real weight can be in the graph. It is compared once a fine-tune's way has filled them in."""
        decoy = write_decoy(self.checkpoint, scratch / "checkpoint")
        network = self._load(decoy)
        network.left_out = self._real.left_out
        model = self._graph(exporter, network, scratch / "graph")
        used = model.graph.initializers
        needed = {
            n: each.numpy() for n, each in network.weights().items() if exporter == _BUILDER or n in used
        }
        bare = BareModel(model, decoy, needed)

        def serving(form: Checkpoint, traces: Mapping[int, Trace]) -> ExportedGraph:
            return graph.model_copy(
                update={"checkpoint": form.identity, "model": bare.onnx, "traces": traces}
            )

        graphs = [serving(self.checkpoint, bare.traces)]
        (self.folder / DATA_FILE).unlink(missing_ok=True)
        ExportedSource.in_folder(self.folder, graphs[0], self.checkpoint).data_file(DATA_FILE)
        error = self._error(exporter, model)
        (self.folder / DATA_FILE).unlink()
        with contextlib.suppress(Exception):  # These only spare a later export.
            for forms in forms_of(network, decoy, self._examples, scratch / "again", self.request.trust_code):
                again = (
                    bare.traces
                    if forms[0].tensors.keys() == decoy.tensors.keys()
                    else bare.traces_in(forms[0])
                )
                graphs += [serving(form, again) for form in forms]
        distinct = {each.checkpoint: each for each in reversed(graphs)}
        return ExportAnswer(
            graphs=(distinct.pop(graphs[0].checkpoint), *distinct.values()), relative_error=error
        )

    def _graph(self, exporter: str, network: Network, scratch: Path) -> ir.Model:
        if exporter != _BUILDER:
            return export_forward(_FROM_FORWARD[exporter], network, self._examples, list(self._right[0]))
        request = self.request
        return build_decoder(network.folder, request.decoder_weights, scratch, trust_code=request.trust_code)

    def _error(self, exporter: str, model: ir.Model) -> float:
        """Of the model in the folder. Raises if it is too large."""
        session, errors = Reference(str(self.folder / MODEL_FILE), threads=1), dict[str, float]()
        for call, right in zip(self._examples, self._right, strict=True):
            feeds = {name: each.numpy() for name, each in call.items()}
            if exporter == _BUILDER:  # The first item has no padding.
                right = {"logits": right["logits"][:1, :_DECODED_TOKENS]}
                found = [logits_of(session, model, feeds["input_ids"][:1, :_DECODED_TOKENS])]
            else:
                found = session.run(feeds)
            for (name, wanted), given in zip(right.items(), found, strict=True):
                errors[name] = max(errors.get(name, 0), _relative_error(given, wanted))
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > _MOST_ERROR[self._weights]:
            raise _DisagreementError(f"its {worst} is {errors[worst]:.2%} off PyTorch's")
        return errors[worst]


def _relative_error(given: Any, wanted: Any) -> float:
    if given.shape != wanted.shape:
        return math.inf
    given, wanted = given.astype(np.float64), wanted.astype(np.float64)
    is_finite = np.isfinite(wanted)
    if not np.array_equal(given[~is_finite], wanted[~is_finite], equal_nan=True):
        return math.inf
    off = float(np.linalg.norm(given[is_finite] - wanted[is_finite]))
    return off and float(np.nan_to_num(off / (np.linalg.norm(wanted[is_finite]) or off), nan=math.inf))


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Models and exporters raise errors of any kind. The machine's own troubles are no fault of theirs."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, OSError) and cause.errno:
            raise
        said = " ".join(str(cause).strip().partition("\n\n")[0].split())[:400] or type(cause).__name__
        raise UsageError(f"{what}: {said.rstrip('.')}") from None
