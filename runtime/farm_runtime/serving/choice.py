"""Which variants of a bundle can run here, and which of them suits a call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from farm_runtime.bundle.format import Variant
from farm_runtime.engines.machine import why_not_runnable
from farm_runtime.errors import InputError, UsageError, did_you_mean
from farm_runtime.serving.feeds import describe_port, why_unfit


def for_target(variants: Sequence[Variant], target: str | None) -> list[Variant]:
    if target is None:
        return list(variants)
    chosen = [variant for variant in variants if variant.target.goes_by(target)]
    if not chosen:
        known = {variant.target.name for variant in variants}
        raise UsageError(f'the bundle has no variant for target "{target}"{did_you_mean(target, known)}')
    return chosen


def why_not_here(variant: Variant) -> str | None:
    """Asked before any code is loaded: a CPU's answer to a missing feature is an illegal instruction."""
    if variant.module is None:
        return None
    from farm_runtime.engines.iree_module import open_device, runtime_release

    runtime = runtime_release()
    if _release(runtime) < _release(variant.runtime):
        return f"it needs IREE's runtime {variant.runtime}, and this is {runtime}"
    if variant.target.is_cpu:
        return why_not_runnable(variant.target)
    try:
        open_device(variant.target.driver)
    except (ValueError, RuntimeError):
        return f"this machine has no {variant.target.driver} device"
    return None


def by_preference(variants: Sequence[Variant]) -> list[Variant]:
    """Kinds of device in the manifest's order; then static before dynamic; then the richest CPU."""
    drivers = list(dict.fromkeys(variant.target.driver for variant in variants))

    def rank(variant: Variant) -> tuple[int, int, int]:
        dims = [dim for port in variant.program.inputs for dim in port.shape or ()]
        dynamic = sum(not isinstance(dim, int) for dim in dims)
        return drivers.index(variant.target.driver), dynamic, -len(variant.target.features)

    return sorted(variants, key=rank)


def no_fit(variants: Sequence[Variant], feeds: Mapping[str, Any]) -> InputError:
    if len(variants) == 1:
        return InputError(str(why_unfit(variants[0].program, feeds)))
    given = ", ".join(f'"{name}" {list(getattr(array, "shape", ()))}' for name, array in feeds.items())
    lines = [
        f"  {variant}: {', '.join(map(describe_port, variant.program.inputs))}"
        + (f" (not here: {obstacle})" if (obstacle := why_not_here(variant)) else "")
        for variant in variants
    ]
    return InputError("\n".join([f"no variant fits {given}. The bundle has:", *lines]))


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]
