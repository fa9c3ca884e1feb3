"""Streams a model's weights into a bundle's archive. The kernel copies them; the driver never holds one."""

import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from farm.model.skeleton import Extent
from farm.planning.plan import Constant
from farm_runtime.bundle.format import Parameter
from farm_runtime.bundle.parameters import ArchiveLayout
from farm_runtime.errors import FarmError

_CHUNK = 32 << 20
_SAMPLE = 256
_SMALLEST_WORTH_SHARING = 1 << 16


class WeightArchive:
    def __init__(self, extents: Sequence[Extent]) -> None:
        self._layout = ArchiveLayout()
        self._extents = extents
        first = _first_equal(extents)
        self._distinct = {extent: self._layout.reserve(extent.length) for extent in dict.fromkeys(first)}
        self._offsets = [self._distinct[extent] for extent in first]
        self._rest: list[tuple[int, bytes]] = []
        self.length = 0

    def copy_weights(self, path: Path, cancelled: threading.Event) -> None:
        """Needs no plan, so it runs while the shards compile."""
        with path.open("wb", buffering=0) as archive:
            for extent, offset in self._distinct.items():
                archive.seek(offset)
                with extent.path.open("rb", buffering=0) as source:
                    done = 0
                    while done < extent.length and not cancelled.is_set():
                        count = min(_CHUNK, extent.length - done)
                        sent = os.sendfile(archive.fileno(), source.fileno(), extent.offset + done, count)
                        if not sent:
                            raise FarmError(f"{extent.path} was cut short during the build")
                        done += sent

    def lay_out(self, constants: Sequence[Constant]) -> tuple[Parameter, ...]:
        """Makes `constants` the archive's parameters, in that order."""
        places = []
        for constant in constants:
            if constant.weight is None:
                places.append((self._layout.reserve(len(constant.data)), len(constant.data)))
                self._rest.append((places[-1][0], constant.data))
            else:
                places.append((self._offsets[constant.weight], self._extents[constant.weight].length))
        self._rest += self._layout.index(places)
        self.length = max(offset + len(part) for offset, part in self._rest)
        return tuple(
            Parameter(offset=offset, length=length, dtype=constant.dtype, shape=constant.shape)
            for constant, (offset, length) in zip(constants, places, strict=True)
        )

    def write_rest(self, path: Path) -> None:
        with path.open("r+b") as archive:
            for offset, part in self._rest:
                archive.seek(offset)
                archive.write(part)


def _first_equal(extents: Sequence[Extent]) -> list[Extent]:
    """Maps tied weights that were saved twice to one. Only those that look alike are read in full."""
    alike: dict[tuple[int, bytes], list[Extent]] = {}
    for extent in dict.fromkeys(extents):
        if extent.length >= _SMALLEST_WORTH_SHARING:
            alike.setdefault((extent.length, extent.read(extent.length // 3, _SAMPLE)), []).append(extent)
    first: dict[Extent, Extent] = {}
    for group in alike.values():
        by_content: dict[bytes, Extent] = {}
        for extent in group if len(group) > 1 else ():
            first[extent] = by_content.setdefault(_content_digest(extent), extent)
    return [first.get(extent, extent) for extent in extents]


def _content_digest(extent: Extent) -> bytes:
    digest = hashlib.sha256()
    for start in range(0, extent.length, _CHUNK):
        digest.update(extent.read(start, _CHUNK))
    return digest.digest()
