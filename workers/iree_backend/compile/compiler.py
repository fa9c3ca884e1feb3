"""Takes a lowered shard through IREE. Each step that runs IREE's own code has a child process."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from farm_runtime.records import Record
from passes.runner import PassRunner
from workers.host.isolation import Ended, Sandbox
from workers.host.lifetime import guarded_folder
from workers.iree_backend.compile import front_end, gpu_kernels, kernel_origins, subnormals
from workers.iree_backend.link.piece.relocate import ShardModule
from workers.iree_backend.mlir.tools import stock_compiler
from workers.messages.results import Failure, Kernel, Piece, SetupError

_NODE_LOCATION = re.compile(r'loc\((?:callsite\(|fused\[)*"n(\d+)')
_LOWERING_ERROR = re.compile(r"'(torch|torch_c|func)\.[\w.]+'|!torch\.")
_TIMING_ROW = re.compile(r"^\s+(?:[\d.]+ \(\s*[\d.]+%\)\s+)*([\d.]+) \(\s*[\d.]+%\)( +)(\S.*)$", re.MULTILINE)
_KILLED_LINKER = re.compile(r"returned exit code (9|15|35072|36608)\b")
"""SIGKILL and SIGTERM, as `system` reports them with and without a shell in between."""
_CONTROL = b"""
func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.aten.neg %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}
"""
"""A program that any working compiler takes."""
_TO_VM = "--compile-to=vm"
_VERIFY_ONCE = "--verify=false"
"""The input and the output are still verified as they are parsed, but not the whole module after each pass."""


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
    is_for_gpu: bool = False
    mended: str = ""
    """For a GPU, what `build` made of the shard's MLIR halfway, and went on from."""

    def to_mlir(self, importing: Callable[[], str]) -> str | Failure:
        with self.runner.running("import_to_mlir"):
            ended = self.sandbox.call(lambda: importing().encode(), _is_from_iree)
        if ended.trouble:
            return _failure(ended, in_lowering=True)
        self.runner.dump("import_to_mlir.mlir", ended.value.decode())
        return ended.value.decode()

    def build(
        self, mlir: str, flags: tuple[str, ...], prefix: str, *, all_kernels: bool = False
    ) -> tuple[Built | Failure, dict[str, float]]:
        """Also returns the seconds of IREE's own passes."""
        with guarded_folder() as folder:
            with self.runner.running("iree_compile"):
                until = gpu_kernels.PAUSING if self.is_for_gpu else _TO_VM
                ended = self._compile(mlir, (*flags, until), folder, all_kernels=all_kernels)
                if self.is_for_gpu and not ended.trouble:
                    ended = self._mend_and_resume(ended, flags, folder)
            if ended.trouble:
                return _failure(ended), {}
            with self.runner.running("relocate"):
                relocated = self.sandbox.call(
                    lambda: _relocate(ended.value, prefix, Path(folder)).pack(), _is_from_iree
                )
        if relocated.trouble:
            return _failure(relocated), {}
        built = Built.unpack(relocated.value)
        self.runner.dump("relocate.mlir", built.piece.body)
        return built, _pass_times(ended.output)

    def control(self, target_flags: tuple[str, ...], user_flags: tuple[str, ...]) -> Failure | None:
        """None if the compiler works, so that its failure on a shard is a verdict on that shard.

        Raises SetupError if it does not and the stock one does, and OSError if neither works on this machine.
        """
        with self.runner.running("control_compile"), guarded_folder() as folder:
            ended = self._run(self.executable, _CONTROL, (*target_flags, *user_flags, _TO_VM), folder)
            if not ended.trouble:
                return None
            failure = _failure(ended)
            if failure.owner == "machine":
                return failure
            chosen = {"compiler": self.executable, "compiler_flags": " ".join(user_flags)}
            if not any(chosen.values()) or self._run(None, _CONTROL, (*target_flags, _TO_VM), folder).trouble:
                raise OSError(f"its iree-compile can compile nothing: {failure.message}")
        options = " and ".join(f'{name}="{value}"' for name, value in chosen.items() if value)
        raise SetupError(f"nothing can be compiled with {options}: {failure.message}")

    def _compile(self, mlir: str, flags: tuple[str, ...], folder: str, *, all_kernels: bool) -> Ended:
        """Takes the short cuts that give the same code. A verdict against the shard never comes from one."""
        if self.executable is None and front_end.is_worth_trying(mlir, flags, all_kernels=all_kernels):
            ended = self.sandbox.call(
                lambda: front_end.in_core_dialects(mlir, all_kernels=all_kernels), _is_from_iree
            )
            if ended.value:
                quick = (*front_end.FLAGS, *([_VERIFY_ONCE] if all_kernels else []))
                ended = self._run(None, ended.value, (*quick, *flags), folder)
                if not ended.trouble:
                    return ended
            if ended.trouble not in (None, "refused", "crashed"):
                return ended
        return self._run(self.executable, mlir.encode(), flags, folder)

    def _mend_and_resume(self, paused: Ended, flags: tuple[str, ...], folder: str) -> Ended:
        ended = self.sandbox.call(lambda: gpu_kernels.mended(paused.value).encode(), _is_from_iree)
        if not ended.trouble:
            self.mended = ended.value.decode()
            ended = self._run(self.executable, ended.value, (*flags, gpu_kernels.RESUMING, _TO_VM), folder)
        return ended if ended.trouble else replace(ended, output=paused.output + ended.output)

    def _run(self, executable: str | None, mlir: bytes, flags: tuple[str, ...], folder: str) -> Ended:
        """Its value is the module as MLIR's bytecode, at the stage that `flags` name."""
        Path(folder, "shard.mlir").write_bytes(mlir)
        for name, content in subnormals.files(flags).items():
            Path(folder, name).write_bytes(content)
        command = [
            *(executable or stock_compiler(), "shard.mlir", *kernel_origins.FLAGS, *flags),
            *("--emit-mlir-bytecode", "-o", "shard.vm"),
            *("--mlir-timing", "--mlir-timing-display=tree", "--mlir-print-op-on-diagnostic=false"),
            *(["--mlir-disable-threading"] if self.threads == 1 else []),
        ]
        ended, module = self.sandbox.execute(command, folder), Path(folder, "shard.vm")
        if ended.trouble:
            return replace(ended, trouble="interrupted") if _KILLED_LINKER.search(ended.output) else ended
        if not module.is_file() or not module.stat().st_size:
            return Ended("refused", b"", "the compiler wrote no module")
        return replace(ended, value=module.read_bytes())


def _is_from_iree(error: BaseException) -> bool:
    """Whether IREE's own Python raised it, or the farm said on purpose that it cannot take this."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("iree.") or isinstance(error, NotImplementedError)


def _relocate(bytecode: bytes, prefix: str, folder: Path) -> Built:
    module = ShardModule(bytecode)
    allocated, kernels = module.allocated_bytes(), kernel_origins.with_fused_nodes(module.kernels(), folder)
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
        message=message.removeprefix("<unknown>:0: ").partition("  Try:")[0][:500],
        in_lowering=in_lowering or bool(_LOWERING_ERROR.search(message)),
        culprit=int(culprit[1]) if culprit else None,
    )
