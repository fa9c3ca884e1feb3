"""Turns a short name, or a user's own IREE flags, into a Target."""

import re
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
    # The name that is spelt most like a chip's is seldom one whose code that chip can run.
    if chip := re.fullmatch(r"(?:cuda\W?)?sm_?(\d{1,4})[af]?", name.lower()):
        older = [
            each for each in GPUS if each.startswith("cuda") and int(each.partition("_")[2]) <= int(chip[1])
        ]
        if older:
            return f'; choose "{older[-1]}", whose code NVIDIA\'s driver compiles for any later GPU'
    if chip or re.match(r"((hip|rocm)\W?)?gfx", name.lower()):
        return '; no listed chip\'s code runs on it, but that of "vulkan" may. `farm targets` lists them'
    nearest = did_you_mean(name, [*custom, *(listed for listed, _ in known_targets())])
    return nearest if nearest.endswith("?") else "; `farm targets` lists them"
