"""Tells that a file is unchanged without reading it."""

import time
from pathlib import Path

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

    def is_current(self) -> bool:
        return Path(self.path).exists() and self == Stamp.of(Path(self.path))

    def settle(self) -> bool:
        """Waits until no write can fall in the same tick of the file system's clock. False if that is too far off."""
        tick = _FINE_TICK if self.changed % _SECOND else _COARSE_TICK
        left = self.changed + tick - time.time_ns()
        if 0 < left <= _FINE_TICK:
            time.sleep(left / _SECOND)
        return left <= _FINE_TICK
