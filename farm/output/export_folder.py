"""A folder that an export writes into. It replaces what an earlier export wrote there, and nothing else.

Each flag file ends in the digests of the files that it names and of its own text. They tell an export's files
from a user's, even from one that has taken an exported file's place. While an export is at work, its journal
holds the digests of both versions, so that the next can tell them apart if this one is killed.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TextIO

from farm.model.access import Readers
from farm.output import first_release
from farm.output.ownership import identity
from farm.output.staging import OwnFiles, Stage, must_stay
from farm_runtime.errors import UsageError

FLAGS = ".flags"

_LONGEST_FLAG_FILE = 16 << 20
_NO_DIGEST = "0" * 64
_DIGEST_LINE = re.compile(r"^# sha256 ([0-9a-f]{64}) ([\w=.-]+)$", re.MULTILINE)


class ExportFolder:
    def __init__(self, path: Path, readers: Sequence[Readers]) -> None:
        self._shown, self._place, self._readers = path, Path(os.path.realpath(path)), readers
        self._new: dict[str, str] = {}
        self._known: dict[str, set[str]] = defaultdict(set)
        """By name, the digests of what exports have put there."""
        self._measured: dict[object, str] = {}
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        place = self._place
        if place.exists() and not place.is_dir():
            raise UsageError(f"{self._shown} is a file; export into a folder")
        place.parent.mkdir(parents=True, exist_ok=True)
        # Always the same path, so that exports into one folder take turns, and each finds what the last one left.
        path = (place if must_stay(place) else place.parent) / f".farm-export-{_digest(place.name)[:16]}"
        product = OwnFiles(
            self._require_replaceable, self._known.__contains__, lambda name: name.endswith(FLAGS)
        )
        self._stage = Stage(path, product)
        with contextlib.ExitStack() as held:
            self._journal = held.enter_context(_alone_with(path.with_suffix(".journal")))
            _refuse_a_strangers(path)
            for digest, name in _DIGEST_LINE.findall(self._journal.read()):
                self._known[name].add(digest)
            self._is_unfinished = bool(self._known)
            held.callback(self._close_journal)
            self._stage.clear()
            held.callback(self._stage.clear)
            self._stage.open(place, self._readers)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def add(self, name: str, parts: Iterable[bytes]) -> None:
        self._note(name, _NO_DIGEST)
        digest = hashlib.sha256()
        with (self._stage.folder / name).open("xb") as file:
            for part in parts:
                digest.update(part)
                file.write(part)
        self._new[name] = digest.hexdigest()

    def add_flags(self, name: str, lines: Sequence[str], named: Sequence[str]) -> None:
        text = "".join(f"{line}\n" for line in [*lines, *(f"# sha256 {self._new[n]} {n}" for n in named)])
        self.add(name, [f"{text}# sha256 {_digest(text)} {name}\n".encode()])

    def publish(self) -> None:
        """Changes nothing if a user's file is in the way."""
        self._stage.seal()
        for name, digest in self._new.items():
            self._note(name, digest)
        self._require_replaceable(self._place, self._shown)
        self._is_unfinished = True
        self._stage.publish(self._shown, may_swap=not _is_lived_in(self._place))
        self._is_unfinished = False

    def _require_replaceable(self, folder: Path, shown: Path) -> set[str]:
        for flags in folder.glob(f"*{FLAGS}"):
            for name, digest in _vouched_for(flags).items():
                if digest := digest or self._digest_of(folder / name):
                    self._note(name, digest)
        os.fsync(self._journal.fileno())
        own = {name for name, digests in self._known.items() if self._digest_of(folder / name) in digests}
        for name in self._new.keys() - own:
            if os.path.lexists(folder / name):
                raise UsageError(
                    f"{shown / name} is not as an export wrote it; move it, or export into another folder"
                )
        return own

    def _note(self, name: str, digest: str) -> None:
        if digest not in self._known[name]:
            self._known[name].add(digest)
            print(f"# sha256 {digest} {name}", file=self._journal, flush=True)

    def _close_journal(self) -> None:
        if not self._is_unfinished:
            Path(self._journal.name).unlink()

    def _digest_of(self, path: Path) -> str | None:
        """None unless it is a plain file. Each is read once, wherever it moves."""
        if (key := identity(path)) and key not in self._measured:
            with path.open("rb") as file:
                self._measured[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._measured.get(key)


@contextlib.contextmanager
def _alone_with(path: Path) -> Iterator[TextIO]:
    """Opens and locks a file, which whoever holds the lock may remove."""
    while True:
        _refuse_a_strangers(path)
        with path.open("a+", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:
                file.seek(0)
                yield file
                return


def _is_lived_in(folder: Path) -> bool:
    """A swap would move its subfolders, and leave a program that works in it in a deleted folder."""
    for working in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (working / "cwd").readlink() == folder:
                return True
    return any(path.is_dir() and not path.is_symlink() for path in folder.glob("*"))


def _refuse_a_strangers(path: Path) -> None:
    """In a folder such as /tmp, anyone can put something at a name that is known beforehand."""
    with contextlib.suppress(FileNotFoundError):
        if path.parent.stat().st_mode & stat.S_ISVTX and path.lstat().st_uid != os.geteuid():
            raise UsageError(f"{path} is another user's; have it removed, or export into another folder")


def _vouched_for(flags: Path) -> dict[str, str | None]:
    """Digests by name, or None where any content will do. Empty unless an export wrote this very text."""
    if (found := identity(flags)) is None or found[1] > _LONGEST_FLAG_FILE:
        return {}
    text = flags.read_bytes().decode(errors="replace")
    if names := first_release.exported_with(flags.name, text):
        return dict.fromkeys(names)
    lines = list(_DIGEST_LINE.finditer(text))
    if (
        not lines
        or text[lines[-1].start() :] != f"# sha256 {_digest(text[: lines[-1].start()])} {flags.name}\n"
    ):
        return {}
    return {line[2]: line[1] for line in lines} | {flags.name: _digest(text)}


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
