"""Which nodes can run a target's code. Each node is asked once, and only when a build needs to know."""

import asyncio
from collections.abc import Awaitable, Callable

from farm.dispatch.dispatcher import Dispatcher
from farm.scheduling import Node
from farm_runtime.bundle.target import Target
from workers.tasks.probe_task import why_not_runnable_here

_PATIENCE_SECONDS = 60


class Abilities:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._answers: dict[tuple[str, tuple[str, ...]], asyncio.Future[bool]] = {}
        self._doubted: set[tuple[str, ...]] = set()

    async def runs_here(self, target: Target) -> bool:
        """On the driver's machine."""

        async def probe() -> bool:
            return not await asyncio.to_thread(why_not_runnable_here, target)

        return await self._once("", target, probe)

    async def runs_somewhere(self, target: Target) -> bool:
        """A CPU like the driver's is taken to be there, so that a Ray cluster of like machines is never asked."""
        if self._dispatcher.is_private:
            return await self.runs_here(target)
        return (target.is_cpu and await self.runs_here(target)) or bool(await self.nodes_for(target))

    async def nodes_for(self, target: Target) -> list[Node]:
        nodes = await self._dispatcher.nodes()
        if self._dispatcher.is_private:
            return nodes if await self.runs_here(target) else []
        self._doubted.add(target.flags)
        answers = [self._ask(node, target) for node in nodes]
        able = [node for node, answer in zip(nodes, answers, strict=True) if await answer]
        return [node for node in able if node.id in self._dispatcher.present]

    async def limits_for(self, target: Target) -> frozenset[str]:
        """For `Work.nodes`. It sets no limit if all nodes can run the target, or none can."""
        able = await self.nodes_for(target)
        return frozenset(node.id for node in able if len(able) < len(self._dispatcher.present))

    def is_in_doubt(self, target: Target) -> bool:
        """Whether there has been cause to ask the nodes."""
        return target.flags in self._doubted

    def _ask(self, node: Node, target: Target) -> Awaitable[bool]:
        async def probe() -> bool:
            asked = self._dispatcher.ask(node, "probe", target.pack())
            await asyncio.wait([asked], timeout=_PATIENCE_SECONDS)
            return asked.done() and asked.result().answer == b""

        return self._once(node.id, target, probe)

    def _once(self, node: str, target: Target, probe: Callable[[], Awaitable[bool]]) -> Awaitable[bool]:
        if (node, target.flags) not in self._answers:
            self._answers[node, target.flags] = asyncio.ensure_future(probe())
        return asyncio.shield(self._answers[node, target.flags])
