"""Sends a worker something that the driver could do itself, a step of planning or a link, and records it."""

import uuid
from typing import Literal

from farm.compiling.context import BuildContext
from farm.dispatch.dispatcher import Work
from farm.manifest import Job
from farm.reporting.report import CoreRecord
from farm_runtime.bundle.target import Target
from farm_runtime.errors import FarmError

_ESTIMATED_SECONDS = 0.2
_MOST_SECONDS = 1800


async def run_errand(
    context: BuildContext, job: Job, target: Target, task: Literal["plan", "link"], request: bytes
) -> bytes | None:
    """None if the workers could not do it. The driver then does, and meets whatever error there is."""
    work = Work(
        name=uuid.uuid4().hex,
        label=f"{task} {job.name} ({target.name})",
        request=request,
        cost=_ESTIMATED_SECONDS,
        seconds=_MOST_SECONDS,
        is_urgent=True,
        kind=task,
    )
    try:
        done = await context.dispatcher.run(job.name, work)
    except FarmError:
        return None
    result = done.result
    assert result.usage is not None
    record = CoreRecord(
        job=job.name,
        shard="",
        target=target.name,
        recipe="",
        task=task,
        slot=done.slot,
        **dict(result.usage),
        pass_times=result.pass_times,
    )
    context.ledger.add(record, {}, job.options.record_core)
    return result.answer
