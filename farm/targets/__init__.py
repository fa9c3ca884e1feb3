"""From a target's short name to the flags that mean the same on every machine."""

from farm.targets.catalogue import canonical_name, known_targets
from farm.targets.resolve import baseline_target, resolve_target

__all__ = ["baseline_target", "canonical_name", "known_targets", "resolve_target"]
