"""The output folder. What appears in it is whole, whoever else writes there and whenever a build dies.

A build removes or overwrites only what a build wrote.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from farm.model.access import Readers
from farm.model.stamp import Stamp
from farm.output.file_set import FileSet
from farm.output.ownership import REPORT_FILES, bundle_files, content_of, is_note
from farm.output.renaming import private_name, remove_own, write_over_own
from farm.output.staging import BUNDLE, Stage, must_stay, require_replaceable
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

KEPT_MODELS = "models"
"""The subject of the note that is a folder of models: see kept_models.py."""
FINDINGS = "findings"
"""The subject of the note that has what was measured of the bundle."""
OWN = ".farm"

_LOCK = "lock"
_SCRATCH = re.compile(r"building-[0-9a-f]{16}")
_STAGE = re.compile(r"\.farm-[0-9a-f]{16}")
_DRAFT = re.compile(r"[0-9a-f]{16}(\.old)?")
"""The first release named its stages so too."""


class Receipt(Record):
    """Lets the next build see that a bundle is up to date. It lies outside the bundle, which has no times."""

    format: int = 1
    contents: str
    """A digest of all that the bundle was made from, weights aside."""
    sources: tuple[Stamp, ...]
    files: tuple[Stamp, ...]
    narrowed_mode: str | None = None


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / OWN
        self._scratch = self._own / f"building-{secrets.token_hex(8)}"
        self._held = contextlib.ExitStack()
        self._swapped: set[Path] = set()

    def __enter__(self) -> "OutputFolder":
        for name, is_own in REPORT_FILES.items():
            place = self._real(name)
            if not is_own(place) and os.path.lexists(place):
                raise in_the_way(self.path / name)
        try:
            self._own.mkdir(parents=True, exist_ok=True)
            with self.locked():
                self._clear_abandoned()
                self._scratch.mkdir()
                self._held.enter_context(_locked(self._scratch / _LOCK))
        except OSError as error:
            raise UsageError(f"cannot write to the output folder {self.path}: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with self._held, contextlib.suppress(OSError):
            _clear(self._scratch)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Against all other builds into this folder, and this one's other threads."""
        self._own.mkdir(exist_ok=True)
        return _locked(self._own / _LOCK)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder from which files can be renamed into the output. A later build clears a killed one's."""
        folder = self._scratch / secrets.token_hex(8)
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def earlier(self, job: str) -> tuple[bool, Receipt | None]:
        """Whether anything lies in the bundle's place, and its receipt. Raises UsageError if that must stay."""
        with self.locked():
            require_replaceable(self._real(job), self.path / job)
        return (self.path / job).exists(), self._receipt(job)

    def clusters_folder(self, job: str) -> Path:
        """One that has the map of clusters of the job's bundle."""
        return self.path / job

    @contextlib.contextmanager
    def staging(self, job: str, *readers: Readers) -> Iterator[Stage]:
        """On the file system of the bundle's place, which may be a link or a mount point."""
        place, note = self._real(job), private_name(self._scratch)
        if must_stay(place):
            stage = Stage(private_name(place))
        elif (self.path / job).is_symlink():
            place.parent.mkdir(parents=True, exist_ok=True)
            stage = Stage(private_name(place.parent))
        else:
            stage = Stage(note)
        if stage.path != note:
            note.symlink_to(stage.path)
        try:
            stage.open(place, readers)
            yield stage
        finally:
            with contextlib.suppress(OSError):
                stage.clear()

    def publish(self, stage: Stage, job: str, contents: str, sources: tuple[Stamp, ...] | None) -> Receipt:
        """`sources` is None if their stamps cannot be trusted."""
        mode = f"{(stage.folder / WEIGHTS).stat().st_mode & 0o777:03o}" if stage.seal() else None
        with self.locked():
            place, names = stage.place, sorted(bundle_files(stage.folder))
            self._swapped.add(place)
            stage.publish(self.path / job)
            receipt = Receipt(
                contents=contents if sources else "",
                sources=tuple(map(self.after_swaps, sources or ())),
                files=tuple(Stamp.of(self.path / job / name) for name in names),
                narrowed_mode=mode,
            )
            self.write_note(job, "receipt", receipt.pack())
        return receipt

    def remove_bundle(self, job: str) -> None:
        place = self.path / job
        with self.locked():
            for name in sorted(bundle_files(place), key=BUNDLE.turn, reverse=True):
                remove_own(place / name, Path.is_file)
            with contextlib.suppress(OSError):
                place.rmdir()

    def forget(self, job: str) -> None:
        for subject in ("receipt", FINDINGS):
            remove_own(self.note(job, subject), is_note)

    def noted_jobs(self) -> set[str]:
        """All that builds have left a note for."""
        names = (path.name.rpartition(".")[0] for path in self._own.glob("*.*"))
        return {*filter(None, names)}

    def after_swaps(self, stamp: Stamp) -> Stamp:
        """A file that lies in a bundle's folder gets a new change time when that bundle is replaced."""
        if not self._swapped.isdisjoint(Path(os.path.realpath(stamp.path)).parents):
            with contextlib.suppress(OSError):
                return stamp.model_copy(update={"changed": Stamp.of(Path(stamp.path)).changed})
        return stamp

    def _receipt(self, job: str) -> Receipt | None:
        """None unless the job's bundle is just as the last build left it."""
        with contextlib.suppress(OSError, ValueError):
            receipt = Receipt.unpack(self.read_note(job, "receipt"))
            # The receipt may have come with a copy of the folder that it tells of.
            if receipt.files == tuple(
                Stamp.of(self.path / job / Path(each.path).name) for each in receipt.files
            ):
                return receipt
        return None

    def read_note(self, job: str, subject: str) -> bytes:
        """Empty if there is none."""
        return content_of(self.note(job, subject)) or b""

    def write_note(self, job: str, subject: str, content: bytes) -> None:
        write_over_own(self.note(job, subject), content, is_note)

    def note(self, job: str, subject: str) -> Path:
        """A file in which builds remember something about the job."""
        return self._own / f"{job}.{subject}"

    def write_report(self, name: str, content: bytes) -> None:
        with self.locked():
            if not write_over_own(self._real(name), content, REPORT_FILES[name]):
                raise in_the_way(self.path / name)

    def replace_files(
        self, where: Callable[["OutputFolder"], FileSet], files: Mapping[str, bytes]
    ) -> list[str]:
        return list(map(str, where(self).replace(files)))

    def _real(self, name: str) -> Path:
        return Path(os.path.realpath(self.path / name))

    def _clear_abandoned(self) -> None:
        for scratch in self._own.iterdir():
            if _SCRATCH.fullmatch(scratch.name) and not scratch.is_symlink():
                with contextlib.suppress(OSError), _locked(scratch / _LOCK, fcntl.LOCK_NB):
                    _clear(scratch)


def in_the_way(place: object) -> UsageError:
    return UsageError(f"{place} was not written by a build; move it, or build into another folder")


def _clear(scratch: Path) -> None:
    for path in list(scratch.iterdir()):
        if _STAGE.fullmatch(path.name):
            Stage(path.readlink() if path.is_symlink() else path).clear()
            path.unlink(missing_ok=True)
        elif _DRAFT.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    (scratch / _LOCK).unlink()
    scratch.rmdir()


@contextlib.contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield
