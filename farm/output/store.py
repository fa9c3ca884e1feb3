"""An output behind a URL, where nothing can be renamed or locked.

Each version of a bundle gets a new folder, which a new marker then commits: see farm_runtime/bundle/versions.py. None
of these is ever rewritten, and only a version that a later marker has replaced, or a dead build's, is removed. So
builds need not take turns.
"""

import contextlib
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from farm.model.access import Readers
from farm.model.stamp import Stamp
from farm.output.file_set import FileSet
from farm.output.folder import OWN, OutputFolder, Receipt, in_the_way
from farm.output.lease import Lease
from farm.output.ownership import DATA, HEAD_BYTES, REPORT_FILES
from farm.output.staging import BUNDLE
from farm.stores.address import Address, Metadata, StoreError, place_of
from farm_runtime.bundle.format import CLUSTERS, INDEX
from farm_runtime.bundle.versions import VERSION, latest_marker, next_marker, version_of
from farm_runtime.errors import FarmError, UsageError
from workers.host.lifetime import guarded_folder

_VERSIONS_FILE = re.compile(rf"({VERSION})/([^/]+)")
_Listing = Mapping[str, Metadata]


@dataclass
class Upload:
    """A version in the making. Its files come to `folder`, unless a worker sends them straight to `address`."""

    folder: Path
    address: Address
    proof: Address
    """Has a new and random name, so whoever finds it reaches the very same store."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files that have been sent."""
    fate: threading.Lock = field(default_factory=threading.Lock)
    """Taken for good by the thread that commits it or the one that clears it, whichever is first."""


def upload(folder: Path, address: Address) -> dict[str, int]:
    for file in (files := sorted(folder.iterdir())):
        (address / file.name).upload(file)
    return {file.name: file.stat().st_size for file in files}


