"""What the cache needs of the place that holds its files, and how it names them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

ENTRIES = "entries"
_OWN_FILE = re.compile(rf"{ENTRIES}/([0-9a-f]{{2}})/(\1[0-9a-f]{{62}})(\.[0-9a-f]{{16}}\.tmp)?")


@dataclass(frozen=True)
class StoredFile:
    """A file of the cache's own."""

    name: str
    digest: str
    is_temporary: bool
    size: int
    last_used: float | None
    """Seconds since the epoch. Where reads cannot be recorded, when it was written. Some stores tell neither."""


class Store(Protocol):
    """Names are relative to the cache's root. Any method raises OSError if the store fails."""

    def read(self, name: str, most: int | None = None) -> bytes | None:
        """The file, or its first `most` bytes. None if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """A reader sees all of the content or none of it."""

    def touch(self, name: str) -> None:
        """Records a use, if the store can."""

    def remove(self, name: str) -> None:
        """Does nothing if the file is already gone."""

    def files(self) -> Iterator[StoredFile]: ...

    def is_empty(self) -> bool: ...


def entry_name(digest: str) -> str:
    return f"{ENTRIES}/{digest[:2]}/{digest}"


def temporary_name(name: str) -> str:
    return f"{name}.{os.urandom(8).hex()}.tmp"


def own_file(name: str, size: int, last_used: float | None) -> StoredFile | None:
    """None for a file that the cache cannot have written."""
    match = _OWN_FILE.fullmatch(name)
    return StoredFile(name, match[2], bool(match[3]), size, last_used) if match else None
