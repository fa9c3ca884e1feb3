"""The best that an IREE user can do without the farm: import the whole model, then compile it whole."""

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from passes.folding import fold_shapes
from passes.opsets.upgrade import OLDEST_OPSET
from passes.shapes import annotate, bind_dims
from workers.iree_backend.mlir.tools import CPU_ONLY, stock_compiler

_IMPORTER = str(Path(sys.executable).with_name("iree-import-onnx"))


@dataclass(frozen=True)
class WholeGraph:
    """One model at one binding of dims, in a folder of its own."""

    folder: Path

    @classmethod
    def prepare(cls, model: Path, dims: Mapping[str, int], folder: Path) -> "WholeGraph":
        """Upgrades the opset and binds the dims, which IREE's tools cannot do. This part is not timed."""
        folder.mkdir(parents=True)
        proto = onnx.load(model)
        if any(not opset.domain and opset.version < OLDEST_OPSET for opset in proto.opset_import):
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
        loaded = ir.from_proto(proto)
        bind_dims(loaded, dims)
        # As if it had been exported with these sizes. Without that, IREE fails on GPT-2.
        annotate(loaded, fold_shapes(loaded))
        # The importer wants a tensor of under 100 elements in the model's own file.
        ir.save(loaded, folder / "model.onnx", external_data="model.data", size_threshold_bytes=800)
        return cls(folder)

    @property
    def weights(self) -> Path:
        return self.folder / "model.irpa"

    def import_command(self) -> list[str]:
        return [
            *(_IMPORTER, str(self.folder / "model.onnx"), "--large-model", "--externalize-params"),
            *("--save-params-to", str(self.weights), "-o", str(self.folder / "model.mlir")),
        ]

    def compile_command(self, flags: Sequence[str], name: str = "model") -> list[str]:
        source = str(self.folder / "model.mlir")
        return [stock_compiler(), source, *CPU_ONLY, *flags, "-o", str(self.module(name))]

    def module(self, name: str = "model") -> Path:
        return self.folder / f"{name}.vmfb"

    def script(self, flags: Sequence[str]) -> str:
        return f"{shlex.join(self.import_command())} && {shlex.join(self.compile_command(flags))}"

    def try_compile(self, flags: Sequence[str], name: str) -> bool:
        return (
            subprocess.run(self.compile_command(flags, name), capture_output=True, check=False).returncode
            == 0
        )
