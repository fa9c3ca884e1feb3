"""A folder that an export writes into. It replaces what an earlier export wrote there, and nothing else.

Each flag file ends in the digests of the files that it names and of its own text. They tell an export's files
from a user's, even from one that has taken an exported file's place.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from farm.output.renaming import move_over_own, private_name, remove_own
from farm_runtime.errors import UsageError

FLAGS = ".flags"

_LONGEST_FLAG_FILE = 16 << 20
_DIGEST_LINE = re.compile(r"^# sha256 ([0-9a-f]{64}) ([\w=.-]+)$", re.MULTILINE)
_WITHOUT_DIGESTS = re.compile(
    r"(# (input|output) .*\n)*--device=[\w-]+\n--module=model\.vmfb\n--parameters=model=weights\.irpa\n"
    r"--function=main\n(--input=@default\d+\.npy\n)*"
)
"""A `run.flags` of release 0.1."""

Identity = tuple[int, int, int]


class ExportFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._staged: dict[str, Path] = {}
        self._digests: dict[str, str] = {}

    def __enter__(self) -> Self:
        self._path.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        for staged in self._staged.values():
            staged.unlink(missing_ok=True)

    def add(self, name: str, parts: Iterable[bytes]) -> None:
        digest, self._staged[name] = hashlib.sha256(), private_name(self._path)
        with self._staged[name].open("xb") as file:
            for part in parts:
                digest.update(part)
                file.write(part)
        self._digests[name] = digest.hexdigest()

    def add_flags(self, name: str, lines: Sequence[str], named: Sequence[str]) -> None:
        text = "".join(f"{line}\n" for line in [*lines, *(f"# sha256 {self._digests[n]} {n}" for n in named)])
        self.add(name, [f"{text}# sha256 {_digest(text)} {name}\n".encode()])

    def publish(self) -> None:
        """Changes nothing if a user's file is in the way."""
        earlier = self._earlier_files()
        for name in self._staged:
            if name not in earlier and os.path.lexists(self._path / name):
                raise self._in_the_way(name)

        def is_own(path: Path) -> bool:
            return _identity(path) in earlier.values()

        # The earlier modules would not suit the new weights. A flag file goes last, as it vouches for the rest.
        for name in sorted(earlier.keys() - self._staged.keys(), key=lambda name: name.endswith(FLAGS)):
            remove_own(self._path / name, is_own)
        for name in sorted(self._staged, key=lambda name: name.endswith(FLAGS)):
            if not move_over_own(self._staged[name], self._path / name, is_own):
                raise self._in_the_way(name)

    def _earlier_files(self) -> dict[str, Identity]:
        """Also those that already hold what is about to be written, as after an export that was interrupted."""
        digests: dict[str, set[str | None]] = {name: {digest} for name, digest in self._digests.items()}
        for flags in self._path.glob(f"*{FLAGS}"):
            for name, digest in _vouched_for(flags).items():
                digests.setdefault(name, set()).add(digest)
        found = {}
        for name, accepted in digests.items():
            if identity := _identity(self._path / name):
                with (self._path / name).open("rb") as file:
                    if None in accepted or hashlib.file_digest(file, "sha256").hexdigest() in accepted:
                        found[name] = identity
        return found

    def _in_the_way(self, name: str) -> UsageError:
        return UsageError(
            f"{self._path / name} is not as an export wrote it; move it, or export into another folder"
        )


def _vouched_for(flags: Path) -> dict[str, str | None]:
    """Digests by name, or None where any content will do. Empty unless an export wrote this very text."""
    if (identity := _identity(flags)) is None or identity[1] > _LONGEST_FLAG_FILE:
        return {}
    text = flags.read_bytes().decode(errors="replace")
    if flags.name == f"run{FLAGS}" and _WITHOUT_DIGESTS.fullmatch(text):
        return dict.fromkeys(
            [flags.name, "model.vmfb", "weights.irpa", *re.findall(r"(?m)^--input=@(.*)", text)]
        )
    lines = list(_DIGEST_LINE.finditer(text))
    if (
        not lines
        or text[lines[-1].start() :] != f"# sha256 {_digest(text[: lines[-1].start()])} {flags.name}\n"
    ):
        return {}
    return {line[2]: line[1] for line in lines} | {flags.name: _digest(text)}


def _identity(path: Path) -> Identity | None:
    """None unless it is a plain file. It stays the same when the file is renamed."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := path.lstat()).st_mode):
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
