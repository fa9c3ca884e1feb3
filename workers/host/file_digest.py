"""Digests of files that are asked for in every build. A compiler's library has hundreds of megabytes."""

import hashlib
import time
from pathlib import Path

from farm_runtime.records import Record
from workers.host.memo import remembered

_WORTH_REMEMBERING_BYTES = 1 << 20
_SETTLED_SECONDS = 0.1
"""A file that changed later than this could change again within one tick of the file system's clock."""


class _Digest(Record):
    sha256: str


def file_digest(path: Path) -> str:
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return _read_digest(path)
    stamp = (path, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return remembered("digests", stamp, _Digest, lambda: _Digest(sha256=_read_digest(path))).sha256


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
