"""Whether this machine can run a target's code. A driver asks it of each node, and a worker before each check."""

from farm_runtime.bundle.target import Target
from farm_runtime.engines.machine import why_not_runnable
from workers.iree_backend.compile.gpu_fitness import why_gpu_is_unfit
from workers.messages.results import Result


def why_not_runnable_here(target: Target) -> str | None:
    """It opens no GPU in this process. The first time that it finds one, it takes a second to try it."""
    return why_not_runnable(target) if target.is_cpu else why_gpu_is_unfit(target)


def run_probe(packed: bytes) -> Result:
    """The answer is the reason, and is empty if it can."""
    return Result(answer=(why_not_runnable_here(Target.unpack(packed)) or "").encode())
