"""What a user can say about clusters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_USUAL_LIMIT = 500


@dataclass(frozen=True)
class ClusteringOptions:
    """Patterns are globs on a node's name or op type. Sizes leave out Constant and Identity."""

    min_cluster_size: int = 4
    max_cluster_size: int | None = None
    fuel: int | None = None
    force: tuple[str, ...] = ()
    opt_out: tuple[str, ...] = ()
    scopes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    find_repeats: bool = True

    def __post_init__(self) -> None:
        if self.max_cluster_size is not None and self.max_cluster_size < 1:
            raise ValueError(f"max_cluster_size must be at least 1, not {self.max_cluster_size}")
        if self.fuel is not None and self.fuel < 0:
            raise ValueError(f"fuel must be at least 0, not {self.fuel}")

    @property
    def largest(self) -> int:
        return self.max_cluster_size or _USUAL_LIMIT
