"""The canonical form of clusters: equal computations become one shard, with one digest."""

from passes.shards.encapsulation import Shard, Use, encapsulate

__all__ = ["Shard", "Use", "encapsulate"]