class OutputStore:
    """Its methods do what those of `OutputFolder` do."""

    def __init__(self, path: Address) -> None:
        self.path, self._lease = path, Lease(path / OWN / "building")

    def __enter__(self) -> "OutputStore":
        self.path.require_bucket()
        with contextlib.ExitStack() as held:
            self._scratch = held.enter_context(guarded_folder())
            held.enter_context(self._lease).living_builds()
            for name in REPORT_FILES:
                self._require_own_report(name)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def earlier(self, job: str) -> tuple[bool, Receipt | None]:
        if INDEX in (listing := (self.path / job).files()):
            raise in_the_way(self.path / job / INDEX)
        with contextlib.suppress(ValueError):
            receipt = Receipt.unpack(self.read_note(job, "receipt"))
            if receipt.files and receipt.files == self._stamps(job, listing, _latest(listing)):
                return True, receipt
        return bool(_latest(listing)), None

    def clusters_folder(self, job: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        with contextlib.suppress(UsageError):
            _download(self.path / job, folder, [CLUSTERS])
        return folder

    @contextlib.contextmanager
    def staging(self, job: str, *_: Readers) -> Iterator[Upload]:
        address = self.path / job / f"{self._lease.build}-{secrets.token_hex(4)}"
        with self._draft() as folder:
            stage = Upload(folder, address, self._lease.address)
            try:
                yield stage
            finally:
                with contextlib.suppress(StoreError):
                    for name in address.files() if stage.fate.acquire(blocking=False) else ():
                        (address / name).remove()

    def publish(self, stage: Upload, job: str, contents: str, sources: tuple[Stamp, ...] | None) -> Receipt:
        place, version = self.path / job, stage.address.name
        sizes = stage.sizes or upload(stage.folder, stage.address)
        listing = place.files()
        arrived = {name: each.size for name, each in _files_of(version, listing).items()}
        if INDEX not in sizes or arrived != sizes or not stage.fate.acquire(blocking=False):
            raise FarmError(f"files in {stage.address} were lost during the build; build again")
        (place / next_marker(listing, version)).write(f"{version}\n".encode())
        receipt = Receipt(
            contents=contents if sources else "",
            sources=sources or (),
            files=self._stamps(job, listing, version),
        )
        with contextlib.suppress(StoreError):  # The bundle is in place, and the next build makes up for it.
            self.write_note(job, "receipt", receipt.pack())
            self._sweep(place)
        return receipt

    def after_swaps(self, stamp: Stamp) -> Stamp:
        return stamp

    def read_note(self, job: str, subject: str) -> bytes:
        return (self.path / OWN / f"{job}.{subject}").read() or b""

    def write_note(self, job: str, subject: str, content: bytes) -> None:
        (self.path / OWN / f"{job}.{subject}").write(content)

    def write_report(self, name: str, content: bytes) -> None:
        self._require_own_report(name)
        with self._draft() as folder:  # From a file, whose name gives the object its content type.
            (folder / name).write_bytes(content)
            upload(folder, self.path)

    def replace_files(
        self, where: Callable[[OutputFolder], FileSet], files: Mapping[str, bytes]
    ) -> list[str]:
        """It is done to a copy on this machine, and the changes are sent back."""
        with self._draft() as copy:
            own, names = where(OutputFolder(copy)), []
            if own.root.is_relative_to(copy):
                root = own.root.relative_to(copy)
                names = [f"{root}/{name}" for name in (self.path / str(root)).files() if ".." not in name]
            if not names and not files:
                return []
            names.append(str(own.listing.relative_to(copy)))
            before = {name: held for name in names if (held := (self.path / name).read()) is not None}
            own.listing.parent.mkdir()
            for name, content in before.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(content)
            kept = own.replace(files)
            after = {str(each.relative_to(copy)): each for each in copy.rglob("*") if each.is_file()}
            for name in before.keys() - after.keys():
                (self.path / name).remove()
            for name, file in after.items():
                if file.read_bytes() != before.get(name):
                    (self.path / name).upload(file)
            return [str(path).replace(str(copy), str(self.path)) for path in kept]

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _require_own_report(self, name: str) -> None:
        if found := (self.path / name).metadata():
            with self._draft() as folder:
                (folder / name).write_bytes((found.size and (self.path / name).read(HEAD_BYTES)) or b"")
                if not REPORT_FILES[name](folder / name):
                    raise in_the_way(self.path / name)

    def _stamps(self, job: str, listing: _Listing, version: str) -> tuple[Stamp, ...]:
        files = sorted(_files_of(version, listing).items())
        return tuple(Stamp.of_object(self.path / job / version / name, found) for name, found in files)

    def _sweep(self, place: Address) -> None:
        listing = place.files()
        versions = {found[1] for name in listing if (found := _VERSIONS_FILE.fullmatch(name))}
        if unfinished := versions - {*map(version_of, listing)}:
            living = self._lease.living_builds()
            versions -= {version for version in unfinished if version.partition("-")[0] in living}
            listing = place.files()  # A build that has just ended may have committed its version first.
        for version in versions - {_latest(listing)}:
            for name in _files_of(version, listing):
                (place / version / name).remove()
        for marker in {*filter(version_of, listing)} - {latest_marker(listing)}:
            (place / marker).remove()


Output = OutputFolder | OutputStore


def open_output(place: Path | Address) -> Output:
    return OutputStore(place) if isinstance(place, Address) else OutputFolder(place.absolute())


@contextlib.contextmanager
def local_bundle(name: str | os.PathLike[str], *, explaining: bool = False) -> Iterator[Path]:
    """A temporary copy, if it is behind a URL. To explain it, the report comes in place of the code and weights."""
    if isinstance(place := place_of(name), Path):
        yield place
        return
    with guarded_folder() as scratch:
        _download(place, folder := Path(scratch, "bundle"), [INDEX, CLUSTERS] * explaining)
        if explaining and (report := (place.parent / DATA).metadata()):
            (place.parent / DATA).download(folder.parent / DATA, report.size)
        yield folder


def _download(place: Address, folder: Path, only: Collection[str] = ()) -> None:
    """It may also be a bundle that was copied there from a folder."""
    listing = place.files()
    if version := _latest(listing):
        place, listing = place / version, _files_of(version, listing)
    if INDEX not in listing:
        raise UsageError(f"{place} is not a bundle: no build has finished one there")
    for name in listing.keys() & (only or filter(BUNDLE.has_name, listing)):
        (place / name).download(folder / name, listing[name].size)


def _latest(listing: _Listing) -> str:
    return version_of(latest_marker(listing))


def _files_of(version: str, listing: _Listing) -> dict[str, Metadata]:
    """Without any that a user has put there."""
    found = filter(None, map(_VERSIONS_FILE.fullmatch, listing))
    return {each[2]: listing[each[0]] for each in found if each[1] == version and BUNDLE.has_name(each[2])}
