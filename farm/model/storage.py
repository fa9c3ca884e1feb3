"""The ways in which a model's files hold a tensor. Each gives its elements as ONNX's `raw_data` has them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm_runtime.errors import FarmError, UsageError

_CHUNK = 1 << 20
_LONGEST_VARINT = 10
_TILE = 128
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Held:
    """In memory, because it is small or was stored in pieces."""

    content: bytes

    @property
    def length(self) -> int:
        return len(self.content)

    def chunks(self) -> Iterator[bytes]:
        yield self.content


@dataclass(frozen=True)
class Extent:
    """A run of a file's bytes."""

    path: Path
    offset: int
    length: int

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        wanted = min(self.length - start, self.length if length is None else length)
        file = os.open(self.path, os.O_RDONLY)  # A file object costs more than a short read does.
        try:
            return os.pread(file, wanted, self.offset + start)
        finally:
            os.close(file)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.length, _CHUNK):
            chunk = self.read(start, _CHUNK)
            if len(chunk) < min(_CHUNK, self.length - start):
                raise FarmError(f"{self.path} was cut short during the build")
            yield chunk


@dataclass(frozen=True)
class Varints:
    """Protobuf's integers of varying length, as in `int32_data`. Each gives its lowest `width` bytes."""

    packed: Extent
    width: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        import numpy as np

        rest, done = b"", 0
        for chunk in self.packed.chunks():
            stored = np.frombuffer(rest + chunk, np.uint8)
            ends = np.flatnonzero(stored < 0x80) + 1
            sizes = np.diff(ends, prepend=0)
            rest = stored[sizes.sum() :].tobytes()
            done += len(ends) * self.width
            if max(len(rest), sizes.max(initial=0)) > _LONGEST_VARINT or done > self.length:
                raise self._damaged()
            numbers = np.zeros(len(ends), np.uint64)
            for place in range(min(sizes.max(initial=0), 8 * self.width // 7 + 1)):
                bits = stored.take(ends - sizes + place, mode="clip") & 0x7F
                numbers |= (bits * (sizes > place)).astype(np.uint64) << np.uint64(7 * place)
            yield numbers.astype(f"<u{self.width}").tobytes()
        if rest or done < self.length:
            raise self._damaged()

    def _damaged(self) -> UsageError:
        return UsageError(
            f"{self.packed.path}: not an ONNX model, or a damaged one: the tensor at byte"
            f" {self.packed.offset} does not hold the {self.length // self.width} numbers that its shape needs"
        )


@dataclass(frozen=True)
class Sparse:
    """Zeros, but for `values` of `width` bytes each at `places`, which are int64 and in rising order."""

    values: bytes
    places: bytes
    width: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        import numpy as np

        values = np.frombuffer(self.values, np.uint8).reshape(-1, self.width)
        places, count = np.frombuffer(self.places, np.int64), self.length // self.width
        for start in range(0, count, _CHUNK):
            dense = np.zeros((min(_CHUNK, count - start), self.width), np.uint8)
            inside = slice(*places.searchsorted([start, start + len(dense)]))
            dense[places[inside] - start] = values[inside]
            yield dense.tobytes()


@dataclass(frozen=True)
class Rearranged:
    """Runs of numbers, joined and converted. Types are NumPy's, and `<u2` stands for bfloat16."""

    runs: tuple[tuple[Extent, str], ...]
    dtype: str
    transposed_width: int
    """If not 0, the runs are rows of this width, and their transpose is given."""
    added: float

    @property
    def length(self) -> int:
        return sum(run.length // int(dtype[2:]) for run, dtype in self.runs) * int(self.dtype[2:])

    def chunks(self) -> Iterator[bytes]:
        import numpy as np

        if not (width := self.transposed_width):
            for run, dtype in self.runs:
                yield from (self._converted(np.frombuffer(each, dtype)).tobytes() for each in run.chunks())
            return
        matrices = [
            np.asarray(
                np.memmap(run.path, dtype, "r", run.offset, (run.length // int(dtype[2:]) // width, width))
            )
            for run, dtype in self.runs
        ]
        bands = [each[top : top + _TILE] for each in matrices for top in range(0, len(each), _TILE)]
        for left in range(0, width, _TILE):
            # Each tile is gathered first, so that it is transposed within the CPU's cache.
            rows, done = np.empty((min(_TILE, width - left), sum(map(len, bands))), self.dtype), 0
            for band in bands:
                rows[:, done : done + len(band)] = self._converted(band[:, left : left + _TILE]).T
                done += len(band)
            yield rows.tobytes()

    def _converted(self, numbers: Any) -> Any:
        import numpy as np

        if numbers.dtype == "<u2":
            numbers = np.left_shift(numbers, 16, dtype="<u4").view("<f4")
        numbers = np.ascontiguousarray(numbers, self.dtype)
        return numbers + self.added if self.added else numbers


Stored = Held | Extent | Varints | Sparse | Rearranged


def require_no_lfs_pointer(path: Path) -> None:
    if Extent(path, 0, len(_LFS_POINTER)).read() == _LFS_POINTER:
        raise UsageError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def content_of(stored: Stored) -> bytes:
    return b"".join(stored.chunks())
