"""Digests of files that are asked for in every build. A compiler's library has hundreds of megabytes."""

import contextlib
import hashlib
import time
from pathlib import Path

from workers.host.user_cache import user_cache_folder

_WORTH_REMEMBERING_BYTES = 1 << 20
_SETTLED_SECONDS = 0.1
"""A file that changed later than this could change again within one tick of the file system's clock."""
_DIGEST_LENGTH = 64


def file_digest(path: Path) -> str:
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return _read_digest(path)
    stamp = repr((path, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    memo = user_cache_folder() / "digests" / hashlib.sha256(stamp.encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := memo.read_text()) == _DIGEST_LENGTH:
            return known
    digest = _read_digest(path)
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(digest)
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
