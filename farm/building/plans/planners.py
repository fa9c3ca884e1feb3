"""The two places where a variant can be planned: a thread of the driver, and the workers. Both give the same plan."""

import uuid
import zlib
from collections.abc import Mapping

from farm.compiling.context import BuildContext
from farm.manifest import Job
from farm.model.skeleton import Skeleton
from farm_runtime.bundle.target import Target
from workers.planning.plan import Plan
from workers.planning.planner import Planner
from workers.planning.protocol.failures import PlanningRunner
from workers.planning.protocol.messages import (
    Outcome,
    PlanAnswer,
    PlanOrder,
    PlanRequest,
    WantedContents,
    WantedShards,
)


class DriverPlanner:
    is_cheap_to_step = True

    def __init__(self, context: BuildContext, skeleton: Skeleton, order: PlanOrder) -> None:
        self._context, self._runner = context, PlanningRunner(dumping=order.dump)
        self._outcomes: dict[str, Outcome] = {}
        self._steps = Planner(skeleton, order, self._outcomes, self._runner).steps()

    async def step(self, outcomes: Mapping[str, Outcome]) -> WantedShards | Plan:
        self._outcomes |= outcomes
        reached = await self._context.step("plan", self._steps.__next__)
        assert not isinstance(reached, WantedContents)
        if isinstance(reached, Plan):
            self._context.ledger.passes.merge(self._runner.timer.seconds)
        return reached


class WorkerPlanner:
    """A worker gets the graph, and of its tensors only those that it shows to be no weights."""

    is_cheap_to_step = False

    def __init__(
        self, context: BuildContext, job: Job, skeleton: Skeleton, order: PlanOrder, target: Target
    ) -> None:
        self._context, self._job, self._skeleton, self._target = context, job, skeleton, target
        self._request = PlanRequest(
            name=uuid.uuid4().hex,
            order=order,
            graph=zlib.compress(skeleton.graph, 1),
            lengths=tuple(tensor.length for tensor in skeleton.weights),
            likenesses=skeleton.likenesses,
            contents={},
            outcomes={},
        )

    async def step(self, outcomes: Mapping[str, Outcome]) -> WantedShards | Plan | None:
        """None if only the driver can go on."""
        request = self._request
        request.outcomes.update(outcomes)
        while packed := await self._context.shards.errand(self._job, self._target, "plan", request.pack()):
            answer = PlanAnswer.unpack(packed)
            if answer.contents is None:
                return answer.shards or answer.plan
            for number in answer.contents.numbers:
                request.contents[number] = self._skeleton.content(number, is_weight=False)
        return None
