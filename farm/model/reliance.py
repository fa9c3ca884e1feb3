"""Which of a model's tensors a plan rests on. The plan holds for any values of the others."""

import hashlib
from collections.abc import Sequence

import msgpack

from farm.model.storage import Stored, content_of
from farm_runtime.records import Record


class Reliance(Record):
    """Tensors go by their numbers in the skeleton."""

    values: tuple[int, ...] = ()
    """Those that decide a shape or are part of the code."""
    compared: tuple[int, ...] = ()
    """Scalars of which it matters only which are equal, since that decides whether they are part of the code."""

    def __or__(self, other: "Reliance") -> "Reliance":
        return Reliance(
            values=tuple(sorted({*self.values, *other.values})),
            compared=tuple(sorted({*self.compared, *other.compared})),
        )

    def fits(self, tensors: Sequence[Stored]) -> bool:
        return all(0 <= number < len(tensors) for number in (*self.values, *self.compared))

    def digest(self, tensors: Sequence[Stored]) -> str:
        first_equal: dict[bytes, int] = {}
        likeness = [first_equal.setdefault(content_of(tensors[n]), n) for n in self.compared]
        digest = hashlib.sha256(msgpack.packb([self.values, self.compared, likeness]))
        for number in self.values:
            for chunk in tensors[number].chunks():
                digest.update(chunk)
        return digest.hexdigest()
