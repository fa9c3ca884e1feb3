"""Turns a short name, or a user's own IREE flags, into a Target."""

from collections.abc import Mapping, Sequence

from farm.targets.catalogue import CPUS, GPUS, canonical_name, known_targets
from farm_runtime.bundle.target import Target
from farm_runtime.engines import machine
from farm_runtime.errors import UsageError, did_you_mean
from workers import backend


def resolve_target(name: str, custom: Mapping[str, Sequence[str]] = {}) -> Target:
    """`custom` holds the user's own targets: IREE flags by name. The result has the listed name."""
    try:
        for own_name, flags in custom.items():
            if own_name.lower() == name.lower():
                return backend.custom_target(own_name, flags)
        listed = canonical_name(name)
        if listed is None:
            raise UsageError(f'unknown target "{name}"{_suggestion(name, custom)}')
        if listed == "host":
            return backend.host_target()
        if listed in GPUS:
            return backend.gpu_target(listed)
        architecture = next(architecture for architecture, named in CPUS.items() if listed in named)
        return backend.cpu_target(listed, architecture, "generic" if listed == "aarch64" else listed)
    except backend.ProbeError as error:
        raise UsageError(f'target "{name}": {error}') from error


def baseline_target() -> Target:
    """The most portable CPU of this machine's architecture."""
    return resolve_target(canonical_name(machine.host_architecture()) or "host")


def _suggestion(name: str, custom: Mapping[str, Sequence[str]]) -> str:
    if chips := [listed for listed in GPUS if listed.startswith(f"{name.lower().replace('rocm', 'hip')}-")]:
        return f"; name the architecture too: {', '.join(chips)}"
    prefix = "cuda-" if name.lower().startswith("sm") else "hip-" if name.lower().startswith("gfx") else ""
    nearest = did_you_mean(prefix + name, [*custom, *(listed for listed, _ in known_targets())])
    return nearest if nearest.endswith("?") else "; `farm targets` lists them"
