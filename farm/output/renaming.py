"""Changes to files that lose nothing, whatever another program does meanwhile.

A check of what lies at a path is out of date at once. So a file is first moved to a private name, and is judged
again there before it is deleted.
"""

import contextlib
import ctypes
import errno
import os
import secrets
from collections.abc import Callable
from pathlib import Path

IsOwn = Callable[[Path], bool]
"""Whether a build wrote this file."""

_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def private_name(folder: Path) -> Path:
    return folder / f".farm-{secrets.token_hex(8)}"


def aside(path: Path) -> Path:
    """Where `exchange` may leave the other path's content if it is killed."""
    return path.with_name(f"{path.name}.old")


def exchange(private: Path, place: Path) -> None:
    if not _renameat2(private, place, _RENAME_EXCHANGE):
        # Network file systems cannot exchange, so there the place is empty for a moment.
        place.rename(aside(private))
        try:
            private.rename(place)
        finally:
            aside(private).rename(place if os.path.lexists(private) else private)


def move_if_free(path: Path, place: Path) -> bool:
    try:
        if not _renameat2(path, place, _RENAME_NOREPLACE):
            if os.path.lexists(place):
                return False
            path.rename(place)
    except FileExistsError:
        return False
    return True


def give_back(path: Path, place: Path) -> None:
    """If `place` has been taken meanwhile, both files stay."""
    if not move_if_free(path, place):
        path.rename(place.with_name(f"{place.name[:50]}.kept-{secrets.token_hex(4)}"))


def move_over_own(new: Path, place: Path, is_own: IsOwn) -> bool:
    """Returns False if another's file is at `place`. Either way, `new` is gone."""
    while not move_if_free(new, place):
        if not is_own(place) and os.path.lexists(place):
            new.unlink()
            return False
        with contextlib.suppress(FileNotFoundError):
            ours = new.lstat()
            exchange(new, place)
            if is_own(new):
                new.unlink()
                return True
            exchange(new, place)
            if os.path.samestat(ours, new.lstat()):
                new.unlink()
            else:
                give_back(new, place)
            return False
    return True


def write_over_own(place: Path, content: bytes, is_own: IsOwn, *, executable: bool = False) -> bool:
    """Returns False if another's file is at `place`. A reader sees all of the content or none of it."""
    new = private_name(place.parent)
    with os.fdopen(
        os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb"
    ) as file:
        try:
            file.write(content)
            file.flush()
        except BaseException:
            new.unlink()
            raise
    return move_over_own(new, place, is_own)


def remove_own(place: Path, is_own: IsOwn, by_way_of: Path | None = None) -> None:
    if is_own(place):
        with contextlib.suppress(FileNotFoundError):
            private = place.rename(by_way_of or private_name(place.parent))
            if is_own(private):
                private.unlink()
            else:
                give_back(private, place)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's names, would outlast a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES):
            raise


def _renameat2(path: Path, place: Path, flags: int) -> bool:
    """False if the system or the file system cannot do it."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if not call(_AT_FDCWD, bytes(path), _AT_FDCWD, bytes(place), flags):
        return True
    if (number := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(number, os.strerror(number), str(place))
