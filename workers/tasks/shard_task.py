"""One task on a worker: compile the shard and check it, check it at given sizes, or time its rival builds."""

import errno
import functools
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from farm_runtime.bundle.calls import Call, Function
from farm_runtime.bundle.target import Target
from farm_runtime.engines.iree_module import LoneShard
from passes.runner import PassRunner
from passes.shapes import ShapeError
from passes.shards import Shard
from workers.check.checker import Checker, Loader
from workers.check.drawing.trials import Trials
from workers.check.reading.sizes import Sizes
from workers.check.reference.following import narrowed
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.iree_backend.compile.gpu_fitness import why_gpu_is_unfit
from workers.iree_backend.link.program.linker import link_text
from workers.iree_backend.mlir.tools import serialise
from workers.messages.requests import Request
from workers.messages.results import AtSize, Code, Compiled, Failure, Result, SetupError, Verdict
from workers.tasks.compile_step import CompileStep, with_reproducer
from workers.tasks.core_usage import Meter
from workers.tasks.kernel_timing import time_kernels
from workers.tasks.probe_task import why_not_runnable_here
from workers.tasks.size_figures import figures_at
from workers.tasks.timing import time_rivals

T = TypeVar("T")


class ShardTask:
    def __init__(self, request: Request, threads: int, memory_cap: int) -> None:
        """`memory_cap` holds unless the job has set a limit of its own."""
        limits = replace(request.limits, memory_bytes=request.limits.memory_bytes or memory_cap)
        request = request.model_copy(update={"limits": limits})
        self._request, self._threads = request, threads
        self._sandbox = Sandbox(request.limits, threads)
        self._runner = PassRunner(dumping=request.dump)
        self._compiling = CompileStep(request, self._sandbox, self._runner, threads)

    def run(self) -> Result:
        """Raises SetupError if the job's set-up is bad, and OSError if this machine is unfit for any job."""
        request, meter = self._request, Meter(self._sandbox, self._threads)
        if request.rivals:
            answers = self._measure(request.rivals)
        elif request.sizes and request.code:
            answers = self._at_sizes(request.code)
        else:
            answers = self._compile_and_check()
        accounts = {
            "pass_times": self._runner.timer.seconds,
            "compiler_times": self._compiling.compiler_times,
            "dumps": tuple(self._runner.dumps),
            "usage": meter.usage(),
        }
        return answers.model_copy(update=accounts)

    def _compile_and_check(self) -> Result:
        request, compiled = self._request, None
        if request.code is None:
            made = _or_failure(self._compiling.run)
            compiled = Compiled(failure=made) if isinstance(made, Failure) else Compiled(code=made)
        code = compiled.code if compiled else request.code
        if code is None or not request.check:
            return Result(compiled=compiled)
        verdict = _or_failure(lambda: self._check(code))
        return Result(
            compiled=compiled, verdict=Verdict(failure=verdict) if isinstance(verdict, Failure) else verdict
        )

    def _check(self, code: Code) -> Verdict | Failure:
        if obstacle := why_not_runnable_here(self._request.target):
            return _unable(obstacle)
        with self._runner.running("check"):
            verdict = self._checker(code).verdict(self._sandbox)
            if verdict.failure and not self._request.target.is_cpu:
                verdict = self._after_failure_on_gpu(code, verdict.failure)
        if verdict.failure is None:
            return verdict.model_copy(update={"node": socket.gethostname()})
        return with_reproducer(
            self._request, verdict.failure, code.mlir, has_report=bool(code.piece.complaints)
        )

    def _after_failure_on_gpu(self, code: Code, failure: Failure) -> Verdict:
        """Other programs can fill a GPU or reset it, and Vulkan leaves limits and rounding to each driver.

        So the compiler gets the blame only for a wrong answer that a sound CUDA or HIP device gives twice.
        """
        target = self._request.target
        if failure.kind == "out_of_memory":
            return _unable(failure.describe())
        if not failure.is_verdict:
            return Verdict(failure=failure)
        if obstacle := why_gpu_is_unfit(target, afresh=True):
            return _unable(obstacle)
        may_be_certain = failure.kind == "mismatch" and target.driver != "vulkan"
        again = self._checker(code).verdict(self._sandbox).failure if may_be_certain else None
        is_certain = again is not None and again.kind == failure.kind
        return Verdict(failure=failure.model_copy(update={"may_be_the_gpus": not is_certain}))

    def _checker(self, code: Code) -> Checker:
        shard = self._request.shard
        load = self._loader(shard, code)
        return Checker(
            shard, *open_shard(shard), load, self._threads, self._build_probe, narrowing=code.narrowing
        )

    def _at_sizes(self, code: Code) -> Result:
        request = self._request

        def measured(sizes: Sizes) -> AtSize:
            try:
                return AtSize(figures=figures_at(request.shard, code, sizes, request.allowances))
            except (ShapeError, ZeroDivisionError) as error:
                return AtSize(verdict=Verdict(unchecked=str(error)))

        def examined() -> Result:
            with self._runner.running("size_figures"):
                answers = list(map(measured, request.sizes))
            valid = [place for place, each in enumerate(answers) if each.figures and request.check]
            verdicts = self._check_at(code, [request.sizes[place] for place in valid]) if valid else []
            for place, verdict in zip(valid, verdicts, strict=True):
                answers[place] = answers[place].model_copy(update={"verdict": verdict})
            return Result(at_sizes=tuple(answers))

        result = _or_failure(examined)
        return request.failed(result) if isinstance(result, Failure) else result

    def _check_at(self, code: Code, sizes: Sequence[Sizes]) -> list[Verdict]:
        if obstacle := why_not_runnable_here(self._request.target):
            return [_unable(obstacle)] * len(sizes)
        with self._runner.running("check_sizes"):
            return self._checker(code).verdicts_at(sizes, self._sandbox)

    def _build_probe(self, probe: Shard) -> Loader | Failure:
        """Compiles a changed copy of the shard for the check. Nothing of it is kept."""
        # It ends at its paths, so it may have lost every node that a kernel fits.
        for kernels in dict.fromkeys((self._request.recipe.kernels, False)):
            recipe = self._request.recipe.model_copy(update={"precision": "exact", "kernels": kernels})
            request = self._request.model_copy(update={"shard": probe, "recipe": recipe})
            code = CompileStep(request, self._sandbox, PassRunner(), self._threads).run()
            if not (isinstance(code, Failure) and code.kind == "refused" and code.in_lowering):
                break
        return code if isinstance(code, Failure) else self._loader(probe, code)

    def _measure(self, rivals: Sequence[Code]) -> Result:
        shard, target = self._request.shard, self._request.target
        if why_not_runnable_here(target):
            return Result()

        def trials() -> Trials:
            return Trials(shard, *open_shard(shard), self._threads)

        def timed() -> Result:
            if self._request.by_kernel:
                modules = [functools.partial(_module, shard, code, target) for code in rivals]
                return Result(
                    kernel_seconds=time_kernels(trials, modules, rivals[0].narrowing, self._sandbox)
                )
            loaders = [self._loader(shard, code) for code in rivals]
            return Result(latencies=time_rivals(trials, loaders, self._sandbox))

        with self._runner.running("measure"):
            result = _or_failure(timed)
        return self._request.failed(result) if isinstance(result, Failure) else result

    def _loader(self, shard: Shard, code: Code) -> Loader:
        target, narrowing = self._request.target, code.narrowing
        # A check may load several sets of weights.
        module = functools.cache(lambda: _module(shard, code, target))
        return lambda weights: LoneShard(target.driver, module(), narrowed(weights, narrowing), self._threads)


def _unable(obstacle: str) -> Verdict:
    return Verdict(unchecked=f"the worker cannot run it: {obstacle}", cannot_run=True)


def _module(shard: Shard, code: Code, target: Target) -> bytes:
    """Through the real linker, so that the check covers it too. This CPU is known to fit, so it is not tested."""
    inputs = tuple(range(len(shard.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + len(shard.outputs) + code.piece.witnesses))
    piece = code.piece.model_copy(update={"witnesses": 0})  # Here they are results like any other.
    call = Call(code.piece.prefix, tuple(range(len(shard.parameters))), inputs, outputs)
    main = Function("main", inputs, outputs, (call,))
    return serialise(link_text({call.piece: piece}, [main], target=None if target.is_cpu else target))


def _or_failure(step: Callable[[], T]) -> T | Failure:
    """One odd node must cost the user that node, not the model."""
    try:
        return step()
    except Exception as error:
        if isinstance(error, SetupError | OSError) and getattr(error, "errno", None) != errno.ENOMEM:
            raise
        return Failure.of_exception(error)
