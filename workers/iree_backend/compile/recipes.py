"""The flags that shards are compiled with: a ladder from fast to gentle, and the candidates for tuning."""

from collections.abc import Collection, Sequence

from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.target import Target
from passes.ops import RECORDS
from passes.ops.record.op import PRODUCT_COST
from workers.iree_backend.kernels.cpus import cpu_for
from workers.messages.requests import Recipe

CAUTIOUS, KERNELS = "cautious", "kernels"

_HEAVY = {op.rpartition("::")[2] for op, record in RECORDS.items() if record.cost >= PRODUCT_COST}
"""A shard with none of these has too little to gain from kernels of our own, or from other flags."""

_ALWAYS = (
    # By default IREE computes doubles as floats, without a word.
    "--iree-input-demote-f64-to-f32=false",
    # A direct command buffer cannot be recorded before the cluster that makes its inputs has run.
    "--iree-hal-force-indirect-command-buffers",
    # It runs a second compiler inside the first. Constants are computed when the module loads instead.
    "--iree-opt-const-eval=false",
)
_CPU = (
    "--iree-llvmcpu-debug-symbols=false",
    # The runtime's threads have stacks of 128 KiB, and this must be a power of two that leaves room for spills.
    f"--iree-llvmcpu-stack-allocation-limit={64 << 10}",
)
_DATA_TILING = ("--iree-global-opt-data-tiling",)
"""Of IREE's ways to tile data, the one that takes attention with a mask and dynamic dims."""
_LARGE_TILES = (f"--iree-llvmcpu-matmul-tile-bytes={4 << 20}",)
"""Rereads a product's operands less, but leaves fewer tiles to spread over the cores, so only timing can choose it."""
_CAUTIOUS = ("--iree-torch-use-strict-symbolic-shapes=false", "--iree-opt-const-expr-hoisting=false")
_IM2COL = ("--iree-global-opt-use-im2col-for-convs",)


def ladder(
    target: Target,
    ops: Collection[str] = (),
    *,
    data_tiling: bool,
    extra: tuple[str, ...],
    precision: Precision = "exact",
) -> list[Recipe]:
    """For a shard with these ops. Each rung is tried if the one before fails.

    Rungs of one name do the same on every target, so one of them can be checked in the place of another.
    """
    base = _base(target)
    rungs = {"default": base, CAUTIOUS: (*base, *_CAUTIOUS)}
    if target.is_cpu and data_tiling:
        rungs = {"data-tiling": (*base, *_DATA_TILING, *_IM2COL), **rungs}
    recipes = [Recipe(name=name, flags=(*flags, *extra)) for name, flags in rungs.items()]
    if data_tiling and cpu_for(target.architecture, target.features) and not _HEAVY.isdisjoint(ops):
        recipes.insert(0, recipes[0].model_copy(update={"name": KERNELS, "kernels": True}))
    return recipes if precision == "exact" else _with_narrowing(recipes, precision)


def candidates(
    target: Target, ops: Collection[str], *, data_tiling: bool, extra: tuple[str, ...]
) -> list[Recipe]:
    """The flags worth timing on a shard whose products are IREE's own, since none of the farm's kernels fits them."""
    if not (target.is_cpu and data_tiling) or _HEAVY.isdisjoint(ops):
        return []
    settings = {"default": (), "large-tiles": (*_DATA_TILING, *_LARGE_TILES, *_IM2COL)}
    return [Recipe(name=name, flags=(*_base(target), *flags, *extra)) for name, flags in settings.items()]


def has_bfloats(target: Target) -> bool:
    cpu = cpu_for(target.architecture, target.features)
    return cpu is not None and cpu.bfloats is not None


def _with_narrowing(rungs: Sequence[Recipe], precision: Precision) -> list[Recipe]:
    """Only the farm's own kernels can narrow. If that fails the check, the exact ones come next.

    A CPU without bfloat16 gets the same numbers by plain operations, so it can stand in for one that has it.
    """
    narrowing = (
        rung.model_copy(update={"name": f"{rung.name}-{precision}", "precision": precision})
        for rung in rungs
        if rung.kernels
    )
    return [*narrowing, *rungs]


def _base(target: Target) -> tuple[str, ...]:
    return (*_ALWAYS, *(_CPU if target.is_cpu else ()))
