"""The models, folders and commands that the benchmarks of whole builds share."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.baseline import WholeGraph
from benchmarks.decoder import write_decoder
from benchmarks.measure import seconds_of
from benchmarks.quantised import quantise
from farm.model.source import Source
from farm.reporting.report import Report
from farm.targets import resolve_target
from workers.iree_backend.compile import recipes

FARM = str(Path(sys.executable).with_name("farm"))
REAL = ("minilm", "bert", "gpt2", "smollm2", "resnet50")
DEPTHS = (30, 126, 300)
_ON_THE_HUB = {
    "minilm": "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "minilm-int8": "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx",
    "piper": "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
}
_OTHER_DIMS: dict[str, dict[str, int]] = {
    **{name: {"batch_size": 1} for name in ("efficientnet", "resnet50", "resnet50-qdq", "vit")},
    "piper": {},
    "wav2vec2": {"batch_size": 1, "samples": 160_000},
}


def usual_dims(name: str) -> dict[str, int]:
    return _OTHER_DIMS.get(name, {"batch_size": 1, "sequence_length": 128})


def iree_flags(*, tuned: bool = True) -> list[str]:
    """The farm's first choice of flags, or else IREE's defaults for this CPU."""
    host = resolve_target("host")
    return [*host.flags, *(recipes.ladder(host, data_tiling=True, extra=())[0].flags if tuned else ())]


@dataclass
class Workbench:
    models: Path
    scratch: Path
    exporter: str
    runs: int
    cache: Path
    """For the builds whose time is not measured."""
    _whole: dict[str, WholeGraph] = field(default_factory=dict)

    def model(self, name: str) -> Path:
        if name in _ON_THE_HUB:
            return Source.find(_ON_THE_HUB[name]).path
        if name.endswith("-qdq"):
            path = self.models / f"{name}.onnx"
            return path if path.exists() else quantise(self.model(name.removesuffix("-qdq")), path)
        if name.startswith("decoder-"):
            path = self.models / f"{name}.onnx"
            return path if path.exists() else write_decoder(path, int(name.removeprefix("decoder-")))
        path = self.models / f"{name}-{self.exporter}.onnx"
        if not path.exists():
            raise SystemExit(f"{path} is missing; `make models` exports it")
        return path

    def whole(self, name: str) -> WholeGraph:
        if name not in self._whole:
            self._whole[name] = WholeGraph.prepare(
                self.model(name), usual_dims(name), self.fresh(f"whole-{name}")
            )
        return self._whole[name]

    def fresh(self, name: str) -> Path:
        """A path with nothing at it. Dirty pages are flushed first, so that no run pays for the one before."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        subprocess.run(["sync"], check=True)
        return self.scratch / name

    def build(
        self, source: Path, dims: Mapping[str, int], cache: Path, output: Path, flags: Sequence[str] = ()
    ) -> tuple[float, Report]:
        bound = [f"--dim={name}={size}" for name, size in dims.items()]
        seconds = seconds_of([FARM, "build", source, *bound, "--cache", cache, "-o", output, *flags])
        return seconds, Report.model_validate_json((output / "report.json").read_bytes())
