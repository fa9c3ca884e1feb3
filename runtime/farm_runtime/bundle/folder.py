"""Reads several files of one version of a bundle, while a build may be swapping in the next."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import TypeVar

from farm_runtime.bundle.versions import latest_marker, version_of
from farm_runtime.errors import UsageError

T = TypeVar("T")

INDEX = "bundle.json"

_BUILDS_OWN = ".farm"
_MOST_ATTEMPTS = 100
_PAUSES = (0.005, 0.02, 0.1)
"""Seconds. Where a build cannot exchange two folders, a bundle or its index is missing for a moment."""


class Folder:
    """All that is opened through one descriptor of a folder is of one version, if its first file stays.

    A build swaps the whole folder. Where it cannot, as at a mount point, it removes the index first and puts the
    new one in last. So a reader opens the index first.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self._first: tuple[str, int] | None = None

    def close(self) -> None:
        os.close(self._descriptor)
        if self._first:
            os.close(self._first[1])

    def holds(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._descriptor)

    def gains(self, name: str) -> bool:
        """Gives a build a moment to put it there."""
        for pause in _PAUSES:
            if self.holds(name) or self.is_replaced():
                break
            time.sleep(pause)
        return self.holds(name)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            try:
                return file.readall()
            except OSError as error:
                raise self._unreadable(name, error) from None

    def open(self, name: str) -> FileIO:
        try:
            descriptor = self._open(name)
        except FileNotFoundError:
            raise UsageError(f"{self.path} is not a whole bundle: it has no {name}") from None
        except OSError as error:
            raise self._unreadable(name, error) from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise UsageError(f"{self.path} is not a whole bundle: its {name} is not a file")
        self._first = self._first or (name, os.dup(descriptor))
        return FileIO(descriptor)

    def is_mixed(self) -> bool:
        if self._first is None:
            return False
        try:
            return not os.path.samestat(
                os.stat(self._first[0], dir_fd=self._descriptor), os.fstat(self._first[1])
            )
        except FileNotFoundError:
            return True

    def is_replaced(self) -> bool:
        try:
            return not os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return True

    def _open(self, name: str) -> int:
        flags = os.O_RDONLY | os.O_NONBLOCK  # Or a pipe of this name would be waited on for ever.
        try:
            return os.open(name, flags | os.O_NOFOLLOW, dir_fd=self._descriptor)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        if Path(os.path.realpath(self.path / name)).parent != self.path.resolve():
            raise UsageError(
                f"{self.path / name} is a link to a file outside the bundle; copy the file itself"
            )
        return os.open(name, flags, dir_fd=self._descriptor)

    def _unreadable(self, name: str, error: OSError) -> UsageError:
        return UsageError(f"cannot read {self.path / name}: {error.strerror}")


def read_whole(path: Path, read: Callable[[Folder], T]) -> T:
    """Starts again if a build has got in the way."""
    for _ in range(_MOST_ATTEMPTS):
        with contextlib.closing(Folder(place := _latest_in(path), _open_folder(place))) as folder:
            try:
                result = read(folder)
                if not folder.is_mixed():
                    return result
            except UsageError:
                if not folder.is_replaced() and not folder.is_mixed():
                    raise
    raise UsageError(f"{path} changed each time that it was opened; copy it to a local disk")


def _latest_in(path: Path) -> Path:
    """A copy from an object store has its files one folder down."""
    try:
        names = os.listdir(path)  # noqa: PTH208
    except OSError:
        return path
    if (marker := latest_marker(names)) and INDEX in names:
        raise UsageError(f"{path} holds two bundles, one from an object store; copy that to an empty folder")
    return path / version_of(marker)


def _open_folder(path: Path) -> int:
    pauses = iter(_PAUSES)
    while True:
        try:
            return os.open(path, getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY)
        except FileNotFoundError:
            if not (path.parent / _BUILDS_OWN).exists() or not (pause := next(pauses, 0)):
                raise UsageError(f"{path} is not a bundle: there is no such folder") from None
            time.sleep(pause)
        except NotADirectoryError:
            raise UsageError(
                f"{path} is not a bundle: it is a file, and a bundle is a folder that `farm build` writes"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
