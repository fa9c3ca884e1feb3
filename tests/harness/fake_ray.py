"""Takes Ray's place behind the dispatcher. All else in a build is real."""

import asyncio
import contextlib
from unittest import mock


class LostError(Exception):
    """Raised by a worker to have its task reported as lost."""


class FakeRay:
    """Speaks the relay's protocol. `serve(payload, node)` is awaited for each task, and gives its answer."""

    def __init__(self, serve, tell=None, **cores_by_node):
        """`tell(self, node, parts)` takes what the driver says to the jobs on a node."""
        self._tell = tell or (lambda ray, node, _: ray.say(cut=node, reason="this worker runs no jobs"))
        self._serve, self.nodes = serve, cores_by_node or {"here": 1}
        self._running, self._outbox = {}, None
        self.cancelled, self.backlogs, self.closed = [], [], False

    @contextlib.contextmanager
    def in_place(self):
        """Any dispatcher in this process now connects to this."""
        with mock.patch("farm.dispatch.dispatcher.Connection", self._connect):
            yield self

    def _connect(self, *_, **__):
        self._outbox, self.closed = asyncio.Queue(), False
        self.set_nodes(**self.nodes)
        return self

    def set_nodes(self, **cores_by_node):
        self.nodes = cores_by_node
        self.survey()

    def survey(self, waiting=(), **taken_by_node):
        nodes = [
            {"id": name, "host": name, "cores": cores, "taken": taken_by_node.get(name, 0)}
            for name, cores in self.nodes.items()
        ]
        self.say(nodes=nodes, waiting=waiting)

    def say(self, **message):
        self._outbox.put_nowait(message)

    def start_private_ray(self):
        pass

    async def messages(self):
        while True:
            yield await self._outbox.get()

    def send(self, **message):
        if "run" in message:
            self._running[message["run"]] = asyncio.create_task(self._run(**message))
        elif "tell" in message:
            self._tell(self, message["tell"], message["parts"])
        elif "cancel" in message:
            self.cancelled.append(message["cancel"])
            self._running[message["cancel"]].cancel()
        elif "backlog" in message:
            self.backlogs.append(message["backlog"])

    async def _run(self, run, node, payload, is_free=False):
        try:
            self.say(done=run, payload=await self._serve(payload, node))
        except LostError as lost:
            self.say(lost=run, reason=str(lost))
        except Exception as error:
            self.say(fatal=f"the test's worker raised {error!r}")

    async def close(self):
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        self._running, self.closed = {}, True
