"""Drives the ladder or the bisection alone, on a real cache and dispatcher, with a fake worker."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
import pytest

from farm.cache import Cache
from farm.compiling.driver_context import DriverContext
from farm.compiling.tasks import Tasks
from farm.dispatch.dispatcher import Dispatcher
from farm.events import Notice
from farm.manifest import Job
from farm.manifest.options import Options
from passes.shapes import ShapeAnalysis
from tests.harness.building import parse
from tests.harness.fake_worker import FakeWorker


def analysed(text):
    model = ir.from_proto(parse(text))
    return model, ShapeAnalysis(model)


@dataclass
class Scripted:
    """Each `run` is a build of its own, on one cache. The fields tell of the last."""

    cache: Path
    requests: list = field(default_factory=list)
    events: list = field(default_factory=list)

    @property
    def warnings(self):
        return [event.message for event in self.events if isinstance(event, Notice) and event.is_warning]

    def run(self, work, script, *, compiling=True, slots=1, tunable=lambda request: {}, **options):
        """`work(tasks)` is awaited."""
        worker, self.events = FakeWorker(script, tunable), []
        self.requests = worker.requests

        async def build():
            dispatcher = Dispatcher(None, None, self.events.append)
            context = DriverContext(
                Cache(self.cache, warn=pytest.fail), dispatcher, self.events.append, compiling=compiling
            )
            dispatcher.open_job("job")
            try:
                return await work(
                    Tasks(context, Job("job", "/model.onnx", ({},), {}, (), Options(**options), ()))
                )
            finally:
                await context.close()

        with worker.in_place(slots):
            return asyncio.run(build())
