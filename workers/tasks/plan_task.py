"""One task on a worker: take the planning of a variant as far as the request allows."""

import zlib
from collections import OrderedDict

from passes.timer import PassTimer
from workers.host.isolation import Sandbox
from workers.host.memory import within_memory
from workers.messages.requests import Limits
from workers.messages.results import Result
from workers.planning.plan import Plan
from workers.planning.planner import Planner
from workers.planning.protocol.failures import PlanningRunner
from workers.planning.protocol.lent import LentOutline, Unlent, WeightNeeded
from workers.planning.protocol.messages import (
    Outcome,
    PlanAnswer,
    PlanRequest,
    WantedContents,
    WantedShards,
)
from workers.tasks.core_usage import Meter

_MOST_PAUSED = 4
_MOST_PAUSED_BYTES = 4 << 20
"""Of their graphs as protobuf messages. Loaded, a graph takes dozens of times as much."""


class _Progress:
    def __init__(self, request: PlanRequest) -> None:
        graph = zlib.decompress(request.graph)
        self.size, self.runner = len(graph), PlanningRunner()
        self._outline = LentOutline(graph, request.lengths, request.likenesses, {})
        self._outcomes: dict[str, Outcome] = {}
        self._steps = Planner(self._outline, request.order, self._outcomes, self.runner).steps()

    def step(self, request: PlanRequest) -> WantedContents | WantedShards | Plan:
        self._outline.contents |= request.contents
        self._outcomes |= request.outcomes
        self.runner.timer = PassTimer()
        return next(self._steps)


_paused: OrderedDict[str, _Progress] = OrderedDict()
"""If a planning's next request comes here too, it goes on. Elsewhere it starts over, and gets as far."""


def run_plan(packed: bytes, memory_cap: int) -> Result:
    meter, request = Meter(Sandbox(Limits()), 1), PlanRequest.unpack(packed)
    planning = _paused.pop(request.name, None) or _Progress(request)
    answer = _answer(planning, request, memory_cap).pack()
    return Result(answer=answer, pass_times=planning.runner.timer.seconds, usage=meter.usage())


def _answer(planning: _Progress, request: PlanRequest, memory_cap: int) -> PlanAnswer:
    try:
        with within_memory(memory_cap):
            reached = planning.step(request)
    except Unlent as unlent:
        return PlanAnswer(contents=WantedContents(numbers=unlent.numbers))
    except (WeightNeeded, Exception):  # The driver meets the same error, and knows the file to blame.
        return PlanAnswer()
    if isinstance(reached, Plan):
        return PlanAnswer(plan=reached)
    _paused[request.name] = planning
    while len(_paused) > _MOST_PAUSED or sum(each.size for each in _paused.values()) > _MOST_PAUSED_BYTES:
        _paused.popitem(last=False)
    return PlanAnswer(shards=reached) if isinstance(reached, WantedShards) else PlanAnswer(contents=reached)
