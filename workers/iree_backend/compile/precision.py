"""The rung that `precision=bf16` adds to a ladder."""

from collections.abc import Sequence

from farm_runtime.bundle.target import Target
from workers.iree_backend.kernels.cpus import cpu_for
from workers.messages.requests import Recipe


def has_bfloats(target: Target) -> bool:
    cpu = cpu_for(target.architecture, target.features)
    return cpu is not None and cpu.bfloats is not None


def with_narrowing(rungs: Sequence[Recipe]) -> list[Recipe]:
    """Only the farm's own kernels can narrow. If that fails the check, the exact ones come next.

    A CPU without bfloat16 gets the same numbers by plain operations, so it can stand in for one that has it.
    """
    narrowing = (
        rung.model_copy(update={"name": f"{rung.name}-bf16", "precision": "bf16"})
        for rung in rungs
        if rung.kernels
    )
    return [*narrowing, *rungs]
