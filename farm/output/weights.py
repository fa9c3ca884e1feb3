"""Streams a model's weights into a bundle's archive. The driver never holds a large one."""

import hashlib
import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from farm.model.storage import Extent, Held, Stored, Varints, content_of
from farm.output.renaming import sync
from farm_runtime.bundle.format import Parameter
from farm_runtime.bundle.parameters import ArchiveLayout
from farm_runtime.errors import FarmError
from workers.planning.plan import Constant

_CHUNK = 32 << 20
_SAMPLE = 256
_SMALLEST_WORTH_FLUSHING = 1 << 20
_SMALLEST_WORTH_SHARING = 1 << 16


class WeightArchive:
    def __init__(self, tensors: Sequence[Stored], *, ahead: bool = True) -> None:
        """Weights are copied `ahead` of the plan, unless it may yet narrow them."""
        self._layout = ArchiveLayout()
        self._tensors = _first_equal(tensors)
        # Those in memory get a place only if a program reads them. Most are shapes.
        copied = dict.fromkeys(tensor for tensor in self._tensors if ahead and not isinstance(tensor, Held))
        self._offsets: dict[Stored, int] = {tensor: self._layout.reserve(tensor.length) for tensor in copied}
        self._rest: list[tuple[int, Iterable[bytes]]] = []
        self.length = 0

    def copy_weights(self, path: Path, cancelled: threading.Event) -> None:
        """Needs no plan, so it runs while the shards compile."""
        with path.open("wb", buffering=0) as archive:
            for file, runs in _runs(self._offsets).items():
                with file.open("rb", buffering=0) as source:
                    for offset, run in runs:
                        archive.seek(offset)
                        _send(run, source.fileno(), archive.fileno(), cancelled)
                        _start_flush(archive.fileno(), offset, run.length)
            for tensor, offset in self._offsets.items():
                if not isinstance(tensor, Extent):
                    archive.seek(offset)
                    _decode(tensor, archive.fileno(), cancelled)
                    _start_flush(archive.fileno(), offset, tensor.length)
        if not cancelled.is_set():
            sync(path)  # Now, so that the swap need not wait for the disk.

    def lay_out(self, constants: Sequence[Constant]) -> tuple[Parameter, ...]:
        """Makes `constants` the archive's parameters, in that order."""
        places: list[tuple[int, int]] = []
        known: dict[Hashable, tuple[int, int]] = {
            each: (at, each.length) for each, at in self._offsets.items()
        }
        for constant in constants:
            tensor, gains = self._stored(constant), self._stored(constant.gains) if constant.gains else None
            key = (
                (tensor, constant.shape, constant.narrowed_axis, gains) if constant.narrowed_axis else tensor
            )
            if key not in known:
                length, chunks = _as_stored(constant, tensor, gains)
                known[key] = self._layout.reserve(length), length
                self._rest.append((known[key][0], chunks))
            places.append(known[key])
        index = self._layout.index(places)
        self._rest += [(offset, [part]) for offset, part in index]
        self.length = max(offset + len(part) for offset, part in index)
        return tuple(
            Parameter(
                offset=offset,
                length=length,
                dtype=constant.dtype,
                shape=constant.shape,
                narrowed_axis=constant.narrowed_axis,
            )
            for constant, (offset, length) in zip(constants, places, strict=True)
        )

    def write_rest(self, path: Path) -> None:
        with path.open("r+b") as archive:
            for offset, chunks in self._rest:
                archive.seek(offset)
                archive.writelines(chunks)

    def _stored(self, constant: Constant) -> Stored:
        return Held(constant.data) if constant.weight is None else self._tensors[constant.weight]


def _as_stored(constant: Constant, tensor: Stored, gains: Stored | None) -> tuple[int, Iterator[bytes]]:
    """Its length in the archive, and its bytes, which are made as they are asked for."""
    if constant.narrowed_axis is None:
        return tensor.length, tensor.chunks()
    from farm_runtime.bundle.narrowing import Matrix, NarrowMatrix, factors_of
    from farm_runtime.bundle.protos import raw_array

    matrix, (height, width) = NarrowMatrix(constant.shape, constant.narrowed_axis), constant.shape[-2:]

    def rows(count: int) -> Iterator[Matrix]:
        for slab in _regrouped(tensor.chunks(), count * tensor.length // height):
            yield raw_array(slab, constant.dtype, (-1, width))

    read = raw_array(content_of(gains), constant.gains.dtype, (-1,)) if gains and constant.gains else None
    return matrix.length, matrix.pieces(rows, factors_of(matrix.depth, read))


def _regrouped(chunks: Iterable[bytes], length: int) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= length:
            yield bytes(memoryview(held)[:length])
            del held[:length]
    if held:
        yield bytes(held)


def _runs(offsets: Mapping[Stored, int]) -> dict[Path, list[tuple[int, Extent]]]:
    """By file, with their offsets in the archive. Tensors that are neighbours on both sides are copied as one."""
    by_file: dict[Path, list[tuple[int, Extent]]] = {}
    for tensor, offset in offsets.items():
        if isinstance(tensor, Extent):
            runs = by_file.setdefault(tensor.path, [])
            start, last = runs[-1] if runs else (0, tensor)
            if offset - start == tensor.offset - last.offset == last.length:
                runs[-1] = start, Extent(last.path, last.offset, last.length + tensor.length)
            else:
                runs.append((offset, tensor))
    return by_file


def _send(extent: Extent, source: int, archive: int, cancelled: threading.Event) -> None:
    done = 0
    while done < extent.length and not cancelled.is_set():
        sent = os.sendfile(archive, source, extent.offset + done, min(_CHUNK, extent.length - done))
        if not sent:
            raise FarmError(f"{extent.path} was cut short during the build")
        done += sent


def _start_flush(archive: int, offset: int, length: int) -> None:
    """So that the disk works while the next tensor is made. Linux keeps the pages, since they are not yet clean."""
    if length >= _SMALLEST_WORTH_FLUSHING:
        os.posix_fadvise(archive, offset, length, os.POSIX_FADV_DONTNEED)


def _decode(tensor: Stored, archive: int, cancelled: threading.Event) -> None:
    with os.fdopen(archive, "wb", closefd=False) as buffered:  # Unlike a raw file, it writes all or raises.
        for chunk in tensor.chunks():
            if cancelled.is_set():
                return
            buffered.write(chunk)


def _first_equal(tensors: Sequence[Stored]) -> list[Stored]:
    """Maps tied weights that were saved twice to one. Only those that look alike are read in full."""
    alike: dict[tuple[int, bytes], list[Stored]] = {}
    for tensor in dict.fromkeys(tensors):
        if isinstance(tensor, Extent | Varints) and tensor.length >= _SMALLEST_WORTH_SHARING:
            extent = tensor if isinstance(tensor, Extent) else tensor.packed
            alike.setdefault((extent.length, extent.read(extent.length // 3, _SAMPLE)), []).append(tensor)
    first: dict[Stored, Stored] = {}
    for group in alike.values():
        by_content: dict[bytes, Stored] = {}
        for tensor in group if len(group) > 1 else ():
            first[tensor] = by_content.setdefault(_content_digest(tensor), tensor)
    return [first.get(tensor, tensor) for tensor in tensors]


def _content_digest(tensor: Stored) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.digest()
