"""An open bundle: one whole version of it, whatever happens to its folder afterwards."""

import hashlib
import os
import weakref
from pathlib import Path
from typing import Any

import msgpack
from numpy.typing import NDArray

from farm_runtime.bundle.checksum import checksum_of
from farm_runtime.bundle.folder import Folder, read_whole
from farm_runtime.bundle.format import INDEX, SHARDS, WEIGHTS, Variant, index_in
from farm_runtime.bundle.parameters import is_archive_of
from farm_runtime.bundle.protos import STRING, Message, raw_array, tensor_array
from farm_runtime.errors import FarmError, UsageError
from farm_runtime.forks import cached_property, holding_off_forks


class BundleFiles:
    """The weights are tested, and stay on disk behind one descriptor. The other files are small, and are held."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrays: dict[int, NDArray[Any]] = {}
        self._is_overwritten = False
        read_whole(path, self._read)
        self._test_weights()

    @property
    def weights_path(self) -> str:
        """Leads to this version's archive for as long as this object lives."""
        return f"/dev/fd/{self._weights}"

    def module(self, variant: Variant) -> bytes:
        return self._checked(variant.module_file, self._modules[variant.module_file], variant.module)

    def shard(self, digest: str) -> bytes:
        if not isinstance(graph := self._shards.get(digest), bytes):
            raise self._damaged(INDEX)
        return graph

    def parameter_bytes(self, number: int) -> bytes:
        parameter = self.index.parameters[number]
        return self.read_weights(parameter.offset, parameter.length)

    def parameter_array(self, number: int) -> NDArray[Any]:
        """Read once, and shared by all who ask."""
        if number not in self._arrays:
            self._arrays[number] = self._read_array(number)
        return self._arrays[number]

    def read_weights(self, offset: int, length: int) -> bytes:
        """A range of the archive."""
        parts, end = [], offset + length
        while offset < end:  # One read gives at most 2 GiB.
            parts.append(os.pread(self._weights, end - offset, offset))
            if not parts[-1]:
                raise self._damaged(WEIGHTS)
            offset += len(parts[-1])
        return b"".join(parts)

    def _read(self, folder: Folder) -> None:
        with holding_off_forks():  # pydantic imports more of itself the first time.
            self.index = index = index_in(folder)
        names = {variant.module_file for variant in index.variants if variant.module}
        self._modules = {name: folder.read(name) for name in names}
        self._packed_shards = self._checked(SHARDS, folder.read(SHARDS), index.shards)
        weights = folder.open(WEIGHTS)
        weakref.finalize(self, weights.close).atexit = False
        self._weights = weights.fileno()
        places = [(parameter.offset, parameter.length) for parameter in index.parameters]
        length, _ = self._stamp = _stamp(self._weights)
        if length != index.weights_length or not is_archive_of(places, self.read_weights, length):
            raise self._damaged(WEIGHTS)

    def require_unchanged(self) -> None:
        """Raises FarmError if the archive has been written into, as `cp` does. Mapped weights change with it."""
        try:
            if not self._is_overwritten and (stamp := _stamp(self._weights)) != self._stamp:
                # It may only have been touched.
                if self.index.weights_checksum != checksum_of(self._weights):
                    self._is_overwritten = True
                self._stamp = stamp
        except OSError:  # Another machine has deleted it, which changes nothing that was read.
            pass
        if self._is_overwritten:
            raise FarmError(
                f"{self.path / WEIGHTS} was overwritten while this session had it open; load the bundle again."
                " To replace one beside a running session, copy it under a new name and then rename it"
            )

    def _test_weights(self) -> None:
        try:
            if self.index.weights_checksum and self.index.weights_checksum != checksum_of(self._weights):
                raise self._damaged(WEIGHTS)
        except OSError as error:
            raise UsageError(f"cannot read {self.path / WEIGHTS}: {error.strerror}") from None

    def _read_array(self, number: int) -> NDArray[Any]:
        parameter, data = self.index.parameters[number], self.parameter_bytes(number)
        try:
            if parameter.dtype == STRING:
                return tensor_array(Message(data))
            return raw_array(data, parameter.dtype, parameter.shape)
        except (ValueError, TypeError, KeyError):
            raise self._damaged(INDEX) from None

    @cached_property
    def _shards(self) -> dict[str, object]:
        try:
            return dict(msgpack.unpackb(self._packed_shards))
        except (ValueError, TypeError):
            raise self._damaged(SHARDS) from None

    def _checked(self, name: str, content: bytes, digest: str | None) -> bytes:
        if hashlib.sha256(content).hexdigest() != digest:
            raise self._damaged(name)
        return content

    def _damaged(self, name: str) -> UsageError:
        return UsageError(f"{self.path / name} is damaged or cut short; copy or build the bundle again")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
