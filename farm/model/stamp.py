"""Tells that a file is unchanged without reading it."""

import contextlib
import os
import re
import time
from pathlib import Path

from farm.stores.address import Address, Metadata, is_url
from farm_runtime.bundle.checksum import checksum_of
from farm_runtime.records import Record

_SECOND = 10**9
_FINE_TICK = _SECOND // 50
_COARSE_TICK = 2 * _SECOND


class Stamp(Record):
    """Holds the inode's change time, which no program can set back, as it can the modification time."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int
    content: str | None = None
    """A checksum, for a model on a file system whose times do not show every change. Or an object's tag."""

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        stat = path.stat()
        return cls(
            path=str(path),
            inode=stat.st_ino,
            size=stat.st_size,
            modified=stat.st_mtime_ns,
            changed=stat.st_ctime_ns,
        )

    @classmethod
    def of_model(cls, path: Path) -> "Stamp":
        """Also shows writes through a mapping, such as `numpy.memmap`.

        Only the first such write to a page sets the file's times, until that page goes to the disk. So the pages are
        sent there now. Those of a file in memory never go, and there it is cheap to read them all.
        """
        with path.open("rb") as file:
            if _is_in_memory(os.fstat(file.fileno()).st_dev):
                return cls.of(path).model_copy(update={"content": checksum_of(file.fileno())})
            with contextlib.suppress(OSError):  # A read-only file system refuses, and has no need.
                os.fdatasync(file.fileno())
        return cls.of(path)

    @classmethod
    def of_object(cls, address: Address, found: Metadata) -> "Stamp":
        return cls(path=str(address), inode=0, size=found.size, modified=0, changed=0, content=found.tag)

    @classmethod
    def at(cls, address: Address) -> "Stamp | None":
        """None if there is no such object."""
        return cls.of_object(address, found) if (found := address.metadata()) else None

    def is_current(self) -> bool:
        if is_url(self.path):
            return self == Stamp.at(Address(self.path))
        return Path(self.path).exists() and self == Stamp.of_model(Path(self.path))

    def settle(self) -> bool:
        """Waits until no write can fall in the same tick of the file system's clock. False if that is too far off."""
        if is_url(self.path):
            return self.content is not None
        tick = _FINE_TICK if self.changed % _SECOND else _COARSE_TICK
        left = self.changed + tick - time.time_ns()
        if 0 < left <= _FINE_TICK:
            time.sleep(left / _SECOND)
        return left <= _FINE_TICK


def _is_in_memory(device: int) -> bool:
    mount = rb"(?m)^\d+ \d+ %d:%d .* - (tmpfs|ramfs|devtmpfs|hugetlbfs) " % (
        os.major(device),
        os.minor(device),
    )
    with contextlib.suppress(OSError):
        return not os.major(device) and bool(re.search(mount, Path("/proc/self/mountinfo").read_bytes()))
    return False
