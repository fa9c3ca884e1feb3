"""Keeps a copy of the weights from those who may not read the original."""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

_OWNER, _GROUP, _OTHERS = 0o7700, 0o070, 0o007
_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Readers:
    """Who besides its owner may read a file, or enter a folder."""

    group: int = -1
    mode: int = _GROUP | _OTHERS

    @classmethod
    def of(cls, path: Path) -> "Readers":
        status = path.stat()
        mode, needed = status.st_mode & 0o077, 0o011 if stat.S_ISDIR(status.st_mode) else 0o044
        if mode & needed == needed:
            return cls()
        with contextlib.suppress(OSError):
            if _ACL in os.listxattr(path):  # Then the group's bits stand for a list of users.
                mode = 0
        allowed = (bits for bits in (_GROUP, _OTHERS) if mode & needed & bits)
        return cls(status.st_gid, sum(mode & bits | 0o055 & bits for bits in allowed))

    def narrow(self, path: Path) -> bool:
        """False if the file or folder was no more open than this."""
        status, allowed = path.stat(), self.mode
        if self.group not in (-1, status.st_gid) and allowed:
            try:
                os.chown(path, -1, self.group)
            except OSError:
                allowed = 0
        mode = stat.S_IMODE(status.st_mode)
        if is_too_open := mode != mode & (_OWNER | allowed):
            path.chmod(mode & (_OWNER | allowed))
        return is_too_open


EVERYONE = Readers()
