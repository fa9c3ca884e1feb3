"""The driver's part in a job's tasks: it sends them to workers, once each, and records them."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import Errand, ShardWork
from farm.compiling.ledger import Ledger, shard_id
from farm.compiling.memo import Lookup, Memo
from farm.dispatch.abilities import Abilities
from farm.dispatch.dispatcher import Dispatcher
from farm.dispatch.work import Done, NodesGoneError, OutOfMemoryError, Work
from farm.events import Listener, Notice
from farm.manifest import Job
from farm.reporting.report import CoreRecord
from farm_runtime.bundle.target import Target
from farm_runtime.errors import FarmError
from passes.shapes import Facts
from passes.shards import Shard
from workers.messages.requests import Request
from workers.messages.results import Compiled, Failure, Result, SetupError, Verdict

_SECONDS_TO_START = 0.8
_SECONDS_PER_NODE = 0.05
_SECONDS_PER_WEIGHT = 2e-8
_SECONDS_PER_RESULT = 4e-7
"""The check makes up each weight once, and computes and compares each element of the results several times."""
_TRIES_IF_INTERRUPTED = 2
_TIMED_STEPS = 12
"""A task has this many steps, each with the shard's time limit of its own."""
_ERRAND_SECONDS = 0.2
_MOST_ERRAND_SECONDS = 1800


def estimated_seconds(shard: Shard) -> float:
    checking = _SECONDS_PER_WEIGHT * _elements(shard.parameters) + _SECONDS_PER_RESULT * _elements(
        shard.outputs
    )
    return _SECONDS_TO_START + _SECONDS_PER_NODE * shard.nodes + checking


def _elements(tensors: Sequence[Facts | None]) -> int:
    """A dynamic dim counts as 1: it is checked at small sizes."""
    return sum(math.prod(int(dim) for dim in facts.shape if dim.isdigit()) for facts in tensors if facts)


def _failures(result: Result) -> list[Failure]:
    answers = (result.compiled, result.verdict, *result.at_sizes)
    return [each.failure for each in answers if each and each.failure]


def _could_not_run(result: Result) -> bool:
    verdicts = (result.verdict, *(each.verdict for each in result.at_sizes))
    return any(verdict and verdict.cannot_run for verdict in verdicts)


