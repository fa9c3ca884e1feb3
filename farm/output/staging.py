"""A bundle or an export in the making, and its swap into a folder that may hold a user's files too.

A stage is a folder with the new files in `bundle/`, and a link, `place`, to where they belong. After the swap it holds
the earlier ones instead. Clearing a stage deletes only those, and takes all else back to the place, so the next build
or export can finish what a killed one left.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.model.access import Readers
from farm.output.ownership import BUNDLE_NAMES, NAMED_BY_DIGEST, bundle_files, identity
from farm.output.renaming import aside, exchange, give_back, move_if_free, private_name, remove_own, sync
from farm_runtime.bundle.format import CLUSTERS, INDEX
from farm_runtime.errors import UsageError

_PLACE = "place"
_CANNOT_BE_MOVED = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM)


@dataclass(frozen=True)
class OwnFiles:
    """What tells a bundle's files, or an export's, from a user's."""

    require_replaceable: Callable[[Path, Path], set[str]]
    """Given a folder, and its name for messages, returns the names of the earlier version's files."""
    has_name: Callable[[str], bool]
    turn: Callable[[str], int]
    """Where files are replaced one by one, they leave from the highest turn down, and arrive from the lowest up."""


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


BUNDLE = OwnFiles(
    require_replaceable,
    lambda name: name in BUNDLE_NAMES or NAMED_BY_DIGEST.fullmatch(name) is not None,
    # Without its index a folder is no bundle, and the map of clusters still marks it as a build's.
    lambda name: (name == INDEX) - (name == CLUSTERS),
)


def must_stay(place: Path) -> bool:
    """Then its stage lies inside it."""
    return os.path.ismount(place) or (place.is_dir() and not os.access(place.parent, os.W_OK))


class Stage:
    def __init__(self, path: Path, product: OwnFiles = BUNDLE) -> None:
        self.path, self.folder, self._product = path, path / "bundle", product
        self._readers: Collection[Readers] = ()

    def open(self, place: Path, readers: Collection[Readers]) -> None:
        """Only those who are among all of `readers` will get at the files."""
        self._readers = readers
        self.path.mkdir()
        self._narrow(self.path)
        (self.path / _PLACE).symlink_to(place)
        self.folder.mkdir()
        if place.is_dir():  # The new folder will stand for it, and new files inherit from it.
            _copy_access(place, self.folder)

    @property
    def place(self) -> Path:
        return (self.path / _PLACE).readlink()

    def seal(self) -> bool:
        """Readies the files for `publish`. True if they are less open than new files usually are."""
        files = list(self.folder.iterdir())
        narrowed = list(map(self._narrow, files))
        for path in (*files, self.folder):
            sync(path)
        return any(narrowed)

    def publish(self, shown: Path, *, may_swap: bool = True) -> None:
        place, new = self.place, os.listdir(self.folder)  # noqa: PTH208
        own = {name: identity(place / name) for name in self._product.require_replaceable(place, shown)}
        try:
            if self.path.parent == place or not may_swap or not self._swap(place, own, shown):
                self._replace_files(place, own, new)
        finally:
            self.clear()

    def clear(self) -> None:
        """May be called again, and by another process."""
        if (self.path / _PLACE).is_symlink():
            if os.path.lexists(aside(self.folder)):
                move_if_free(aside(self.folder), self.place)
            for folder in (aside(self.folder), self.folder):
                if os.path.lexists(folder):
                    _dissolve(folder, self.place, self._product.has_name)
            for file in list(self.place.glob(self._in_transit("*").name)):
                file.unlink()
            (self.path / _PLACE).unlink()
        with contextlib.suppress(FileNotFoundError):
            self.path.rmdir()

    def _narrow(self, path: Path) -> bool:
        return sum(readers.narrow(path) for readers in self._readers) > 0

    def _in_transit(self, name: str) -> Path:
        return self.place / f"{self.path.name}-{name}"

    def _swap(self, place: Path, own: Collection[str], shown: Path) -> bool:
        """False if the place cannot be moved, as when it is a mount point or holds one."""
        try:
            if move_if_free(self.folder, place):
                sync(place.parent)
                return True
            others = [each for each in place.iterdir() if each.name not in own]
            if not all(map(_is_movable, others)):
                return False
            for other in others:  # So that a reader finds it at every moment. A folder follows afterwards.
                with contextlib.suppress(OSError):
                    os.link(other, self.folder / other.name, follow_symlinks=False)
            exchange(self.folder, place)
        except OSError as error:
            if error.errno not in _CANNOT_BE_MOVED:
                raise
            return False
        try:
            earlier = self._product.require_replaceable(self.folder, shown)
        except UsageError:
            exchange(self.folder, place)
            raise
        sync(place.parent)
        _dissolve(self.folder, place, earlier.__contains__)
        return True

    def _replace_files(self, place: Path, own: Mapping[str, object], new: Collection[str]) -> None:
        """All the earlier files go before a new one comes, so that the folder never holds two versions."""
        for name in new:
            shutil.move(self.folder / name, str(self._in_transit(name)), copy_function=_copy)
        for name in sorted(own, key=self._product.turn, reverse=True):
            remove_own(
                place / name, lambda path: identity(path) in {*own.values()} - {None}, self._in_transit("")
            )
        for name in sorted(new, key=self._product.turn):
            while not move_if_free(self._in_transit(name), place / name):
                give_back((place / name).rename(private_name(place)), place / f"{name}.kept")
        sync(place)


def _copy(source: str, target: str) -> None:
    (copy := Path(target)).touch(0o600, exist_ok=False)
    shutil.copyfile(source, copy)
    _copy_access(Path(source), copy)
    Readers.of(Path(source)).narrow(copy)
    sync(copy)


def _copy_access(source: Path, copy: Path) -> None:
    """As far as this user may, and the file system can."""
    status = source.stat()
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError):
            os.chown(copy, owner, status.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(source, copy)


def _dissolve(folder: Path, place: Path, is_own: Callable[[str], bool]) -> None:
    if folder.is_symlink() or not folder.is_dir():
        give_back(folder, place)
        return None
    is_first_look = True
    while True:
        for path in list(folder.iterdir()):
            if _is_same(path, place / path.name) or (is_first_look and is_own(path.name) and path.is_file()):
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
            is_first_look = False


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
