"""What the analysis answers, besides expressions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unknown:
    """No sound answer exists, and why."""

    reason: str


@dataclass(frozen=True)
class Facts:
    """What is known of a tensor at a shard's boundary, as printed expressions."""

    dtype: int
    shape: tuple[str, ...]
    value: tuple[str, ...] | None = None


class ShapeError(ValueError):
    """A node that always runs has operands that cannot fit it."""
