"""Gives the verdict on a shard's code, and on a probe of the paths that no input takes."""

import mmap
from collections.abc import Callable, Sequence

import msgpack
import numpy as np
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError
from passes.shapes import ShapeAnalysis
from passes.shards import Shard
from workers.check.examination import CheckStage, Examination, Loader
from workers.check.probing.forcing import Probe
from workers.check.reading.paths import Path, find_paths
from workers.check.reading.sizes import Sizes
from workers.check.reference.oracle import element_types
from workers.check.schedule import ForcedSchedule, Schedule
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.results import Failure, Narrowing, UnseenPath, Verdict

__all__ = ["Builder", "Checker", "Loader"]

Builder = Callable[[Shard], Loader | Failure]
_EXACT = Narrowing()


class Checker:
    """`load` loads the code with the given weights. `build` compiles another shard with the same flags.

    `narrowing` is the code's. What `build` makes is exact.
    """

    def __init__(
        self,
        shard: Shard,
        model: ir.Model,
        shapes: ShapeAnalysis,
        load: Loader,
        threads: int,
        build: Builder | None = None,
        *,
        narrowing: Narrowing = _EXACT,
    ) -> None:
        self._narrowing = narrowing
        self._shard, self._model, self._shapes = shard, model, shapes
        self._load, self._threads, self._build = load, threads, build

    def verdict(self, sandbox: Sandbox) -> Verdict:
        graph = self._model.graph
        paths = find_paths(graph, self._shapes, graph.inputs[len(self._shard.inputs) :])
        verdict, unseen = self._examined(
            lambda: self._schedule(paths),
            self._load,
            self._narrowing,
            paths,
            sandbox,
        )
        if verdict.failure or verdict.unchecked:
            return verdict
        unseen = [path for path in unseen if not path.is_constant]
        if unseen and self._build:
            failure, unseen = self._forced(unseen, self._build, sandbox)
            if failure:
                return Verdict(failure=failure)
        told = tuple(UnseenPath(node=path.place, what=str(path)) for path in unseen)
        return verdict.model_copy(update={"unseen": told})

    def verdicts_at(self, sizes: Sequence[Sizes], sandbox: Sandbox) -> list[Verdict]:
        """For code that has had its `verdict`. One child process, and one set of weights, serve all the sizes."""
        progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        examination = Examination(lambda: self._schedule((), sizes), self._load, progress, self._narrowing)
        ended = sandbox.call(
            lambda: msgpack.packb([examination.verdict_at(each).pack() for each in sizes]), _is_refusal
        )
        if ended.trouble is None:
            return list(map(Verdict.unpack, msgpack.unpackb(ended.value)))
        if len(sizes) > 1:  # To tell which of them is at fault.
            return [verdict for each in sizes for verdict in self.verdicts_at([each], sandbox)]
        message = ended.output.strip()[:1000]
        if ended.trouble not in ("refused", "crashed"):
            return [Verdict(failure=Failure(kind=ended.trouble, message=message))]
        if examination.stage is CheckStage.IN_REFERENCE:
            return [Verdict(unchecked=f"no reference result: {message}")]
        return [Verdict(failure=Failure(kind="run_failed", message=message))]

    def _schedule(self, paths: Sequence[Path], wanted: Sequence[Sizes] = ()) -> Schedule:
        narrowed = [node for each in self._narrowing.witnesses for node in each.nodes]
        return Schedule(self._shard, self._model, self._shapes, paths, self._threads, wanted, narrowed)

    def _forced(
        self, paths: list[Path], build: Builder, sandbox: Sandbox
    ) -> tuple[Failure | None, list[Path]]:
        probe = Probe(self._shard, self._model, element_types(self._model, self._shapes), paths)
        load = build(probe.shard)
        if isinstance(load, Failure):
            # That IREE refuses the probe says nothing against the shard. A time-out must not be remembered.
            return (None if load.is_verdict else load), paths
        verdict, unseen = self._examined(
            lambda: ForcedSchedule(probe, *open_shard(probe.shard), paths, self._threads),
            load,
            _EXACT,
            paths,
            sandbox,
        )
        if failure := verdict.failure:
            # Its inputs would not fit the shard's own code.
            message = f"with a condition forced, {failure.message}"
            return failure.model_copy(update={"message": message, "reproducer": {}}), paths
        return None, unseen

    def _examined(
        self,
        schedule: Callable[[], Schedule],
        load: Loader,
        narrowing: Narrowing,
        paths: Sequence[Path],
        sandbox: Sandbox,
    ) -> tuple[Verdict, list[Path]]:
        """Runs the trials in a child process. Also returns the paths that they did not show."""
        # Shared with the child, so that a crash can be laid at the right door, and at the right trial.
        shared = np.frombuffer(mmap.mmap(-1, 8 * (2 + len(paths))), np.int64)
        examination = Examination(schedule, load, shared[:2], narrowing)

        def examine() -> bytes:
            def note(unseen: Sequence[Path]) -> None:
                shared[2:] = [path not in unseen for path in paths]

            return examination.verdict(note).pack()

        ended = sandbox.call(examine, _is_refusal)
        unseen = [path for path, is_seen in zip(paths, shared[2:], strict=True) if not is_seen]
        if ended.trouble is None:
            return Verdict.unpack(ended.value), unseen
        message = ended.output.strip()[:1000]
        if ended.trouble not in ("refused", "crashed"):
            return Verdict(failure=Failure(kind=ended.trouble, message=message)), unseen
        if examination.stage is CheckStage.PASSED:
            return Verdict(), unseen
        if examination.stage is CheckStage.IN_REFERENCE:
            return Verdict(unchecked=f"no reference result: {message}"), unseen
        replayed = sandbox.call(lambda: examination.crash(message).pack(), _is_refusal)
        failure = Failure(kind="run_failed", message=message)
        return Verdict(failure=failure if replayed.trouble else Failure.unpack(replayed.value)), unseen


def _is_refusal(error: BaseException) -> bool:
    """Any other exception is the farm's own bug."""
    return isinstance(error, OnnxRuntimeError)
