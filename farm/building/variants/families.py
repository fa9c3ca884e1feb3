"""Finds the variants of a job that differ only in the sizes of some dims."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from farm.manifest import Job, Pins


@dataclass(frozen=True)
class VariantFamily:
    members: Mapping[int, Mapping[str, int]]
    """The dims of each, by its place among the job's bindings."""
    pins: Pins
    is_padded: bool = False
    """Then a session cuts each call to its real tokens, so every size varies."""

    @property
    def varying(self) -> tuple[str, ...]:
        first, *others = self.members.values()
        return tuple(
            name
            for name, size in first.items()
            if (self.is_padded and size) or any(dims[name] != size for dims in others)
        )

    @property
    def common(self) -> dict[str, int]:
        first, varying = next(iter(self.members.values())), self.varying
        return {name: size for name, size in first.items() if name not in varying}


@dataclass(frozen=True)
class NeedsStatic:
    """A member that cannot use its family's code."""

    why: str


def families_of(job: Job) -> list[VariantFamily]:
    """Every binding is in one. A size of 0 sets a variant apart, because binding it removes whole computations."""
    alike: dict[Hashable, list[int]] = {}
    for place, (dims, pins) in enumerate(zip(job.bindings, job.pins, strict=True)):
        bound = frozenset((name, size == 0) for name, size in dims.items())
        pinned = frozenset((name, repr(value)) for name, value in pins.items())  # -0.0 is not 0.0.
        alike.setdefault((bound, pinned), []).append(place)
    return [
        VariantFamily(
            {place: job.bindings[place] for place in places}, job.pins[places[0]], bool(job.padding)
        )
        for places in alike.values()
    ]
