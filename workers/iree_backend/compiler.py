"""Takes a lowered shard through IREE. Each step that runs IREE's own code has a child process."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from farm_runtime.records import Record
from passes.runner import PassRunner
from workers.host.isolation import Ended, Sandbox
from workers.iree_backend.importer import import_shard
from workers.iree_backend.relocate import ShardModule
from workers.iree_backend.tools import stock_compiler
from workers.messages.results import Failure, Kernel, Piece

_NODE_LOCATION = re.compile(r'loc\((?:callsite\(|fused\[)*"n(\d+)')
_LOWERING_ERROR = re.compile(r"'(torch|torch_c|func)\.[\w.]+'|!torch\.")
_TIMING_ROW = re.compile(r"^\s+(?:[\d.]+ \(\s*[\d.]+%\)\s+)*([\d.]+) \(\s*[\d.]+%\)( +)(\S.*)$", re.MULTILINE)


class Built(Record):
    piece: Piece
    allocated_bytes: int | None
    kernels: tuple[Kernel, ...]


@dataclass
class Compiler:
    sandbox: Sandbox
    runner: PassRunner
    threads: int
    executable: str | None = None

    def to_mlir(self, model: onnx.ModelProto, inputs: int) -> str | Failure:
        with self.runner.running("import_to_mlir"):
            ended = self.sandbox.call(lambda: import_shard(model, inputs).encode())
        if ended.trouble:
            return _failure(ended, in_lowering=True)
        self.runner.dump("import_to_mlir.mlir", ended.value.decode())
        return ended.value.decode()

    def build(
        self, mlir: str, flags: tuple[str, ...], prefix: str
    ) -> tuple[Built | Failure, dict[str, float]]:
        """Also returns the seconds of IREE's own passes."""
        with tempfile.TemporaryDirectory(prefix="farm-") as folder:
            Path(folder, "shard.mlir").write_text(mlir)
            command = [
                *(self.executable or stock_compiler(), "shard.mlir", *flags),
                *("--compile-to=vm", "--emit-mlir-bytecode", "-o", "shard.vm"),
                *("--mlir-timing", "--mlir-timing-display=tree", "--mlir-print-op-on-diagnostic=false"),
                *(["--mlir-disable-threading"] if self.threads == 1 else []),
            ]
            with self.runner.running("iree_compile"):
                ended = self.sandbox.execute(command, folder)
            if ended.trouble:
                return _failure(ended), {}
            bytecode = Path(folder, "shard.vm").read_bytes()
        with self.runner.running("relocate"):
            relocated = self.sandbox.call(lambda: _relocate(bytecode, prefix).pack())
        if relocated.trouble:
            return _failure(relocated), {}
        built = Built.unpack(relocated.value)
        self.runner.dump("relocate.mlir", built.piece.body)
        return built, _pass_times(ended.output)


def _relocate(bytecode: bytes, prefix: str) -> Built:
    module = ShardModule(bytecode)
    allocated, kernels = module.allocated_bytes(), module.kernels()
    return Built(piece=module.relocated(prefix), allocated_bytes=allocated, kernels=kernels)


def _pass_times(output: str) -> dict[str, float]:
    """Each outermost pass, with all that is nested in it. A pipeline is only its passes."""
    times: dict[str, float] = {}
    counted_at = None
    for seconds, indent, name in _TIMING_ROW.findall(output):
        if counted_at is None or len(indent) <= counted_at:
            is_group = "Pipeline" in name or name in ("Total", "root", "Rest")
            counted_at = None if is_group else len(indent)
            if not is_group and float(seconds):
                times[name] = times.get(name, 0.0) + float(seconds)
    return times


def _failure(ended: Ended, *, in_lowering: bool = False) -> Failure:
    assert ended.trouble is not None
    lines = ended.output.strip().splitlines() or ["no message"]
    message = next((line for line in lines if "error:" in line.lower() or "Assertion" in line), lines[0])
    culprit = _NODE_LOCATION.search(message)
    return Failure(
        kind=ended.trouble,
        message=message.removeprefix("<unknown>:0: ")[:500],
        in_lowering=in_lowering or bool(_LOWERING_ERROR.search(message)),
        culprit=int(culprit[1]) if culprit else None,
    )
