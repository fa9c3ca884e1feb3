"""Which variants of a bundle can run here, and which of them suits a call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from farm_runtime.bundle.format import Variant, describe_variant
from farm_runtime.bundle.program import Port
from farm_runtime.engines.device import open_device, runtime_release
from farm_runtime.engines.machine import why_not_runnable
from farm_runtime.errors import InputError, UsageError, did_you_mean
from farm_runtime.serving.feeds import describe_port, why_not_pinned, why_unfit
from farm_runtime.serving.ports import name_of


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
    """Kinds of device in the manifest's order; then static before dynamic; then pinned; then the richest CPU."""
    drivers = list(dict.fromkeys(variant.target.driver for variant in variants))

    def rank(variant: Variant) -> tuple[int, ...]:
        dims = [dim for port in variant.program.inputs for dim in port.shape or ()]
        dynamic = sum(not isinstance(dim, int) for dim in dims)
        pins = len(variant.program.pins())
        return drivers.index(variant.target.driver), dynamic, -pins, -len(variant.target.features)

    return sorted(variants, key=rank)


def no_fit(variants: Sequence[Variant], feeds: Mapping[str, Any]) -> InputError:
    """Names the nearest variant, and the first dim in which the feeds differ from it."""
    if len(variants) == 1:
        return InputError(str(why_unfit(variants[0].program, feeds)))
    if not (matching := [each for each in variants if not why_not_pinned(each.program, feeds)]):
        pins = dict.fromkeys(describe_variant("", {}, each.program.pins()).strip() for each in variants)
        cause = why_not_pinned(variants[0].program, feeds)
        return InputError(f"no variant fits: in the first, {cause}. The bundle has {'; '.join(pins)}")
    variants = matching
    obstacles = list(map(why_not_here, variants))

    def distance(number: int) -> tuple[bool, bool, int, int]:
        program = variants[number].program
        gaps = [gap for port in program.inputs for _, gap in _differences(port, feeds)]
        return why_unfit(program, feeds) is not None, obstacles[number] is not None, len(gaps), sum(gaps)

    number = min(range(len(variants)), key=distance)
    nearest, cause = variants[number], why_unfit(variants[number].program, feeds)
    if cause is None:
        return InputError(f"no variant fits on this machine: {nearest} would, but {obstacles[number]}")
    for place, port in enumerate(nearest.program.inputs):
        for axis, _ in _differences(port, feeds)[:1]:
            shape = feeds[port.name].shape
            head = f'no variant fits "{port.name}" {list(shape)}'
            return InputError(
                f"{head}. The nearest of {len(variants)} is {nearest}, which takes {describe_port(port)}: "
                + (
                    f"the rank is {len(shape)}"
                    if axis is None
                    else _misfit(variants, place, axis, shape[axis])
                )
            )
    return InputError(f"no variant fits: {cause}")


def _differences(port: Port, feeds: Mapping[str, Any]) -> list[tuple[int | None, int]]:
    """Each axis that differs, or None for the rank, and by how much."""
    shape = getattr(feeds.get(port.name), "shape", None)
    if shape is None or port.shape is None:
        return []
    if len(shape) != len(port.shape):
        return [(None, 0)]
    pairs = enumerate(zip(port.shape, shape, strict=True))
    return [(axis, abs(dim - size)) for axis, (dim, size) in pairs if isinstance(dim, int) and dim != size]


def _misfit(variants: Sequence[Variant], place: int, axis: int, size: int) -> str:
    dims = [dict(enumerate(variant.program.inputs[place].shape or ())).get(axis) for variant in variants]
    return f"{name_of(dims, variants) or f'dim {axis}'} is {size}"


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]
