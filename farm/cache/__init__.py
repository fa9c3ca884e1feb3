"""A store of immutable entries, named by the hash of what they were made from."""

from farm.cache.cache import Cache
from farm.cache.key import Key
from farm.cache.upkeep import Pruned, Stats, Verified

__all__ = ["Cache", "Key", "Pruned", "Stats", "Verified"]
