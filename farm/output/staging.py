"""A bundle in the making, and its swap into a folder that may hold a user's files too.

A stage is a folder with the bundle in `bundle/`, and a link, `place`, to where it belongs. After the swap it holds
the earlier bundle instead. Clearing a stage deletes only a bundle's files, and takes all else back to the place,
so the next build can finish what a killed one left.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from farm.output.ownership import BUNDLE_NAMES, MODULE_NAME, bundle_files
from farm.output.renaming import aside, exchange, give_back, move_if_free, private_name, remove_own
from farm_runtime.bundle.format import CLUSTERS, INDEX
from farm_runtime.errors import UsageError

_PLACE = "place"
_CANNOT_BE_MOVED = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM)


def require_replaceable(place: Path, shown: Path) -> set[str]:
    """Returns the names of the earlier bundle's files."""
    if not os.path.lexists(place):
        return set()
    is_folder = place.is_dir() and not place.is_symlink()
    own = bundle_files(place) if is_folder else set()
    if not is_folder or (not own and any(map(_is_users, os.listdir(place)))):  # noqa: PTH208
        raise UsageError(f"{shown} exists and is not a bundle; move it, or build into another folder")
    for name in BUNDLE_NAMES:
        if name not in own and os.path.lexists(place / name):
            raise UsageError(
                f"{shown / name} was not written by a build; move it, or build into another folder"
            )
    return own


class Stage:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path / "bundle"

    def open(self, place: Path) -> None:
        self.path.mkdir()
        (self.path / _PLACE).symlink_to(place)
        self.folder.mkdir()

    @property
    def place(self) -> Path:
        return (self.path / _PLACE).readlink()

    def publish(self, shown: Path) -> None:
        place = self.place
        own = {name: _identity(place / name) for name in require_replaceable(place, shown)}
        try:
            if self.path.parent == place or not self._swap(place, own, shown):
                self._replace_files(place, own)
        finally:
            self.clear()

    def clear(self) -> None:
        """May be called again, and by another process."""
        if (self.path / _PLACE).is_symlink():
            if os.path.lexists(aside(self.folder)):
                move_if_free(aside(self.folder), self.place)
            for folder in (aside(self.folder), self.folder):
                if os.path.lexists(folder):
                    _dissolve(folder, self.place)
            (self.path / _PLACE).unlink()
        with contextlib.suppress(FileNotFoundError):
            self.path.rmdir()

    def _swap(self, place: Path, own: Collection[str], shown: Path) -> bool:
        """False if the place cannot be moved, as when it is a mount point or holds one."""
        try:
            if move_if_free(self.folder, place):
                return True
            others = [each for each in place.iterdir() if each.name not in own]
            if not all(map(_is_movable, others)):
                return False
            for other in others:  # So that a reader finds it at every moment. A folder follows afterwards.
                with contextlib.suppress(OSError):
                    os.link(other, self.folder / other.name, follow_symlinks=False)
            shutil.copymode(place, self.folder)
            exchange(self.folder, place)
        except OSError as error:
            if error.errno not in _CANNOT_BE_MOVED:
                raise
            return False
        try:
            earlier = require_replaceable(self.folder, shown)
        except UsageError:
            exchange(self.folder, place)
            raise
        _dissolve(self.folder, place, earlier)
        return True

    def _replace_files(self, place: Path, own: Mapping[str, object]) -> None:
        """The index goes first and comes last, so that the folder is never a bundle of two versions.

        In between, the map of clusters marks the folder as a build's.
        """
        with contextlib.ExitStack() as undo:
            arrived = {}
            for name in sorted(bundle_files(self.folder), key=lambda name: (name == INDEX, name != CLUSTERS)):
                arrived[name] = private_name(place)
                undo.callback(arrived[name].unlink, missing_ok=True)
                shutil.move(self.folder / name, arrived[name])
            for name in sorted(own, key=lambda name: (name != INDEX, name == CLUSTERS)):
                remove_own(place / name, lambda path: _identity(path) in own.values())
            for name, file in arrived.items():
                while not move_if_free(file, place / name):
                    give_back((place / name).rename(private_name(place)), place / f"{name}.kept")


def _dissolve(folder: Path, place: Path, own: Collection[str] | None = None) -> None:
    """Without `own`, every file that is named like a bundle's is one."""
    if folder.is_symlink() or not folder.is_dir():
        give_back(folder, place)
        return None
    while True:
        for path in list(folder.iterdir()):
            is_own = _is_named_like_own(path.name) if own is None else path.name in own
            if _is_same(path, place / path.name) or (is_own and path.is_file()):
                path.unlink()
            else:
                place.mkdir(exist_ok=True)
                give_back(path, place / path.name)
        try:
            return folder.rmdir()
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            if any(path.name.startswith(".nfs") for path in folder.iterdir()):
                return None  # A deleted file that a session still has open. A later build clears it.
            own = ()


def _identity(path: Path) -> object:
    """Changes when the file is written or replaced, and not when it is moved."""
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return object()


def _is_named_like_own(name: str) -> bool:
    return name in BUNDLE_NAMES or MODULE_NAME.fullmatch(name) is not None


def _is_users(name: str) -> bool:
    """An empty file system has the first, and may have a stage."""
    return name != "lost+found" and not name.startswith(".farm-")


def _is_same(path: Path, other: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.path.samestat(path.lstat(), other.lstat())
    return False


def _is_movable(path: Path) -> bool:
    """To move a folder, one must be allowed to change it."""
    return path.is_symlink() or not (
        os.path.ismount(path) or (path.is_dir() and not os.access(path, os.W_OK))
    )
