"""Files that a build writes among a user's own, such as reproducers, which people edit and run where they lie."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.output.ownership import content_of, starts_like
from farm.output.renaming import IsOwn, remove_own, write_over_own
from farm_runtime.records import Record

_is_listing = starts_like(rb"[\x80-\x8f]\xa6format.\xa7digests")


class _Listing(Record):
    format: int = 1
    digests: dict[str, str] = {}
    """Of what builds wrote, by path under the set's folder."""


@dataclass(frozen=True)
class FileSet:
    root: Path
    listing: Path
    adopts: Callable[[Path, str], bool]
    """Whether a build wrote a file under `root` that the listing lacks. See first_release.py."""

    def replace(self, files: Mapping[str, bytes]) -> list[Path]:
        """Makes `files` the build's only ones under `root`. Returns the places that a user's files kept from it."""
        if not files and not self.root.is_dir():
            return []
        kept, listed = self._replace(files)
        write_over_own(self.listing, _Listing(digests=listed).pack(), _is_listing)
        return kept

    def own_files(self) -> list[Path]:
        """Those that are as a build left them."""
        found = ((self.root / name, digest) for name, digest in self._digests().items())
        return [path for path, digest in found if digest and _digest(content_of(path)) == digest]

    def clear(self) -> None:
        """The listing stays if it tells of a file that a user has edited, which would otherwise look untouched."""
        if not self._replace({})[1]:
            remove_own(self.listing, _is_listing)

    def _digests(self) -> dict[str, str]:
        root, before = self.root, _Listing()
        with contextlib.suppress(ValueError):
            before = _Listing.unpack(content_of(self.listing) or b"")
        found = [
            str(Path(folder, name).relative_to(root)) for folder, _, names in os.walk(root) for name in names
        ]
        return {
            name: before.digests.get(name) or _digest(content_of(root / name))
            for name in found
            if name in before.digests or self.adopts(root, name)
        }

    def _replace(self, files: Mapping[str, bytes]) -> tuple[list[Path], dict[str, str]]:
        root, digests = self.root, self._digests()

        def is_own(name: str) -> IsOwn:
            known = {digests.get(name), _digest(files.get(name))} - {None, ""}
            return lambda path: _digest(content_of(path)) in known

        for name in digests.keys() - files.keys():
            remove_own(root / name, is_own(name))
            for folder in Path(name).parents:
                with contextlib.suppress(OSError):
                    (root / folder).rmdir()
        kept = []
        for name, content in files.items():
            if _write(root / name, content, is_own(name)):
                digests[name] = _digest(content)
            else:
                kept.append(root / name)
        return kept, {
            name: digest for name, digest in sorted(digests.items()) if os.path.lexists(root / name)
        }


def _write(place: Path, content: bytes, is_own: IsOwn) -> bool:
    if content_of(place) == content:
        return True
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        return False
    return write_over_own(place, content, is_own, executable=place.suffix == ".sh")


def _digest(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()
