"""Gives a job the ONNX model of a checkpoint: with the graph from the cache, or else from the exporter."""

import contextlib
import threading

from farm.checkpoints.exporting import ExportAnswer, Exporting, ExportMemoryError, ExportRequest
from farm.checkpoints.graph import ExportedGraph, ExportedSource
from farm.compiling.context import BuildContext
from farm.compiling.memo import Lookup
from farm.events import Notice
from farm.manifest import Job
from farm.model.source import Source
from farm.reporting.report import ExportReport


async def exported(
    context: BuildContext, job: Job, source: Source, held: contextlib.ExitStack
) -> tuple[ExportedSource, ExportReport]:
    """Its files last as long as `held`."""
    request, error = ExportRequest.model_validate(job.options, from_attributes=True), None
    exporting = await context.step("read", lambda: Exporting(source, request))
    held.callback(exporting.discard)

    async def export() -> ExportedGraph:
        nonlocal error
        context.listener(Notice(f"{job.name}: exporting {source.name} to ONNX"))
        answer = await _within_limits(context, job, exporting)
        error = answer.relative_error
        for graph in answer.graphs[1:] if context.compiling else ():
            await context.memo.write(exporting.key(graph.checkpoint), graph)
        return answer.graphs[0]

    key = await context.step("read", exporting.key)
    graph = await context.memo.one(Lookup(key, ExportedGraph, lambda graph: bool(graph.model)), export)
    report = ExportReport(exporter=graph.exporter, is_traced=bool(graph.model), relative_error=error)
    return await context.step("read", lambda: exporting.source(graph)), report


async def _within_limits(context: BuildContext, job: Job, exporting: Exporting) -> ExportAnswer:
    """An export that outgrows its slot's share of the memory, or is likely to, gets a machine to itself."""
    may_grow, stop = job.options.shard_memory_limit is None, threading.Event()
    try:
        async with context.sandbox(job, stop, alone=False) as sandbox:
            if not may_grow or exporting.likely_bytes < (sandbox.limits.memory_bytes or 0):
                with contextlib.suppress(*[ExportMemoryError] * may_grow):
                    return await context.step("export", lambda: exporting.run(sandbox))
        async with context.sandbox(job, stop, alone=True) as sandbox:
            return await context.step("export", lambda: exporting.run(sandbox))
    finally:
        stop.set()
