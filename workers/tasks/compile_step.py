"""From a shard to its code, or to a failure that is laid at the right door."""

import time
from dataclasses import dataclass, field

from passes.runner import PassRunner
from workers.host.isolation import OutOfTime, Sandbox, within_time
from workers.host.memory import within_memory
from workers.inference import infer, open_shard
from workers.iree_backend.compile import subnormals
from workers.iree_backend.compile.compiler import Compiler
from workers.iree_backend.compile.reproducer import reproducer
from workers.iree_backend.compile.toolchain import identify
from workers.iree_backend.lower import Lowered, lower
from workers.iree_backend.mlir.tools import CPU_ONLY
from workers.messages.requests import Request
from workers.messages.results import Code, Failure, Inferred, SetupError, zipped

_proven: set[str] = set()
"""The set-ups with which this process has seen the compiler work."""


@dataclass
class CompileStep:
    request: Request
    sandbox: Sandbox
    runner: PassRunner
    threads: int
    compiler_times: dict[str, float] = field(default_factory=dict)

    def run(self) -> Code | Failure:
        request, start = self.request, time.perf_counter()
        self._require_toolchain_of_key()
        compiler = Compiler(
            self.sandbox, self.runner, self.threads, request.compiler, not request.target.is_cpu
        )
        outcome = self._lower()
        if isinstance(outcome, Failure):
            return with_reproducer(request, outcome, "")
        lowered, inferred = outcome
        mlir = compiler.to_mlir(lowered.to_mlir)
        if isinstance(mlir, Failure):
            return with_reproducer(request, mlir, "")
        built, self.compiler_times = compiler.build(
            mlir, _flags(request), f"s{request.key[:16]}", all_kernels=lowered.is_all_kernels
        )
        mlir = compiler.mended or mlir
        if isinstance(built, Failure):
            return with_reproducer(request, self._after_control(compiler, built), mlir)
        _proven.add(self._setup)
        further = {"complaints": lowered.complaints, "witnesses": len(lowered.kernels.witnesses)}
        return Code(
            piece=built.piece.model_copy(update=further),
            allocated_bytes=built.allocated_bytes,
            kernels=built.kernels,
            inferred=inferred,
            zipped_mlir=zipped(mlir),
            narrowing=lowered.kernels.narrowing,
            tunable=lowered.kernels.tunable,
            seconds=time.perf_counter() - start,
        )

    def _lower(self) -> tuple[Lowered, Inferred] | Failure:
        request, shard = self.request, self.request.shard
        try:
            with within_time(request.limits), within_memory(request.limits.memory_bytes):
                with self.runner.running("read_shard"):
                    model, shapes = open_shard(shard)
                inferred = infer(shard, model, shapes, request.allowances, self.runner)
                return lower(shard, model, self.runner, request.recipe, request.target), inferred
        except NotImplementedError as refusal:
            return Failure(kind="refused", message=str(refusal), in_lowering=True)
        except OutOfTime as late:
            return Failure(kind="timed_out", message=str(late), in_lowering=True)
        except Exception as error:
            return Failure.of_exception(error, in_lowering=True)

    @property
    def _setup(self) -> str:
        request = self.request
        return repr((request.compiler, request.toolchain, request.target.flags, request.user_flags))

    def _require_toolchain_of_key(self) -> None:
        request = self.request
        own = identify(request.compiler, (*request.target.flags, *request.user_flags))
        if request.toolchain and own != request.toolchain:
            raise SetupError(
                "the worker's compiler, or a file that compiler_flags names, differs from the driver's;"
                " make them the same on every host, and leave them alone during a build"
            )

    def _after_control(self, compiler: Compiler, failure: Failure) -> Failure:
        """A compiler that fails on everything says nothing about this shard."""
        if failure.owner == "machine" or self._setup in _proven:
            return failure
        if trouble := compiler.control(self.request.target.flags, self.request.user_flags):
            return trouble
        _proven.add(self._setup)
        return failure


def _flags(request: Request) -> tuple[str, ...]:
    target = request.target
    return subnormals.kept(
        target, (*target.flags, *(CPU_ONLY if target.is_cpu else ()), *request.recipe.flags)
    )


def with_reproducer(request: Request, failure: Failure, mlir: str, *, has_report: bool = False) -> Failure:
    if failure.owner == "farm":  # IREE's tools would not show it.
        return failure
    # The data of a larger shard would never be used: it is split until single nodes fail.
    run = failure.reproducer if request.shard.nodes == 1 else {}
    files = reproducer(
        request.shard.graph, mlir, _flags(request), request.target.driver, run, has_report=has_report
    )
    return failure.model_copy(update={"reproducer": files})
