"""A cache in a local or mounted folder."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from farm.cache.store import ENTRIES, StoredFile, own_file, temporary_name


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, name: str, most: int | None = None) -> bytes | None:
        try:
            with (self._root / name).open("rb") as file:
                return file.read(most)
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        # No fsync: what a power cut tears fails its checksum. No tempfile: it would ignore the umask.
        temporary = self._root / temporary_name(name)
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            temporary.replace(self._root / name)
        finally:
            temporary.unlink(missing_ok=True)

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A teammate's entry may not be ours to change.
            os.utime(self._root / name)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def files(self) -> Iterator[StoredFile]:
        for folder in _children(self._root / ENTRIES):
            for child in _children(Path(folder)) if folder.is_dir(follow_symlinks=False) else ():
                try:
                    status = child.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                file = own_file(f"{ENTRIES}/{folder.name}/{child.name}", status.st_size, status.st_mtime)
                if file and stat.S_ISREG(status.st_mode):
                    yield file

    def is_empty(self) -> bool:
        return all(file.is_temporary for file in self.files())


def _children(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as children:
        yield from children
