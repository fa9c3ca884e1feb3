"""Keeps finished records on disk, so that a long batch's memory does not grow with what it has done."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

import msgpack

from farm_runtime.records import Record

R = TypeVar("R", bound=Record)

_CHUNK_BYTES = 1 << 18


class Spool(Generic[R]):
    """With no room on disk, the records stay in memory."""

    def __init__(self, kind: type[R]) -> None:
        self._kind = kind
        self._file: IO[bytes] | None = None
        self._unwritten = bytearray()

    def add(self, record: R) -> None:
        self._unwritten += record.pack()
        if len(self._unwritten) > _CHUNK_BYTES:
            with contextlib.suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                count = os.write(self._file.fileno(), self._unwritten)
                del self._unwritten[:count]

    def drain(self) -> Iterator[R]:
        """All the records in order, once."""
        unpacker = msgpack.Unpacker(
            max_buffer_size=0,
            list_hook=lambda items: list(map(_shared, items)),
            object_hook=lambda fields: {name: _shared(value) for name, value in fields.items()},
        )
        for chunk in self._chunks():
            unpacker.feed(chunk)
            yield from map(self._kind.model_validate, unpacker)

    def _chunks(self) -> Iterator[bytes | bytearray]:
        if self._file is not None:
            with self._file as file:
                file.seek(0)
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
        yield self._unwritten


def _shared(value: object) -> object:
    """Records repeat the same flags, features and digests."""
    return sys.intern(value) if isinstance(value, str) else value
