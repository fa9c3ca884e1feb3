"""The output folder. What appears in it is whole, whoever else writes there and whenever a build dies."""

import contextlib
import ctypes
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from farm.model.stamp import Stamp
from farm_runtime.bundle.format import INDEX
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

_OWN = ".farm"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Receipt(Record):
    """Lets the next build see that a bundle is up to date. It lies outside the bundle, which has no times."""

    format: int = 1
    contents: str
    """A digest of all that the bundle was made from, weights aside."""
    sources: tuple[Stamp, ...]
    files: tuple[Stamp, ...]


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / _OWN
        self._scratch = self._own / f"building-{secrets.token_hex(8)}"
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "OutputFolder":
        try:
            self._own.mkdir(parents=True, exist_ok=True)
            with _locked(self._own / "lock"):
                self._remove_abandoned()
                self._scratch.mkdir()
                self._held.enter_context(_locked(self._scratch / "lock"))
        except OSError as error:
            raise UsageError(f"cannot write to the output folder {self.path}: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._held.close()

    def require_replaceable(self, job: str) -> None:
        place = self.path / job
        is_free = not place.exists() or (place.is_dir() and not any(place.iterdir()))
        if not (is_free or (place / INDEX).exists() or self._receipt_file(job).exists()):
            raise UsageError(f"{place} exists and is not a bundle; move it, or build into another folder")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        folder = self._scratch / secrets.token_hex(8)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, staged: Path, job: str, contents: str, sources: tuple[Stamp, ...] | None) -> None:
        """`sources` is None if their stamps cannot be trusted."""
        with _locked(self._own / "lock"):
            self._swap_in(staged, self.path / job)
            files = tuple(Stamp.of(file) for file in sorted((self.path / job).iterdir()))
            receipt = Receipt(contents=contents if sources else "", sources=sources or (), files=files)
            self.write(self._receipt_file(job), receipt.pack())

    def current_receipt(self, job: str, sources: tuple[Stamp, ...]) -> Receipt | None:
        """None unless the job's bundle and its source files are just as the last build left them."""
        with contextlib.suppress(OSError, ValueError):
            receipt = Receipt.unpack(self._receipt_file(job).read_bytes())
            if receipt.sources == sources and all(stamp.is_current() for stamp in receipt.files):
                return receipt
        return None

    def write(self, path: Path, content: bytes) -> None:
        temporary = self._scratch / secrets.token_hex(8)
        temporary.write_bytes(content)
        temporary.replace(path)

    def replace_folder(self, path: Path, files: Mapping[str, bytes]) -> None:
        """With no files, the folder goes."""
        if not files and not path.exists():
            return
        with self.staging() as staged, _locked(self._own / "lock"):
            for name, content in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
                if name.endswith(".sh"):
                    (staged / name).chmod(0o755)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._swap_in(staged, path)
            if not files:
                path.rmdir()

    def _receipt_file(self, job: str) -> Path:
        return self._own / f"{job}.receipt"

    def _swap_in(self, staged: Path, place: Path) -> None:
        """Leaves what was at `place`, if anything, at `staged`."""
        if not os.path.lexists(place):
            staged.rename(place)
        elif ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(place), _RENAME_EXCHANGE):
            # Network file systems cannot exchange, so there the place is empty for a moment.
            aside = place.rename(staged.with_suffix(".old"))
            staged.rename(place)
            aside.rename(staged)

    def _remove_abandoned(self) -> None:
        for scratch in self._own.glob("building-*/"):
            with contextlib.suppress(OSError), _locked(scratch / "lock", fcntl.LOCK_NB):
                shutil.rmtree(scratch)


@contextlib.contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield
