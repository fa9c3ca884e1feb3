"""Reads several files of one version of a bundle, while a build may be swapping in the next."""

import errno
import os
import stat
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import TypeVar

from farm_runtime.errors import UsageError

T = TypeVar("T")

_BUILDS_OWN = ".farm"
_PAUSES = (0.005, 0.02, 0.1)
"""Seconds. A file system that cannot exchange two folders leaves a bundle's place empty for a moment."""


class Folder:
    """A build replaces the whole folder, so all that is opened through one descriptor of it is of one version."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    def holds(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._descriptor)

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
        return FileIO(descriptor)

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
    """Starts again if `read` fails because a build has replaced the folder, and is deleting the old one."""
    while True:
        descriptor = _open_folder(path)
        folder = Folder(path, descriptor)
        try:
            return read(folder)
        except UsageError:
            if not folder.is_replaced():
                raise
        finally:
            os.close(descriptor)


def _open_folder(path: Path) -> int:
    pauses = iter(_PAUSES)
    while True:
        try:
            return os.open(path, os.O_RDONLY | os.O_DIRECTORY)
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
