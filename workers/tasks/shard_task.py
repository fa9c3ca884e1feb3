"""One task on a worker: infer the shard's shapes, analyse it, compile it, check it."""

import time
from collections.abc import Sequence

from farm_runtime.engines.iree_module import LoneShard, use_threads
from farm_runtime.engines.machine import why_not_runnable
from passes.runner import PassRunner
from workers.check.checker import Checker, Loader
from workers.check.compare import Array
from workers.check.trials import Trials
from workers.host.isolation import Sandbox
from workers.inference import infer, open_shard
from workers.iree_backend.compiler import Compiler
from workers.iree_backend.link import Call, Function, link_text
from workers.iree_backend.lowering import lower
from workers.iree_backend.reproducer import reproducer
from workers.iree_backend.tools import serialise
from workers.messages.requests import Request
from workers.messages.results import Code, Compiled, Failure, Result, Verdict
from workers.tasks.core_usage import Meter
from workers.tasks.timing import time_rivals


class ShardTask:
    def __init__(self, request: Request, threads: int) -> None:
        self._request, self._threads = request, threads
        self._flags = (*request.target.flags, *request.recipe.flags)
        self._sandbox = Sandbox(request.limits, threads)
        self._runner = PassRunner(dumping=request.dump)
        self._compiler = Compiler(self._sandbox, self._runner, threads, request.compiler)
        self._compiler_times: dict[str, float] = {}

    def run(self) -> Result:
        request = self._request
        meter = Meter(self._sandbox, self._threads)
        compiled = None if request.code or request.rivals else self._compile()
        code = compiled.code if compiled else request.code
        return Result(
            compiled=compiled,
            verdict=self._check(code) if code and request.check else None,
            latencies=self._measure(request.rivals) if request.rivals else (),
            pass_times=self._runner.timer.seconds,
            compiler_times=self._compiler_times,
            dumps=tuple(self._runner.dumps),
            usage=meter.usage(),
        )

    def _compile(self) -> Compiled:
        request, start = self._request, time.perf_counter()
        try:
            with self._runner.running("read_shard"):
                model, shapes = open_shard(request.shard)
            inferred = infer(request.shard, model, shapes, request.allowances, self._runner)
            lowered = lower(request.shard, model, self._runner, request.recipe, request.target)
        except (MemoryError, OSError):
            raise
        except Exception as error:  # One odd node must cost the user that node, not the model.
            failure = Failure(kind="refused", message=f"it could not be lowered: {error!r}", in_lowering=True)
            return Compiled(failure=self._with_reproducer(failure, ""))
        mlir = self._compiler.to_mlir(lowered, len(request.shard.inputs))
        if isinstance(mlir, Failure):
            return Compiled(failure=self._with_reproducer(mlir, ""))
        built, self._compiler_times = self._compiler.build(mlir, self._flags, f"s{request.key[:16]}")
        if isinstance(built, Failure):
            return Compiled(failure=self._with_reproducer(built, mlir))
        return Compiled(
            code=Code(**dict(built), inferred=inferred, mlir=mlir, seconds=time.perf_counter() - start)
        )

    def _check(self, code: Code) -> Verdict:
        if obstacle := why_not_runnable(self._request.target):
            return Verdict(unchecked=f"the worker cannot run it: {obstacle}", cannot_run=True)
        with self._runner.running("check"):
            shard = self._request.shard
            verdict = Checker(shard, *open_shard(shard), self._loader(code), self._threads).verdict(
                self._sandbox
            )
        return (
            Verdict(failure=self._with_reproducer(verdict.failure, code.mlir)) if verdict.failure else verdict
        )

    def _measure(self, rivals: Sequence[Code]) -> tuple[float | None, ...]:
        shard = self._request.shard
        if why_not_runnable(self._request.target):
            return (None,) * len(rivals)
        with self._runner.running("measure"):
            return time_rivals(
                lambda: Trials(shard, *open_shard(shard), self._threads),
                list(map(self._loader, rivals)),
                self._sandbox,
            )

    def _loader(self, code: Code) -> Loader:
        shard = self._request.shard

        def load(weights: Sequence[Array]) -> LoneShard:
            """Through the real linker, so that the check covers it too."""
            inputs = tuple(range(len(shard.inputs)))
            outputs = tuple(range(len(inputs), len(inputs) + len(shard.outputs)))
            call = Call(code.piece.prefix, tuple(range(len(weights))), inputs, outputs)
            text = link_text({call.piece: code.piece}, [Function("main", inputs, outputs, (call,))])
            use_threads(self._threads)
            return LoneShard(self._request.target.driver, serialise(text), weights)

        return load

    def _with_reproducer(self, failure: Failure, mlir: str) -> Failure:
        # The data of a larger shard would never be used: it is split until single nodes fail.
        run = failure.reproducer if self._request.shard.nodes == 1 else {}
        files = reproducer(self._request.shard.graph, mlir, self._flags, run)
        return failure.model_copy(update={"reproducer": files})
