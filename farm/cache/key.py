"""The name of a cache entry."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgpack

ANY_TEXT = "surrogatepass"
"""An ingredient may hold a file name that is not UTF-8."""


@dataclass(frozen=True)
class Key:
    kind: str
    ingredients: Mapping[str, str] = field(compare=False)
    """All that the entry depends on, by name. Their order does not matter."""
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        ingredients = dict(sorted(self.ingredients.items()))
        # msgpack writes each string's length before it, so no two keys have one encoding.
        digest = hashlib.sha256(msgpack.packb([self.kind, ingredients], unicode_errors=ANY_TEXT)).hexdigest()
        object.__setattr__(self, "ingredients", ingredients)
        object.__setattr__(self, "digest", digest)