@dataclass
class Runner(ShardWork):
    memo: Memo
    dispatcher: Dispatcher
    abilities: Abilities
    ledger: Ledger
    listener: Listener
    compiling: bool
    _told: set[tuple[str, str]] = field(default_factory=set)

    async def compile(self, job: Job, key: Key, request: Request) -> Result:
        """Any node compiles. If that one cannot run the code, it is kept first, and then checked on another."""
        result = await self._compile(job, key, request, afresh=request.dump and self.compiling)
        if _could_not_run(result) and await self.abilities.nodes_for(request.target):
            checked = await self._compile(job, key, request, afresh=False)
            return result.model_copy(update={"verdict": checked.verdict})
        return result

    async def _compile(self, job: Job, key: Key, request: Request, *, afresh: bool) -> Result:
        dumps: list[tuple[str, str]] = []
        lookups: dict[str, Lookup[Any]] = {"code": Lookup(key, Compiled, lambda each: each.is_repeatable)}
        if request.check:
            lookups["verdict"] = Lookup(keys.verdict_key(key), Verdict, lambda each: each.is_repeatable)

        async def make(found: Mapping[str, Any]) -> dict[str, Any]:
            known: Compiled | None = found.get("code")
            if not self.compiling or (known and known.failure):
                return {}
            result = await self.run(job, request.model_copy(update={"code": known and known.code}))
            if result.compiled:
                self.ledger.compiled.add(shard_id(key.ingredients))
            dumps.extend(result.dumps)
            for failure in _failures(result):
                if failure.owner in ("machine", "farm"):
                    self._warn(job, request.shard, failure)
            answers = {"code": result.compiled, "verdict": result.verdict}
            return {name: answers[name] for name in lookups if answers[name]}

        # The dispatcher joins equal work itself, so that the scheduler knows of every job that waits for it.
        got = await self.memo.several(lookups, make, afresh=afresh, waits=False)
        compiled = got.get("code")
        verdict = got.get("verdict") if compiled and compiled.code else None
        return Result(compiled=compiled, verdict=verdict, dumps=tuple(dumps))

    async def run(self, job: Job, request: Request) -> Result:
        if request.rivals:
            result = await self._run(job, request, "measure")
            if result.verdict and result.verdict.failure:
                self._warn(job, request.shard, result.verdict.failure)
            return result
        for _ in range(_TRIES_IF_INTERRUPTED):
            result = await self._run(job, request, "check" if request.code else "compile")
            if not any(failure.kind == "interrupted" for failure in _failures(result)):
                break
        return result

    async def errand(self, job: Job, target: Target, task: Errand, request: bytes) -> bytes | None:
        work = Work(
            name=uuid.uuid4().hex,
            label=f"{task} {job.name} ({target.name})",
            request=request,
            cost=_ERRAND_SECONDS,
            seconds=_MOST_ERRAND_SECONDS,
            is_urgent=True,
            kind=task,
        )
        try:
            done = await self.dispatcher.run(job.name, work)
        except FarmError:
            return None
        self._record(job, done, shard="", target=target.name, recipe="", task=task)
        return done.result.answer

    def _warn(self, job: Job, shard: Shard, failure: Failure) -> None:
        """Once for each job and kind: the ladder and the bisection meet one fault many times."""
        if (job.name, failure.kind) not in self._told:
            self._told.add((job.name, failure.kind))
            message = (
                f"{job.name}: shard {shard.digest[:12]}: {failure.describe()}. It is built in another way, or"
                " else falls back to onnxruntime. This is not cached, so the next build tries again"
            )
            self.listener(Notice(message, is_warning=True))

    async def _run(
        self, job: Job, request: Request, task: Literal["compile", "check", "measure"], *, alone: bool = False
    ) -> Result:
        """A task that outgrows its slot's share of the memory runs once more, with a node to itself."""
        shard, target = request.shard, request.target
        is_choosy = task == "measure" or (task == "check" and self.abilities.is_in_doubt(target))
        nodes = await self.abilities.limits_for(target) if is_choosy else frozenset()
        settings = request.check, request.dump, request.limits, request.compiler, alone, bool(nodes)
        work = Work(
            name=f"{task} {request.key} {settings}",
            label=f"{task} {shard.digest[:8]} ({shard.nodes} nodes, {target.name}, {request.recipe.name})",
            request=request.pack(),
            cost=estimated_seconds(shard),
            seconds=request.limits.seconds * (_TIMED_STEPS + len(request.rivals) + len(request.sizes)) + 120,
            step_seconds=request.limits.seconds,
            alone=alone or task == "measure",
            nodes=nodes,
        )
        try:
            done = await self.dispatcher.run(job.name, work)
        except OutOfMemoryError as error:
            return request.failed(Failure(kind="out_of_memory", message=str(error)))
        except NodesGoneError:
            return await self._run(job, request, task, alone=alone)
        result = done.result
        if result.bad_setup:
            raise SetupError(result.bad_setup)
        if done.claim():
            code = result.compiled.code if result.compiled else request.code
            widths = [kernel.workgroups for kernel in (code.kernels if code else ()) if kernel.workgroups]
            self._record(
                job,
                done,
                shard=shard.digest,
                target=target.name,
                recipe=request.recipe.name,
                task=task,
                least_workgroups=min(widths, default=None),
                most_workgroups=max(widths, default=None),
            )
        lacked_memory = any(failure.kind == "out_of_memory" for failure in _failures(result))
        if lacked_memory and done.share < 1 and request.limits.memory_bytes is None:
            return await self._run(job, request, task, alone=True)
        is_misplaced = task == "check" and not is_choosy and _could_not_run(result)
        if is_misplaced and await self.abilities.limits_for(target):
            return await self._run(job, request, task, alone=alone)
        return result

    def _record(self, job: Job, done: Done, **subject: Any) -> None:
        result = done.result
        assert result.usage is not None
        record = CoreRecord(
            job=job.name, slot=done.slot, pass_times=result.pass_times, **dict(result.usage), **subject
        )
        self.ledger.add(record, result.compiler_times, job.options.record_core)
