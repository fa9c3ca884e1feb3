"""A model as a worker sees it: the graph, and only those tensors that the driver has lent on request."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from farm_runtime.errors import UsageError


class Unlent(BaseException):
    """Planning needs tensors that it lacks. No pass may catch this, so it is no `Exception`."""

    def __init__(self, numbers: set[int]) -> None:
        self.numbers = tuple(sorted(numbers))


class WeightNeeded(BaseException):
    """Planning has to read a weight, which only the driver may."""


@dataclass
class LentOutline:
    graph: bytes
    lengths: tuple[int, ...]
    likenesses: dict[int, int]
    contents: dict[int, bytes]
    name: str = "the model"
    _missing: set[int] | None = None

    def length(self, number: int) -> int:
        return self.lengths[number]

    def likeness(self, number: int) -> int:
        return self.likenesses[number]

    def content(self, number: int, *, is_weight: bool) -> bytes:
        if is_weight:
            raise WeightNeeded
        if number in self.contents:
            return self.contents[number]
        if self._missing is None:
            raise Unlent({number})
        self._missing.add(number)
        # A stand-in, so that one request can name all that the step lacks. Unlike scalars stay unlike.
        length = self.lengths[number]
        return (self.likenesses.get(number, 0) % (1 << 8 * min(length, 8))).to_bytes(length, "little")

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        missing = self._missing = set()
        try:
            yield
        finally:
            self._missing = None
            if missing:
                raise Unlent(missing)

    def damaged(self, cause: str) -> UsageError:
        return UsageError(cause)
