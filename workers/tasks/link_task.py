"""One task on a worker: join a variant's pieces into its module."""

from passes.timer import PassTimer
from workers import backend
from workers.host.isolation import Sandbox
from workers.messages.linking import LinkRequest
from workers.messages.requests import Limits
from workers.messages.results import Result
from workers.tasks.core_usage import Meter


def run_link(packed: bytes, memory_cap: int) -> Result:
    sandbox, timer = Sandbox(Limits(memory_bytes=memory_cap)), PassTimer()
    meter = Meter(sandbox, 1)
    with timer.timed("link"):
        ended = sandbox.call(lambda: backend.link(LinkRequest.unpack(packed)))
    return Result(
        answer=None if ended.trouble else ended.value, pass_times=timer.seconds, usage=meter.usage()
    )
